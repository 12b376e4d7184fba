"""Labels to `Targets`. Which points lie in which box depends on the labels alone, so the loader works it out."""

from collections.abc import Sequence

import numpy as np
import torch

from detector.records import ranges
from detector.structures import Labels, Targets

ROW_WIDTH = 64
MIN_BUCKET = 32


def bucket(count: int) -> int:
    """The padded size for `count` entries: a power of two, with at least one entry of padding."""
    return max(MIN_BUCKET, 1 << count.bit_length())


def pack_targets(labels: Sequence[Labels], size: Sequence[int], strides: Sequence[int], tiny_boxes: bool) -> Targets:
    """Pack the labels of a batch whose images have `size` (height, width)."""
    grid = _Grid(size, strides)
    image = np.repeat(np.arange(len(labels)), [len(sample.boxes) for sample in labels])
    boxes, classes, ignore = (np.concatenate(column) for column in zip(*labels, strict=True))

    ignored = np.zeros(len(labels) * grid.points, bool)
    ignored[grid.list_points(*grid.windows(boxes[ignore]), image[ignore])] = True

    boxes, classes, image = boxes[~ignore], classes[~ignore], image[~ignore]
    first, span = grid.windows(boxes)
    tiny = (span.prod(2).sum(1) == 0) & tiny_boxes
    # Along an axis that it holds no point of, a tiny box takes the finest level's cell under its centre.
    borrowed = tiny[:, None] & (span[:, 0] == 0)
    under_centre = ((boxes[:, :2] + boxes[:, 2:]) / 2 // strides[0]).clip(0, grid.cells[0] - 1)
    first[:, 0] = np.where(borrowed, under_centre, first[:, 0])
    span[:, 0] += borrowed

    counts = span.prod(2).sum(1)
    rows = np.maximum(-(-counts // ROW_WIDTH), 1)
    first_row, used_rows = rows.cumsum() - rows, int(rows.sum())
    box_count, row_count = bucket(len(boxes)), bucket(used_rows)
    candidates = np.full(row_count * ROW_WIDTH, -1, np.int32)
    candidates[ranges(first_row * ROW_WIDTH, counts)] = grid.list_points(first, span, image)
    return Targets(
        boxes=_padded(boxes.astype(np.float32), box_count, 0),
        classes=_padded(classes.astype(np.int64), box_count, 0),
        tiny=_padded(tiny, box_count, False),
        first_row=_padded(first_row, box_count, used_rows),  # padding boxes share a row of padding
        candidates=torch.from_numpy(candidates).view(row_count, ROW_WIDTH),
        row_box=_padded(np.repeat(np.arange(len(boxes)), rows), row_count, len(boxes)),
        ignored=torch.from_numpy(ignored).view(len(labels), grid.points),
    )


class _Grid:
    """The anchor points of all L levels, in the order of `boxes.anchor_points`."""

    def __init__(self, size: Sequence[int], strides: Sequence[int]) -> None:
        self.strides = np.array(strides)[:, None]
        self.cells = np.array([size[1], size[0]]) // self.strides  # (L, 2) columns and rows
        per_level = self.cells.prod(1)
        self.level_start, self.points = per_level.cumsum() - per_level, int(per_level.sum())

    def windows(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first cell and the number of cells, both (G, L, 2), whose centres lie strictly inside each box."""
        first = (np.floor(boxes[:, None, :2] / self.strides - 0.5) + 1).clip(0, self.cells)
        stop = np.ceil(boxes[:, None, 2:] / self.strides - 0.5).clip(first, self.cells)
        return first.astype(np.int64), (stop - first).astype(np.int64)

    def list_points(self, first: np.ndarray, span: np.ndarray, image: np.ndarray) -> np.ndarray:
        """The index in B × A of every point of the windows, box by box."""
        columns = np.broadcast_to(self.cells[:, 0], first.shape[:2])
        corner = image[:, None] * self.points + self.level_start + first[..., 1] * columns + first[..., 0]
        heights = span[..., 1].ravel()
        line_corner, line_step, line_length = (np.repeat(a.ravel(), heights) for a in (corner, columns, span[..., 0]))
        return ranges(line_corner + line_step * ranges(np.zeros_like(heights), heights), line_length)


def _padded(values: np.ndarray, length: int, fill: int) -> torch.Tensor:
    padded = np.full((length, *values.shape[1:]), fill, values.dtype)
    padded[: len(values)] = values
    return torch.from_numpy(padded)
