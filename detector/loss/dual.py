"""The losses of YOLO26's head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from detector.boxes import decode_distances
from detector.loss.branch import BranchLoss, Normaliser
from detector.registry import register
from detector.schema import LossConfig
from detector.structures import Assignment, Targets, Terms, TwoBranches


@register("head_loss", "distances", replaceable=True)
class DistanceLoss(BranchLoss):
    """In place of DFL, the `l1` term is each side's error as a share of the box's size. It takes `dfl_weight`."""

    def decode(self, box_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        return decode_distances(box_logits, points, strides)

    def distance_terms(self, box_logits: Tensor, distances: Tensor, scores: Tensor) -> Terms:
        sides = (distances[..., :2] + distances[..., 2:]).clamp(min=1)  # (G, k, 2), and at least one stride
        errors = (box_logits[..., 0] - distances).abs() / torch.cat([sides, sides], -1)
        return {"l1": self.config.dfl_weight * (errors.sum(-1) * scores).sum()}


class BestPointOnly(nn.Module):
    """Of the points that another assigner gives a box, keeps the one with the highest target score."""

    def __init__(self, assigner: Callable[..., Assignment]) -> None:
        super().__init__()
        self.assigner = assigner

    def forward(self, boxes: Tensor, class_logits: Tensor, targets: Targets) -> Assignment:
        points, scores = self.assigner(boxes, class_logits, targets)
        best, column = scores.max(1, keepdim=True)
        return Assignment(points.gather(1, column), best)


@register("head_loss", "dual", replaceable=True)
class DualLoss(nn.Module):
    """The same terms on each branch. The second has one point for each box (YOLOv10, Wang et al. 2024)."""

    def __init__(self, config: LossConfig, normaliser: Normaliser) -> None:
        super().__init__()
        self.many, self.one = DistanceLoss(config, normaliser), DistanceLoss(config, normaliser)
        self.one.assigner = BestPointOnly(self.one.assigner)

    def forward(self, predictions: TwoBranches, targets: Targets, size: tuple[int, int]) -> tuple[Terms, Assignment]:
        terms, assignment = self.many(predictions.many, targets, size)
        one_terms, _ = self.one(predictions.one, targets, size)
        return terms | {f"one_{name}": value for name, value in one_terms.items()}, assignment
