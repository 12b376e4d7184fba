"""A new run's model and its finished config: from scratch, from a checkpoint, or on a pretrained backbone."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch

from detector import log
from detector.config import load_config, merge
from detector.data.splits import TrainingData
from detector.engine.checkpoint import Checkpoint
from detector.engine.distributed import World
from detector.errors import UserError, abridge
from detector.finetune import recipe
from detector.finetune.agreement import gradient_agreement
from detector.finetune.keeping import extend
from detector.finetune.names import match_names
from detector.finetune.restraint import Carried, plan_restraint
from detector.finetune.transfer import Transfer, transfer
from detector.model import Detector, build_model
from detector.records import Kind
from detector.schema import Config, ModelConfig

Resolve = Callable[[Mapping[str, Any]], Config]  # the user's files and flags, on top of a layer of defaults


class Beginning(NamedTuple):
    config: Config
    classes: list[str]
    model: Detector
    carried: Carried


def inherited(start: Checkpoint | None) -> dict[str, Any]:
    """What a run takes over from its starting weights' config, unless the user says otherwise."""
    if start is None:
        return {}
    old = asdict(start.config)
    augment = {key: value for key, value in old["augment"].items() if key not in ("closing", "widen_thin")}
    return {
        "model": old["model"],
        "loss": {"iou": old["loss"]["iou"]},
        "augment": augment,
        "train": {"imgsz": old["train"]["imgsz"]},
        "data": {"holdout": old["data"]["holdout"]},
    }


def begin(
    resolve: Resolve, start: Checkpoint | None, keep_classes: bool, data: TrainingData, world: World
) -> Beginning:
    config, classes = resolve(inherited(start)), data.train.names
    matches = match_names(classes, start.classes if start else [], config.finetune.classes)
    source_rows = None
    if start and keep_classes:
        classes = _keep_classes(config, start, classes, matches)
    elif start:
        own = start.classes[: len(start.classes) - sum(start.config.model.added_classes)]
        matches = {name: source for name, source in matches.items() if source in own}
        source_rows = [own.index(matches[name]) if name in matches else None for name in classes]
        _fit_model(config.model, start)
    torch.manual_seed(config.train.seed)
    model = build_model(config.model, len(classes), initialise=not keep_classes)
    log.info("Model of %d classes: %s.", len(classes), abridge(classes))

    carried = Transfer(_pretrained_backbone(model), [], [], {})
    if start:
        report = transfer(model, start.weights, source_rows)
        if not any(name.endswith("weight") for name in report.taken):
            raise UserError("None of the tensors in --weights fits this model.")
        log.info("%s", report)
        if report.new_rows or keep_classes:
            log.info("%s", _describe_classes(data.train.names, matches))
        carried = report._replace(taken=[*carried.taken, *report.taken])
    if not carried.taken:
        return Beginning(config, classes, model, Carried({}, {}, []))

    rate, reason = _choose_rate(config, start, model, carried, matches, data, world)
    final = resolve(merge(inherited(start), recipe.defaults(rate, len(data.train), world.size)))
    final.model, final.train.freeze = config.model, config.train.freeze
    recipe.complete(final.finetune, rate)
    if not keep_classes:
        statistics = ", and keep their batch-norm statistics" if final.finetune.keep_statistics else ""
        log.info("Carried-over tensors move at finetune.rate=%g of the full rate%s: %s.", rate, statistics, reason)
    return Beginning(final, classes, model, plan_restraint(model, set(carried.taken), carried.new_rows, final.finetune))


def _keep_classes(config: Config, start: Checkpoint, names: list[str], matches: Mapping[str, str]) -> list[str]:
    old = start.config.model
    if config.model not in (old, load_config().model):
        raise UserError("--keep-classes keeps the model of --weights as it is, so the config cannot describe another.")
    config.model = copy.deepcopy(old)
    return extend(config, start.classes, names, matches)


def _fit_model(model: ModelConfig, start: Checkpoint) -> None:
    """Shape the model so that all of the start's weights fit it, and none need downloading again."""
    model.added_classes = []
    head = {"type": model.head} if isinstance(model.head, str) else model.head
    output = start.weights.get(f"head.{start.config.model.levels[0]}.classes.2.weight")
    if isinstance(head, dict) and head.get("type") == "decoupled" and output is not None:
        model.head = {**head, "class_width": head.get("class_width", output.shape[1])}
    ours, theirs = model.backbone, start.config.model.backbone
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.get("pretrained"):
        model.backbone = ours | {"pretrained": ours.get("name") != theirs.get("name")}


def _pretrained_backbone(model: Detector) -> list[str]:
    """The tensors of a backbone that says that it came with trained weights."""
    return list(model.backbone.state_dict(prefix="backbone.")) if getattr(model.backbone, "pretrained", False) else []


def _describe_classes(names: list[str], matches: Mapping[str, str]) -> str:
    lines = []
    if same := [name for name, source in matches.items() if name == source]:
        lines.append(f"  Classes that the weights know: {abridge(same, 100)}")
    if mapped := [f"{name} from {source}" for name, source in matches.items() if name != source]:
        lines.append(f"  Classes that they know by another name: {abridge(mapped, 100)}")
    if new := [name for name in names if name not in matches]:
        lines.append(
            f"  New classes: {abridge(new, 100)}. To start one from a known class, add finetune.classes.NEW=KNOWN"
        )
    return "\n".join(lines)


def _choose_rate(
    config: Config,
    start: Checkpoint | None,
    model: Detector,
    carried: Transfer,
    matches: Mapping[str, str],
    data: TrainingData,
    world: World,
) -> tuple[float, str]:
    """The share of the full rate for carried-over tensors, and why."""
    if config.finetune.rate is not None:
        return config.finetune.rate, "that was asked for"
    usual_lr = load_config().optimizer["lr"]
    if config.model.added_classes or (
        isinstance(config.optimizer, dict) and config.optimizer.get("lr", usual_lr) != usual_lr
    ):
        return 1.0, "optimizer.lr was given"
    kernels = [name for name, own in model.named_parameters() if own.ndim > 1 and own.requires_grad]
    kernels = [name for name in kernels if name in carried.taken and name not in carried.new_rows]
    if start is None or not kernels:
        return recipe.USUAL_RATE, "only the backbone is trained"
    if data.train_keys.among(start.trained_on).mean() > 0.5:
        # Images that the weights have learned by heart would make them look finished.
        before = start.config.finetune.rate
        return min(1.0 if before is None else before, recipe.MOST_RATE), "this run goes on with the same images"
    agreement = world.gather(gradient_agreement(model, kernels, data.train, config, world.device))[0]
    boxes = data.train.boxes
    is_new = np.array([name not in matches for name in data.train.names])
    new_share = float(is_new[boxes.classes[boxes.kind == Kind.OBJECT]].mean())
    reason = (
        f"the training images' gradients agree by {agreement:.2f}, and {new_share:.0%} of the boxes are of new classes"
    )
    return recipe.rate_for(agreement, new_share), reason
