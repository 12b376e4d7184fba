"""Validation during training: the loss terms and COCO AP of the averaged model, in one pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from detector.data.clean import clean
from detector.data.images import Letterbox
from detector.engine.fast.packed import for_inference
from detector.engine.inference import InputBatch, Runtime, infer, same_shapes
from detector.engine.selection import confident, scoring_selection
from detector.hardware import AtOnce
from detector.loader.batches import Pack
from detector.loader.store import ImageStore
from detector.metrics.coco import score_coco
from detector.model import to_input
from detector.records import Detections, Kind, Split, rows
from detector.schema import VALIDATION_FIGURES, Config
from detector.structures import Candidates, Labels, Targets, Terms
from detector.training.few_shapes import equal_batches, on_few_canvases
from detector.training.history import Validation
from detector.training.processes import World
from detector.training.step import Learner


class Validator:
    def __init__(self, split: Split, config: Config, pack: Pack, world: World, store_budget: float) -> None:
        self.split, self.pack, self.world = split, pack, world
        # Each process takes every `world.size`-th image. The loss needs clean labels; scoring takes them as written.
        own = np.arange(len(split)) % world.size == world.rank
        self.places = np.flatnonzero(own).tolist()
        self.shard = clean(split.take(own))
        self.box_starts = self.shard.box_starts()
        self.store = ImageStore(
            self.shard.images, config.train.imgsz, store_budget, pixel_range=config.data.pixel_range
        )
        self.frames = [Letterbox.plan(size, config.train.imgsz) for size in self.shard.images.size]
        if world.device.type != "cpu":
            self.frames = on_few_canvases(self.frames)
        self.at_once = AtOnce("Validation", most=config.train.batch // world.size)
        self.found: Detections | None = None  # in the latest validation
        self.selection = scoring_selection(split, multi_label=config.scoring.multi_label)

    @torch.no_grad()
    def __call__(self, averaged: Learner) -> Validation:
        """Runs in float32, so that on a CPU the figures are those that `evaluate` gives."""
        runtime = _LossKeepingRuntime(averaged, self.world.device, self._targets)
        runtime.at_once = self.at_once  # What one validation learns of the memory holds for the next.
        found = infer(runtime, self.frames, self.store.__getitem__, self.selection)

        by_image: dict[int, Detections] = {}
        for part in self.world.gather(dict(zip(self.places, found, strict=True))):
            by_image |= part
        self.found = Detections.joined(by_image)
        figures = score_coco(self.split, self.found).figures

        losses: dict[str, float] = defaultdict(float)
        for count, means in self.world.gather((len(self.shard), runtime.mean_losses())):
            for name, mean in means.items():
                losses[name] += mean * count / len(self.split)
        return Validation(dict(losses), **{name: figures[name] for name in VALIDATION_FIGURES})

    def _targets(self, batch: InputBatch) -> Targets:
        labels = []
        for index in batch.members:
            boxes = rows(self.shard.boxes, slice(self.box_starts[index], self.box_starts[index + 1]))
            labels.append(Labels(self.frames[index].to_input(boxes.xyxy), boxes.classes, boxes.kind != Kind.OBJECT))
        return self.pack(labels, (batch.images.shape[1], batch.images.shape[2]))


class _LossKeepingRuntime(Runtime):
    """Runs a learner's model for the inference loop, and adds up the loss of the same forward passes."""

    def __init__(self, learner: Learner, device: torch.device, targets_of: Callable[[InputBatch], Targets]) -> None:
        super().__init__(device, learner.model.needs_nms)
        # On a GPU, making a fused copy would take longer than it saves.
        self.model = for_inference(learner.model, device) if device.type == "cpu" else learner.model
        self.criterion, self.targets_of = learner.criterion, targets_of
        self.loss_sums: Terms = {}
        self.images_seen = 0

    def batches(self, frames: Sequence[Letterbox]) -> Iterator[list[int]]:
        if self.device.type == "cpu":
            yield from super().batches(frames)
            return
        for members in same_shapes(frames):
            yield from equal_batches(members, self.batch_size(frames[members[0]].canvas))

    def mean_losses(self) -> dict[str, float]:
        sums = torch.stack(list(self.loss_sums.values())).tolist() if self.loss_sums else []
        return {name: own / self.images_seen for name, own in zip(self.loss_sums, sums, strict=True)}

    def __call__(self, batch: InputBatch, confidence: float) -> list[Candidates]:
        images = to_input(batch.images.to(self.device))
        features, predictions = self.model.features_and_predictions(images)
        terms = self.criterion(predictions, self.targets_of(batch).to(self.device), images, features)
        for name, value in terms.items():
            self.loss_sums[name] = self.loss_sums.get(name, 0) + len(images) * value
        self.images_seen += len(images)
        return confident(self.model.decode(predictions), confidence)
