"""The tensor bundles that pass between loader, model and loss.

Boxes are xyxy pixels everywhere. Shapes: B batch, A anchor points, G boxes, K classes, R bins.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Labels(NamedTuple):
    """The boxes of one image, in the pixels of the network's input."""

    boxes: np.ndarray  # (G, 4) float32
    classes: np.ndarray  # (G,) int64
    ignore: np.ndarray  # (G,) bool: a region to leave unpunished, not an object to find


class Sample(NamedTuple):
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


class Batch(NamedTuple):
    images: Tensor  # (B, H, W, 3) uint8 RGB
    targets: Targets


class Predictions(NamedTuple):
    box_logits: Tensor  # (B, A, 4, R) distances to the left, top, right and bottom sides, in strides
    class_logits: Tensor  # (B, A, K)
    points: Tensor  # (A, 2) anchor points in pixels, level by level and row by row
    strides: Tensor  # (A, 1)


class Assignment(NamedTuple):
    """Up to k positive points for each box. No point has a score above zero twice."""

    points: Tensor  # (G, k) indices into the batch's B × A points
    scores: Tensor  # (G, k) target scores; 0 where the entry is not a positive
