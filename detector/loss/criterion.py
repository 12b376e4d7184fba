"""Predictions and targets to loss terms."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector import registry
from detector.boxes import decode_boxes
from detector.loss.dfl import distribution_focal_loss
from detector.schema import VALIDATION_FIGURES, LossConfig
from detector.structures import Assignment, Predictions, Targets


def _one_process(score_sum: Tensor) -> Tensor:
    return score_sum.clamp(min=1)


def _term_names(config: LossConfig) -> list[str]:
    """A name that is taken, by another term or by a score that is logged beside them, gets a number."""
    names = ["box", "class", "dfl"]
    for spec in config.extra:
        name = base = spec if isinstance(spec, str) else spec["type"]
        number = 1
        while name in names or name in VALIDATION_FIGURES:
            number += 1
            name = f"{base}_{number}"
        names.append(name)
    return names


class Criterion(nn.Module):
    """The weighted box, class and DFL terms, then any extra ones, as one float32 vector in the order of `names`."""

    def __init__(self, config: LossConfig, normaliser: Callable[[Tensor], Tensor] = _one_process) -> None:
        """`normaliser` turns this batch's sum of target scores into the divisor of the terms."""
        super().__init__()
        self.config, self.normaliser = config, normaliser
        self.assigner = registry.build("assigner", config.assigner, "loss.assigner")
        self.box_loss = registry.build("iou", config.iou, "loss.iou")
        self.extra = [registry.build("loss_term", spec, "loss.extra") for spec in config.extra]
        self.extra_modules = nn.ModuleList(term for term in self.extra if isinstance(term, nn.Module))
        self.names = _term_names(config)

    def forward(self, predictions: Predictions, targets: Targets, size: tuple[int, int]) -> Tensor:
        """`size` is the input's (height, width)."""
        with torch.autocast(predictions.points.device.type, enabled=False):
            box_logits, class_logits, points, strides = predictions
            predictions = Predictions(box_logits.float(), class_logits.float(), points, strides)
            with torch.no_grad():
                boxes = decode_boxes(predictions.box_logits, points, strides)
                assignment = self.assigner(boxes, predictions.class_logits, targets)
            box, dfl = self._box_terms(predictions, targets, assignment, size)
            classes = _class_term(predictions.class_logits, targets, assignment)
            weights = self.config
            terms = torch.stack([weights.box_weight * box, weights.class_weight * classes, weights.dfl_weight * dfl])
            extra = [term(predictions, targets, assignment).reshape(1) for term in self.extra]
            return torch.cat([terms / self.normaliser(assignment.scores.sum()), *extra])

    def _box_terms(
        self, predictions: Predictions, targets: Targets, assignment: Assignment, size: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        chosen, anchor = assignment.points, assignment.points % predictions.points.shape[0]
        logits = predictions.box_logits.flatten(0, 1).index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        points, strides = predictions.points[anchor], predictions.strides[anchor]
        true = targets.boxes[:, None]
        box = self.box_loss(decode_boxes(logits, points, strides), true.expand(-1, chosen.shape[1], -1), size)
        distances = torch.cat([points - true[..., :2], true[..., 2:] - points], -1) / strides
        dfl = distribution_focal_loss(logits, distances)
        return (box * assignment.scores).sum(), (dfl * assignment.scores).sum()


def _class_term(logits: Tensor, targets: Targets, assignment: Assignment) -> Tensor:
    """Binary cross-entropy, as softplus(x) − t × x, so that the mostly zero targets t are never laid out."""
    points, scores = assignment.points.flatten(), assignment.scores.flatten()
    positive = scores.new_zeros(targets.ignored.numel()).index_add(0, points, scores) > 0
    counted = positive | ~targets.ignored.flatten()
    entries = assignment.points * logits.shape[2] + targets.classes[:, None]
    own_logits = logits.flatten().index_select(0, entries.flatten())
    return (F.softplus(logits).sum(2).flatten() * counted).sum() - (own_logits * scores).sum()
