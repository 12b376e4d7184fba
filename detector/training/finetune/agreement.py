"""Measuring how much the starting weights have still to learn about a dataset.

Where weights already fit the data, each group of images pulls them its own way, and the gradients of two groups are
unrelated. Where something is left to learn, every group pulls the same way.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detector.hardware import AtOnce
from detector.loader.batches import Batches, Request
from detector.loader.store import ImageStore
from detector.loss import packer
from detector.model import Detector
from detector.records import Split
from detector.schema import ClosingConfig, Config
from detector.structures import Batch
from detector.training.step import Learner

GROUPS, GROUP_SIZE = 6, 8


def gradient_agreement(
    model: Detector, names: Sequence[str], split: Split, config: Config, device: torch.device
) -> float:
    """The mean cosine between two groups' gradients, over the parameters in `names`: about 0 when nothing is left."""
    size = min(GROUP_SIZE, len(split) // 2)
    if not size:
        return 1.0
    groups = min(GROUPS, len(split) // size)
    sample = split.take(np.random.default_rng(config.train.seed).permutation(len(split)) < groups * size)
    gradients = _Gradients(model, names, sample, config, device)
    totals, counted = [torch.zeros_like(parameter) for parameter in gradients.parameters], []
    for group in range(groups):
        directions = [F.normalize(own.flatten(), dim=0).view(own.shape) for own in gradients.of(group * size, size)]
        torch._foreach_add_(totals, directions)
        counted.append(torch.stack([direction.any() for direction in directions]))
    # For n unit vectors, the squared length of their sum is n plus the cosines of all n × (n − 1) pairs.
    n, squares = torch.stack(counted).sum(0), torch.stack([total.square().sum() for total in totals])
    cosines = ((squares - n) / (n * (n - 1)))[n > 1]
    return float(cosines.mean().nan_to_num(1.0))


class _Gradients:
    """The loss's gradient on pictures as they are, for a copy of the model as it would predict."""

    def __init__(
        self, model: Detector, names: Sequence[str], split: Split, config: Config, device: torch.device
    ) -> None:
        self.model = copy.deepcopy(model).channels_last(device).eval()
        self.parameters = [self.model.get_parameter(name) for name in names]
        self.learner = Learner(self.model, config.loss).to(device)
        self.device, self.size = device, (config.train.imgsz, config.train.imgsz)
        self.at_once = AtOnce("Measuring the starting weights", most=config.train.batch)
        plain = replace(config, augment=replace(config.augment, degrees=0, closing=ClosingConfig(0, 0)))
        self.pack = packer(model.strides, model.needs_nms, config.loss)
        store = ImageStore(split.images, config.train.imgsz, pixel_range=config.data.pixel_range)
        source = Batches(split, store, plain, self.pack, range(len(split)))
        self.images, self.labels = source.samples(Request(0, 0, config.train.imgsz, mosaic=False, flips=False))

    def of(self, first: int, count: int) -> list[Tensor]:
        self.at_once.attempt(count, partial(self._add_up, first))
        return [torch.zeros_like(own) if own.grad is None else own.grad for own in self.parameters]

    def _add_up(self, first: int, parts: list[slice]) -> None:
        self.model.zero_grad()
        for part in parts:
            labels = self.labels[first:][part]
            batch = Batch(self.images[first:][part], self.pack(labels, self.size))
            terms = self.learner(batch.to(self.device))
            (torch.stack(list(terms.values())).sum() * len(labels)).backward()
