"""Planning a sample: which images, which matrices, which boxes survive. No pixel is touched here.

Coordinates are continuous: pixel i covers i to i + 1.
"""

import math
from typing import NamedTuple

import numpy as np

from detector.records import Kind, Split, areas
from detector.schema import AugmentConfig
from detector.structures import Labels

MIN_VISIBLE_SHARE = 0.1  # of a box's area, after the output's edge has cut it

# The corner of each mosaic tile that touches the centre, as shares of the tile's width and height.
_CENTRE_CORNERS = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_BOX_CORNERS = np.array([[0, 1], [2, 1], [0, 3], [2, 3]])


class Plan(NamedTuple):
    images: np.ndarray  # (T,) one tile, or four that never overlap
    matrices: np.ndarray  # (T, 2, 3) from each stored image to the output
    gains: np.ndarray  # (3,) hue shift in turns, saturation gain, value gain
    labels: Labels


def transform_boxes(boxes: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """The upright boxes (G, 4) around boxes moved by one matrix (G, 2, 3) each."""
    corners = matrices[:, :, :2] @ boxes[:, _BOX_CORNERS.T] + matrices[:, :, 2:]  # (G, xy, corner)
    return np.concatenate([corners.min(2), corners.max(2)], 1)


class Planner:
    def __init__(self, split: Split, stored_sizes: np.ndarray, config: AugmentConfig) -> None:
        self.config, self.sizes, self.starts = config, stored_sizes, split.box_starts()
        boxes = split.boxes
        self.boxes = boxes.xyxy * np.tile(stored_sizes / split.images.size, 2)[boxes.image]
        self.classes, self.ignore = boxes.classes, boxes.kind != Kind.OBJECT

    def plan(self, index: int, size: int, mosaic: bool, rng: np.random.Generator) -> Plan:
        """Plan a `size` × `size` sample around image `index`."""
        config = self.config
        if mosaic and rng.random() < config.mosaic:
            images = np.array([index, *rng.integers(len(self.sizes), size=3)])[rng.permutation(4)]
            centre, anchors = rng.uniform(-0.5, 0.5, 2), _CENTRE_CORNERS
        else:
            images, centre, anchors = np.array([index]), np.zeros(2), np.array([[0.5, 0.5]])
        # Lay the tiles out around the origin, each with a longer side of 1, then move them all together.
        sizes = self.sizes[images]
        unit = 1 / sizes.max(1, keepdims=True)
        linear, shift = self._view(size, rng)
        offsets = (centre - anchors * sizes * unit) @ linear.T + shift
        matrices = np.concatenate([linear * unit[:, :, None], offsets[:, :, None]], 2)
        gains = rng.uniform(-1, 1, 3) * (config.hue, config.saturation, config.value) + (0, 1, 1)
        return Plan(images, matrices, gains, self._surviving_labels(images, matrices, size))

    def _view(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rotation, scale and flips as a (2, 2) matrix, and the (2,) place of the origin in the output."""
        config = self.config
        turn, zoom, x, y, flip_x, flip_y = rng.random(6).tolist()
        angle = math.radians((2 * turn - 1) * config.degrees)
        scale = size * (1 + (2 * zoom - 1) * config.scale)
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        sign_x, sign_y = -1 if flip_x < config.flip_horizontal else 1, -1 if flip_y < config.flip_vertical else 1
        linear = np.array([[sign_x * cos, -sign_x * sin], [sign_y * sin, sign_y * cos]])
        return linear, size * (0.5 + (2 * np.array([x, y]) - 1) * config.translate)

    def _surviving_labels(self, images: np.ndarray, matrices: np.ndarray, size: int) -> Labels:
        spans = [np.arange(self.starts[image], self.starts[image + 1]) for image in images]
        rows = np.concatenate(spans)
        whole = transform_boxes(self.boxes[rows], np.repeat(matrices, [len(span) for span in spans], 0))
        visible, ignore = whole.clip(0, size), self.ignore[rows]
        shorter_side = (visible[:, 2:] - visible[:, :2]).min(1)
        findable = (shorter_side >= self.config.min_box_side) & (areas(visible) > MIN_VISIBLE_SHARE * areas(whole))
        keep = (shorter_side > 0) & (findable | ignore)
        return Labels(visible[keep].astype(np.float32), self.classes[rows[keep]], ignore[keep])
