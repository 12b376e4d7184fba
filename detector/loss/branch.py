"""The loss of one branch of a head: assign points to boxes, then score those points' boxes and every point's classes.

Shapes: B batch, A anchor points, G boxes, k points for each box, K classes, R bins.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from detector import registry
from detector.boxes import decode_bins, distances_to_sides
from detector.loss.classes import ClassTerm
from detector.loss.dfl import distribution_focal_loss
from detector.schema import LossConfig
from detector.structures import Assignment, Predictions, Targets, Terms

Normaliser = Callable[[Tensor], Tensor]  # from a batch's sum of target scores to the divisor of its terms


def one_process_normaliser(score_sum: Tensor) -> Tensor:
    return score_sum.clamp(min=1)


class BranchLoss(nn.Module):
    """The `box` and `class` terms. A subclass says how its head's box logits are read, and may add terms on them."""

    def __init__(self, config: LossConfig, normaliser: Normaliser) -> None:
        super().__init__()
        self.config = config
        self.normaliser = normaliser
        self.assigner = registry.build("assigner", config.assigner, "loss.assigner")
        self.box_loss = registry.build("iou", config.iou, "loss.iou")
        self.class_term = ClassTerm(config)

    def forward(self, predictions: Predictions, targets: Targets, size: tuple[int, int]) -> tuple[Terms, Assignment]:
        """`size` is the input's (height, width)."""
        with torch.no_grad():
            every_box = self.decode(predictions.box_logits, predictions.points, predictions.strides)  # (B, A, 4)
            assignment = self.assigner(every_box, predictions.class_logits, targets)

        # Only the assigned points learn boxes, each in proportion to its target score.
        box_logits, points, strides = _at_points(predictions, assignment.points)
        predicted = self.decode(box_logits, points, strides)  # (G, k, 4)
        true = targets.boxes[:, None].expand_as(predicted)
        box_sum = (self.box_loss(predicted, true, size) * assignment.scores).sum()
        distance_sums = self.distance_terms(box_logits, distances_to_sides(points, true) / strides, assignment.scores)
        class_sum = self.class_term(predictions.class_logits, targets, assignment)

        sums = {"box": self.config.box_weight * box_sum, "class": self.config.class_weight * class_sum, **distance_sums}
        divisor = self.normaliser(assignment.scores.sum())
        return {name: value / divisor for name, value in sums.items()}, assignment

    def decode(self, box_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        """(..., 4, R) logits at (..., 2) points of (..., 1) strides, to (..., 4) boxes."""
        raise NotImplementedError

    def distance_terms(self, box_logits: Tensor, distances: Tensor, scores: Tensor) -> Terms:
        """Weighted sums over the assigned points' (G, k, 4, R) logits, given the true (G, k, 4) sides in strides."""
        return {}


@registry.register("head_loss", "distribution")
class DistributionLoss(BranchLoss):
    """YOLOv8's loss. Each side is a distribution over bins, which the `dfl` term sharpens around the true distance."""

    def decode(self, box_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        return decode_bins(box_logits, points, strides)

    def distance_terms(self, box_logits: Tensor, distances: Tensor, scores: Tensor) -> Terms:
        dfl_sum = (distribution_focal_loss(box_logits, distances) * scores).sum()
        return {"dfl": self.config.dfl_weight * dfl_sum}


def _at_points(predictions: Predictions, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The box logits (G, k, 4, R), points (G, k, 2) and strides (G, k, 1) at (G, k) indices into B × A."""
    every_logit = predictions.box_logits.flatten(0, 1)  # (B × A, 4, R)
    box_logits = every_logit.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
    anchor = chosen % predictions.points.shape[0]
    return box_logits, predictions.points[anchor], predictions.strides[anchor]
