"""What the assigner ranks by. Each maps predicted and true boxes (..., 4) to a likeness (...) that is at most 1."""

from collections.abc import Callable

import torch
from torch import Tensor

from detector.boxes import EPS, BoxPair
from detector.loss.iou import BoxLoss
from detector.registry import register

Overlap = Callable[[Tensor, Tensor], Tensor]


@register("overlap", "ciou")
def ciou() -> Overlap:
    """Complete IoU, as in YOLOv8."""
    return lambda predicted, true: BoxPair(predicted, true).ciou()


@register("overlap", "iou", replaceable=True)
def iou() -> Overlap:
    """Plain IoU, as in TOOD."""
    return lambda predicted, true: BoxPair(predicted, true).iou


@register("overlap", "nwd", replaceable=True)
def nwd(constant: float = 12.8, below: float = 32.0) -> Overlap:
    """Normalised Wasserstein distance for boxes smaller than `below` pixels, and CIoU for the rest (Wang et al. 2021).

    NWD = exp(−‖(Δx, Δy, Δw / 2, Δh / 2)‖ / constant). It is in pixels, so a large box would never score well by it.
    """
    if constant <= 0:
        raise ValueError("constant must be above 0")

    def overlap(predicted: Tensor, true: Tensor) -> Tensor:
        pair = BoxPair(predicted, true)
        distance2 = pair.centre_distance2() + ((pair.aw - pair.bw) ** 2 + (pair.ah - pair.bh) ** 2) / 4
        likeness = torch.exp(-(distance2 + EPS).sqrt() / constant)
        return torch.where(pair.bw * pair.bh < below**2, likeness, pair.ciou())

    return overlap


@register("iou", "nwd", replaceable=True)
def nwd_loss(constant: float = 12.8, below: float = 32.0) -> BoxLoss:
    """1 − NWD for boxes smaller than `below` pixels, and 1 − CIoU for the rest (Wang et al. 2021)."""
    overlap = nwd(constant, below)
    return lambda predicted, true, size: 1 - overlap(predicted, true)
