"""Painting a plan on the CPU: one warp per tile, straight into the output."""

import cv2
import numpy as np

from detector.data.colour import shift_colours
from detector.data.images import PAD_VALUE
from detector.data.mosaic import Plan, transform_boxes
from detector.data.store import ImageStore


def paint(plan: Plan, store: ImageStore, out: np.ndarray) -> None:
    """Fill `out`, (size, size, 3) uint8."""
    sizes = store.sizes[plan.images]
    extents = transform_boxes(np.concatenate([np.zeros_like(sizes), sizes], 1), plan.matrices)
    windows = np.ceil(extents - 0.5).clip(0, len(out)).astype(int)  # the pixels whose centres a tile covers
    out.fill(PAD_VALUE)
    for image, matrix, (x1, y1, x2, y2) in zip(plan.images.tolist(), plan.matrices, windows.tolist(), strict=True):
        if x1 < x2 and y1 < y2:
            local = matrix.copy()
            local[:, 2] += (matrix[:, :2].sum(1) - 1) / 2 - (x1, y1)  # OpenCV puts pixel i at i, not i + 0.5
            # An upright tile fills its window. A turned one must leave its neighbours' corners as they are.
            border = cv2.BORDER_TRANSPARENT if matrix[0, 1] else cv2.BORDER_REPLICATE
            cv2.warpAffine(store[image], local, (x2 - x1, y2 - y1), out[y1:y2, x1:x2], borderMode=border)
    shift_colours(out, plan.gains)
