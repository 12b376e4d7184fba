"""Planning a sample: which images, which matrices, which boxes survive. No pixel is touched here.

Coordinates are continuous: pixel i covers i to i + 1.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detector.records import Kind, Split, areas, ranges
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


def closing_augmentation(config: AugmentConfig) -> AugmentConfig:
    """A run ends on pictures more like the real ones. A faded red may be another class than a full one."""
    left = config.closing
    return replace(
        config,
        scale=config.scale * left.scale,
        hue=config.hue * left.colour,
        saturation=config.saturation * left.colour,
        value=config.value * left.colour,
    )


def widen(boxes: np.ndarray, least: float, size: int) -> np.ndarray:
    """Grow each side that is shorter than `least` about its centre, staying within 0 to `size`."""
    low, high = boxes[:, :2], boxes[:, 2:]
    thin = high - low < least
    start = ((low + high - least) / 2).clip(0, size - least)
    return np.concatenate([np.where(thin, start, low), np.where(thin, start + least, high)], 1)


class Planner:
    def __init__(self, split: Split, stored_sizes: np.ndarray, config: AugmentConfig) -> None:
        """`stored_sizes` (N, 2) are the widths and heights that the image store keeps the images at."""
        self.config = config
        self.closing = closing_augmentation(config)
        self.sizes = stored_sizes
        self.starts = split.box_starts()
        shrink = np.tile(stored_sizes / split.images.size, 2)  # (N, 4)
        self.boxes = split.boxes.xyxy * shrink[split.boxes.image]
        self.classes = split.boxes.classes
        self.ignore = split.boxes.kind != Kind.OBJECT

    def plan(
        self, index: int, partners: np.ndarray, size: int, mosaic: bool, rng: np.random.Generator, flips: bool = True
    ) -> Plan:
        """Plan a `size` × `size` sample around image `index`. A mosaic draws its other three from `partners`.

        `mosaic` is false in the run's closing span.
        """
        config = self.config if mosaic else self.closing

        # The T tiles are laid out near the origin, each with a longer side of 1. Four tiles each put a corner on a
        # random centre, and a single tile puts its middle on the origin.
        if mosaic and rng.random() < config.mosaic:
            images = np.array([index, *partners[rng.integers(len(partners), size=3)]])[rng.permutation(4)]
            centre = rng.uniform(-0.5, 0.5, 2)
            on_centre = _CENTRE_CORNERS
        else:
            images = np.array([index])
            centre = np.zeros(2)
            on_centre = np.array([[0.5, 0.5]])
        sizes = self.sizes[images]  # (T, 2)
        to_unit = 1 / sizes.max(1, keepdims=True)  # (T, 1)
        top_left = centre - on_centre * sizes * to_unit  # (T, 2)

        # One random view then takes that whole layout to the output.
        linear, origin = self._view(config, size, flips, rng)
        offsets = top_left @ linear.T + origin  # (T, 2)
        matrices = np.concatenate([linear * to_unit[:, :, None], offsets[:, :, None]], 2)  # (T, 2, 3)

        gains = rng.uniform(-1, 1, 3) * (config.hue, config.saturation, config.value) + (0, 1, 1)
        return Plan(images, matrices, gains, self._surviving_labels(images, matrices, size))

    def _view(
        self, config: AugmentConfig, size: int, flips: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rotation, scale and flips as a (2, 2) matrix, and the (2,) place of the origin in the output."""
        turn, zoom, x, y, flip_x, flip_y = rng.random(6).tolist()
        angle = math.radians((2 * turn - 1) * config.degrees)
        scale = size * (1 + (2 * zoom - 1) * config.scale)
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        sign_x = -1 if flips and flip_x < config.flip_horizontal else 1
        sign_y = -1 if flips and flip_y < config.flip_vertical else 1
        linear = np.array([[sign_x * cos, -sign_x * sin], [sign_y * sin, sign_y * cos]])
        origin = size * (0.5 + (2 * np.array([x, y]) - 1) * config.translate)
        return linear, origin

    def _surviving_labels(self, images: np.ndarray, matrices: np.ndarray, size: int) -> Labels:
        """The tiles' boxes in the output, without those of which too little is left to be found."""
        counts = self.starts[images + 1] - self.starts[images]
        rows = ranges(self.starts[images], counts)  # (G,) among the split's boxes
        whole = transform_boxes(self.boxes[rows], np.repeat(matrices, counts, 0))
        visible = whole.clip(0, size)
        sides = visible[:, 2:] - visible[:, :2]  # (G, 2)

        thick_enough = sides >= self.config.min_box_side
        if self.config.widen_thin:
            # A wire is thin by itself, and not because the output's edge has cut it.
            thick_enough |= sides >= (whole[:, 2:] - whole[:, :2]) / 2
        findable = thick_enough.all(1) & (areas(visible) > MIN_VISIBLE_SHARE * areas(whole))

        ignore = self.ignore[rows]
        keep = (sides > 0).all(1) & (findable | ignore)
        boxes = np.where(ignore[:, None], visible, widen(visible, self.config.min_box_side, size))
        return Labels(boxes[keep].astype(np.float32), self.classes[rows[keep]], ignore[keep])
