"""Whether a run's new parts are grafted onto its starting weights, on which pictures, and in which process."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from detector import log
from detector.engine.checkpoint import Checkpoint
from detector.errors import UserError
from detector.loader.batches import Batches, Request
from detector.loader.store import ImageStore
from detector.loss import packer
from detector.model import Detector
from detector.records import Split
from detector.schema import Config, ModelConfig
from detector.training.finetune.fitting import Effort
from detector.training.finetune.grafting import graft
from detector.training.finetune.transfer import Transfer, transfer
from detector.training.finetune.unfusing import restore_statistics
from detector.training.processes import World

_PICTURES, _LARGEST_SIDE = 512, 256
_LEAST_TAKEN = 0.5  # of the weights. With less, this is another model, and not the same with new parts.
_SHARE_OF_MINUTES = 0.04  # for each fit


def is_changed(model: ModelConfig, start: Checkpoint, copied: Transfer) -> bool:
    """Whether it may compute something else than the start. A part can go, or come with no tensor of its own."""
    old = start.config.model
    return bool(copied.fresh) or replace(model, head=old.head, added_classes=old.added_classes) != old


def graft_new_parts(
    model: Detector,
    start: Checkpoint,
    copied: Transfer,
    rows: Mapping[int, int],
    split: Split,
    config: Config,
    world: World,
) -> list[str] | None:
    """The names of the tensors that were set or fitted, or None if the new parts have been left as they were."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    share = sum(sizes.get(name, 0) for name in copied.taken) / sum(sizes.values())
    if not config.finetune.fit_steps or share < _LEAST_TAKEN:
        return None
    try:
        old = start.build_model().requires_grad_(False)
    except UserError as error:
        log.warning("The new parts start as initialised, since the weights' own model cannot be built: %s", error)
        return None

    # Two processes would end on slightly different weights, so the others take the leader's.
    outcome = None
    with world.failing_together():
        if world.leads:
            seconds = 60 * _SHARE_OF_MINUTES * (config.train.minutes or math.inf)
            effort = Effort(config.finetune.fit_steps, seconds)
            pictures = _pictures(model, split, config).to(world.device)
            restore_statistics(old, split, config)  # Fused weights get their statistics where the maps are still right.
            transfer(model, old.eval().state_dict(), [rows.get(row) for row in range(len(split.classes))])
            models = model.channels_last(world.device), old.channels_last(world.device)
            outcome = graft(*models, set(copied.taken), pictures, rows, effort), model.cpu().state_dict()
    fitted, weights = world.gather(outcome)[0] or ([], {})
    model.load_state_dict(weights)
    return fitted


def _pictures(model: Detector, split: Split, config: Config) -> torch.Tensor:
    """Mosaics, which hold the most to learn from. A small dataset gives each of its images several times."""
    side = min(config.train.imgsz, _LARGEST_SIDE)
    some = split.take(np.random.default_rng(config.train.seed).permutation(len(split)) < _PICTURES)
    store = ImageStore(some.images, side, pixel_range=config.data.pixel_range)
    batches = Batches(
        some, store, config, packer(model.strides, model.needs_nms, config.loss), range(min(_PICTURES, 8 * len(some)))
    )
    return batches.samples(Request(0, 0, side, mosaic=True))[0]
