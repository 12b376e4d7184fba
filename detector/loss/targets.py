"""Labels to `Targets`. Which points lie in which box depends on the labels alone, so the loader works it out.

An example, with one 32×32 image, one level of stride 8, and rows of 4 in place of ROW_WIDTH. The points are the cell
centres, numbered row by row:

            x = 4  12  20  28
    y =  4      0   1   2   3      box 0 = (0, 0, 24, 16)    holds the points 0, 1, 2, 4, 5 and 6
        12      4   5   6   7      box 1 = (21, 21, 23, 23)  holds none, so it is tiny and takes point 10
        20      8   9  10  11
        28     12  13  14  15

    candidates = [[ 0,  1,  2,  4],      row_box = [0,       first_row = [0, 2]
                  [ 5,  6, -1, -1],                 0,       tiny = [False, True]
                  [10, -1, -1, -1]]                 1]

The boxes and the rows are then padded to powers of two. In a batch, image i's points begin at i × A.

Shapes: B batch, A anchor points, G boxes, L levels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from detector.records import ranges, stack
from detector.schema import STRIDES, LossConfig
from detector.structures import Labels, Targets

ROW_WIDTH = 64  # Rows make the candidates a rectangle, and narrow ones waste little on a small box.
MIN_BUCKET = 32
_FINEST = 0  # the index of that level


def bucket(count: int) -> int:
    """The padded size for `count` entries: a power of two, with at least one entry of padding."""
    return max(MIN_BUCKET, 1 << count.bit_length())


def pack_targets(
    labels: Sequence[Labels],
    size: Sequence[int],
    strides: Sequence[int],
    tiny_boxes: bool,
    p2_below: int = 0,
    needs_nms: bool = True,
) -> Targets:
    """Pack the labels of a batch whose images have `size` (height, width).

    With `tiny_boxes`, a box that holds no point takes the nearest. The last two arguments go to `_p2_apart`.
    """
    grid = _Grid(size, strides)
    image = np.repeat(np.arange(len(labels)), [len(sample.boxes) for sample in labels])  # (G,)
    boxes, classes, ignore = stack(labels)  # all the images' labels, end to end

    ignored = np.zeros(len(labels) * grid.points, bool)  # (B × A,)
    ignored[grid.list_points(grid.windows(boxes[ignore]), image[ignore])] = True
    boxes, classes, image = boxes[~ignore], classes[~ignore], image[~ignore]

    windows = grid.windows(boxes)
    if p2_below and strides[_FINEST] == STRIDES["p2"]:
        listed, windows = _p2_apart(windows, p2_below, needs_nms)
        boxes, classes, image = boxes[listed], classes[listed], image[listed]
    tiny = (windows.point_counts() == 0) & tiny_boxes  # (G,)
    windows = grid.with_nearest_cells(windows, boxes, tiny)

    # Each box fills as many rows as its points need, and at least one.
    counts = windows.point_counts()
    rows = np.maximum(np.ceil(counts / ROW_WIDTH).astype(np.int64), 1)  # (G,)
    first_row = rows.cumsum() - rows
    used_rows = int(rows.sum())

    box_count, row_count = bucket(len(boxes)), bucket(used_rows)
    candidates = np.full(row_count * ROW_WIDTH, -1, np.int32)
    candidates[ranges(first_row * ROW_WIDTH, counts)] = grid.list_points(windows, image)
    return Targets(
        boxes=_padded(boxes.astype(np.float32), box_count, 0),
        classes=_padded(classes.astype(np.int64), box_count, 0),
        tiny=_padded(tiny, box_count, False),
        first_row=_padded(first_row, box_count, used_rows),  # The padding boxes share one row of padding.
        candidates=torch.from_numpy(candidates).view(row_count, ROW_WIDTH),
        row_box=_padded(np.repeat(np.arange(len(boxes)), rows), row_count, len(boxes)),
        ignored=torch.from_numpy(ignored).view(len(labels), grid.points),
    )


def packer(
    strides: Sequence[int], needs_nms: bool, config: LossConfig
) -> Callable[[Sequence[Labels], Sequence[int]], Targets]:
    """`pack_targets` for a model and a recipe. It can be sent to a worker process."""
    return partial(
        pack_targets, strides=strides, tiny_boxes=config.tiny_boxes, p2_below=config.p2_below, needs_nms=needs_nms
    )


class _Windows(NamedTuple):
    """For each box and level, a rectangle of cells. The last dimension is (along x, along y)."""

    first: np.ndarray  # (G, L, 2) its top-left cell
    span: np.ndarray  # (G, L, 2) its number of cells

    def point_counts(self) -> np.ndarray:
        """(G,) over all levels."""
        return self.span.prod(2).sum(1)


def _p2_apart(windows: _Windows, p2_below: int, needs_nms: bool) -> tuple[np.ndarray, _Windows]:
    """P2 has three quarters of any box's points, and would crowd the other levels out of its best few.

    So it gets only the boxes that hold fewer than `p2_below` points on those levels. Where NMS will choose between
    them, such a box is listed twice: for P2 alone, and for the others, which then learn what they would without P2.
    Returns which box each entry is, and the entries' windows.
    """
    coarser = _Windows(windows.first[:, 1:], windows.span[:, 1:]).point_counts()  # (G,)
    is_large = coarser >= p2_below
    is_twice = (coarser > 0) & ~is_large & needs_nms
    span, for_p2 = windows.span.copy(), windows.span[is_twice]
    span[is_large | is_twice, _FINEST] = 0
    for_p2[:, 1:] = 0
    listed = np.concatenate([np.arange(len(span)), np.flatnonzero(is_twice)])
    return listed, _Windows(windows.first[listed], np.concatenate([span, for_p2]))


class _Grid:
    """The anchor points of all L levels, in the order of `boxes.anchor_points`."""

    def __init__(self, size: Sequence[int], strides: Sequence[int]) -> None:
        height, width = size
        self.strides = np.array(strides)[:, None]  # (L, 1)
        self.cells = np.array([width, height]) // self.strides  # (L, 2) columns and rows
        per_level = self.cells.prod(1)
        self.level_start = per_level.cumsum() - per_level  # (L,) the number of each level's first point
        self.points = int(per_level.sum())

    def windows(self, boxes: np.ndarray) -> _Windows:
        """The cells whose centres lie strictly inside each box. Cell i has its centre at (i + 0.5) × stride."""
        first = (np.floor(boxes[:, None, :2] / self.strides - 0.5) + 1).clip(0, self.cells)
        stop = np.ceil(boxes[:, None, 2:] / self.strides - 0.5).clip(first, self.cells)
        return _Windows(first.astype(np.int64), (stop - first).astype(np.int64))

    def with_nearest_cells(self, windows: _Windows, boxes: np.ndarray, tiny: np.ndarray) -> _Windows:
        """Along an axis that it holds no point of, each `tiny` box takes the finest level's cell under its centre."""
        first, span = windows.first.copy(), windows.span.copy()
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        under_centre = (centres // self.strides[_FINEST]).clip(0, self.cells[_FINEST] - 1)  # (G, 2)
        empty = tiny[:, None] & (span[:, _FINEST] == 0)  # (G, 2)
        first[:, _FINEST] = np.where(empty, under_centre, first[:, _FINEST])
        span[:, _FINEST] = np.where(empty, 1, span[:, _FINEST])
        return _Windows(first, span)

    def list_points(self, windows: _Windows, image: np.ndarray) -> np.ndarray:
        """The index in B × A of every point of the windows, box by box."""
        first_x, first_y = windows.first[..., 0], windows.first[..., 1]  # (G, L)
        columns = np.broadcast_to(self.cells[:, 0], first_x.shape)
        level_start = image[:, None] * self.points + self.level_start  # (G, L) in B × A
        corner = level_start + first_y * columns + first_x  # (G, L) each window's first point

        # Each line of a window is a run of consecutive points, and starts `columns` after the line above.
        widths, heights = windows.span[..., 0].ravel(), windows.span[..., 1].ravel()  # (G × L,)
        window = np.repeat(np.arange(len(heights)), heights)  # for each line
        line = ranges(np.zeros_like(heights), heights)  # its number within that window
        line_start = corner.ravel()[window] + line * columns.ravel()[window]
        return ranges(line_start, widths[window])


def _padded(values: np.ndarray, length: int, fill: int) -> torch.Tensor:
    padded = np.full((length, *values.shape[1:]), fill, values.dtype)
    padded[: len(values)] = values
    return torch.from_numpy(padded)
