"""The tensor bundles that pass between loader, model and loss.

Boxes are xyxy pixels everywhere. Shapes: B batch, A anchor points, G boxes, K classes, R bins.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Features = dict[str, Tensor]  # (B, C, H, W) maps by level name, finest first
Terms = dict[str, Tensor]  # the scalar parts of the loss, by name


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA keeps the source alive until the copy is done, so only there does the host go on meanwhile."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Labels(NamedTuple):
    """The boxes of one image, in the pixels of the network's input."""

    boxes: np.ndarray  # (G, 4) float32
    classes: np.ndarray  # (G,) int64
    ignore: np.ndarray  # (G,) bool: a region to leave unpunished, not an object to find


class Sample(NamedTuple):
    """One painted training image, as an augmentation gets and returns it."""

    image: np.ndarray  # (H, W, 3) uint8 RGB
    labels: Labels


class Targets(NamedTuple):
    """A batch's boxes, each with the anchor points that lie inside it.

    A box's points fill as many rows of `candidates` as they need. G and the number of rows are padded to a
    few sizes, so that the loss sees few shapes and its cost follows the boxes that are there.
    """

    boxes: Tensor  # (G, 4)
    classes: Tensor  # (G,)
    tiny: Tensor  # (G,) bool: holds no point, so its candidates are the nearest ones
    first_row: Tensor  # (G,) the row at which its candidates start
    candidates: Tensor  # (rows, width) indices into the batch's B × A points; -1 is padding
    row_box: Tensor  # (rows,) the box that each row belongs to
    ignored: Tensor  # (B, A) bool: the point lies in an ignore region

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(upload(tensor, device) for tensor in self))


class Batch(NamedTuple):
    """What one training step learns from."""

    images: Tensor  # (B, H, W, 3) uint8 RGB
    targets: Targets

    def to(self, device: torch.device) -> "Batch":
        return Batch(upload(self.images, device), self.targets.to(device))

    def part(self, images: slice) -> "Batch":
        """Some of the images. The other images' boxes lose their points, and so become padding."""
        points = self.targets.ignored.shape[1]
        candidates = self.targets.candidates - images.start * points
        is_own = (candidates >= 0) & (candidates < (images.stop - images.start) * points)
        targets = self.targets._replace(candidates=candidates.where(is_own, -1), ignored=self.targets.ignored[images])
        return Batch(self.images[images], targets)


class Predictions(NamedTuple):
    """The raw output of one branch of a head. Only that head and its loss know how to read `box_logits`."""

    box_logits: Tensor  # (B, A, 4, R) R numbers for each of the left, top, right and bottom sides
    class_logits: Tensor  # (B, A, K)
    points: Tensor  # (A, 2) anchor points in pixels, level by level and row by row
    strides: Tensor  # (A, 1)


class TwoBranches(NamedTuple):
    """The raw output of a head that needs no NMS."""

    many: Predictions  # Several points learn each object, which is what trains the features well.
    one: Predictions  # One point learns each object, and its neighbours learn to stay silent.


class Candidates(NamedTuple):
    """Decoded predictions: a box and class scores for each point, before any is chosen as a detection.

    The leading dimensions are (B, A) for a batch, or (N,) for some of one image's points.
    """

    boxes: Tensor  # (..., 4)
    scores: Tensor  # (..., K) from 0 to 1


class Assignment(NamedTuple):
    """Up to k positive points for each box. No point has a score above zero twice."""

    points: Tensor  # (G, k) indices into the batch's B × A points
    scores: Tensor  # (G, k) target scores; 0 where the entry is not a positive
