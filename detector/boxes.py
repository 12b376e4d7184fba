"""Box geometry on tensors, shared by the losses, the assigner and decoding. Boxes are (..., 4) xyxy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

EPS = 1e-7


class BoxPair:
    """Two broadcastable sets of boxes, and the quantities that every IoU variant is made from."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.ax1, self.ay1, self.ax2, self.ay2 = a.unbind(-1)
        self.bx1, self.by1, self.bx2, self.by2 = b.unbind(-1)
        self.aw, self.ah = self.ax2 - self.ax1, self.ay2 - self.ay1
        self.bw, self.bh = self.bx2 - self.bx1, self.by2 - self.by1
        # A negative overlap is the gap between the boxes. The hull is the smallest box that holds both.
        overlap_w = torch.minimum(self.ax2, self.bx2) - torch.maximum(self.ax1, self.bx1)
        overlap_h = torch.minimum(self.ay2, self.by2) - torch.maximum(self.ay1, self.by1)
        self.hull_w, self.hull_h = self.aw + self.bw - overlap_w, self.ah + self.bh - overlap_h
        intersection = overlap_w.clamp(min=0) * overlap_h.clamp(min=0)
        self.union = self.aw * self.ah + self.bw * self.bh - intersection
        self.iou = intersection / (self.union + EPS)

    def centre_distance2(self) -> Tensor:
        dx = self.ax1 + self.ax2 - (self.bx1 + self.bx2)
        dy = self.ay1 + self.ay2 - (self.by1 + self.by2)
        return (dx * dx + dy * dy) / 4

    def corner_distance2(self) -> Tensor:
        """d₁² + d₂², between the top-left corners and between the bottom-right ones."""
        top_left = (self.ax1 - self.bx1) ** 2 + (self.ay1 - self.by1) ** 2
        return top_left + (self.ax2 - self.bx2) ** 2 + (self.ay2 - self.by2) ** 2

    def hull_diagonal2(self) -> Tensor:
        return self.hull_w**2 + self.hull_h**2 + EPS

    def giou(self) -> Tensor:
        hull = self.hull_w * self.hull_h
        return self.iou - (hull - self.union) / (hull + EPS)

    def diou(self) -> Tensor:
        return self.iou - self.centre_distance2() / self.hull_diagonal2()

    def ciou(self) -> Tensor:
        angle = torch.atan(self.bw / (self.bh + EPS)) - torch.atan(self.aw / (self.ah + EPS))
        aspect = 4 / math.pi**2 * angle**2
        weight = (aspect / (1 + EPS - self.iou + aspect)).detach()
        return self.diou() - weight * aspect


def scale_about_centre(boxes: Tensor, ratio: float) -> Tensor:
    centre, size = to_centre_size(boxes).chunk(2, -1)
    return from_centre_size(torch.cat([centre, size * ratio], -1))


def to_centre_size(boxes: Tensor) -> Tensor:
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(low + high) / 2, high - low], -1)


def from_centre_size(boxes: Tensor) -> Tensor:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], -1)


def anchor_points(maps: Sequence[Tensor], strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The cell centres (A, 2) of (B, C, H, W) feature maps, in pixels, and each one's stride (A, 1)."""
    cells = []
    for feature, stride in zip(maps, strides, strict=True):
        height, width = feature.shape[2:]
        rows = torch.arange(height, device=feature.device, dtype=torch.float32)
        columns = torch.arange(width, device=feature.device, dtype=torch.float32)
        y, x = torch.meshgrid((rows + 0.5) * stride, (columns + 0.5) * stride, indexing="ij")
        cells.append(torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1))  # (H × W, 3)
    joined = torch.cat(cells)
    return joined[:, :2], joined[:, 2:]


def boxes_around(points: Tensor, distances: Tensor) -> Tensor:
    """The boxes whose left, top, right and bottom sides lie at (..., 4) distances from (..., 2) points."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)


def distances_to_sides(points: Tensor, boxes: Tensor) -> Tensor:
    """The inverse of `boxes_around`."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def decode_bins(box_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
    """(..., 4, R) logits to (..., 4) boxes. Each side lies at the mean of its distribution over 0 to R − 1 strides."""
    bins = torch.arange(box_logits.shape[-1], device=box_logits.device, dtype=torch.float32)
    probabilities = box_logits.float().softmax(-1)
    distances = (probabilities * bins).sum(-1)  # Autocast would round a matrix product.
    return boxes_around(points, distances * strides)


def decode_distances(box_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
    """(..., 4, 1) distances in strides, to (..., 4) boxes."""
    return boxes_around(points, box_logits[..., 0].float() * strides)
