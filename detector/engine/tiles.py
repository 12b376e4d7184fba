"""Small objects in large pictures: overlapping tiles plus the whole view, merged into one set of boxes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch

from detector.boxes import BoxPair
from detector.model.postprocess import Found
from detector.records import areas, rows, stack

Window = tuple[int, int, int, int]

OVERLAP = 0.25  # the least share of a tile that its neighbour repeats
SAME_OBJECT_IOU = 0.5
_EDGE = 0.01  # a box within this share of a tile's side from a seam counts as cut by it


def tile_windows(width: int, height: int, tile: int) -> list[Window]:
    """The whole view, then evenly spread tiles if the picture is larger than one."""

    def starts(length: int) -> list[int]:
        steps = max(math.ceil((length - tile) / (tile * (1 - OVERLAP))), 0)
        return np.linspace(0, max(length - tile, 0), steps + 1).round().astype(int).tolist()

    tiles = [(x, y, min(x + tile, width), min(y + tile, height)) for y in starts(height) for x in starts(width)]
    return [(0, 0, width, height), *(tiles if len(tiles) > 1 else [])]


def merge_views(views: Sequence[Found], windows: Sequence[Window]) -> Found:
    """Join what each window found, in its own pixels.

    Two boxes of one class are one object if they agree within the area that both windows see. Its box is the
    best that a tile saw whole, or else the whole view's, or else the span of the pieces. A piece is dropped if
    another tile saw all of its area and found nothing there.
    """
    frames = np.array(windows, float)
    view = np.repeat(np.arange(len(views)), [len(found.scores) for found in views])
    found = stack(views)
    boxes = found.boxes + np.tile(frames[view, :2], 2)
    margin = _EDGE * (frames[view, 2:] - frames[view, :2]).max(1, keepdims=True)
    cut = ((np.abs(boxes - frames[view]) <= margin) & (frames[view] != frames[0])).any(1)
    partners = _partners(boxes, found.classes, view, frames)
    # Whole boxes from tiles lead, then the whole view's, and pieces last: a piece's score says little.
    rank = np.where(cut, 2, view == 0)
    kept, merged, scores, used = [], [], [], np.zeros(len(boxes), bool)
    for leader in np.lexsort((-found.scores, rank)).tolist():
        if used[leader]:
            continue
        by_view = {view[other]: other for _, other in sorted(partners[leader]) if not used[other]}
        members = [leader, *by_view.values()]
        used[members] = True
        pieces = boxes[[member for member in members if cut[member]] if cut[leader] else [leader]]
        box = np.concatenate([pieces[:, :2].min(0), pieces[:, 2:].max(0)])
        if cut[leader] and _seen_whole_elsewhere(box, frames, margin[leader]):
            continue
        kept.append(leader)
        merged.append(box)
        whole = [member for member in members if not cut[member]]
        scores.append(found.scores[whole or members].max())
    result = Found(np.array(merged).reshape(-1, 4), np.array(scores, np.float32), found.classes[kept])
    return rows(result, np.argsort(-result.scores, kind="stable"))


def _seen_whole_elsewhere(box: np.ndarray, frames: np.ndarray, margin: np.ndarray) -> bool:
    clear = np.concatenate([box[:2] - frames[1:, :2], frames[1:, 2:] - box[2:]], 1) > margin
    return bool((clear | (frames[1:] == frames[0])).all(1).any())


def _partners(
    boxes: np.ndarray, classes: np.ndarray, view: np.ndarray, frames: np.ndarray
) -> dict[int, list[tuple[float, int]]]:
    """For each box, the (IoU, index) of the other views' boxes that may be the same object."""
    partners, members = defaultdict(list), [np.flatnonzero(view == index) for index in range(len(frames))]
    for first, second in combinations(range(len(frames)), 2):
        low, high = frames[[first, second], :2].max(0), frames[[first, second], 2:].min(0)
        if (low >= high).any():
            continue
        sides = []
        for indices in (members[first], members[second]):
            seen = boxes[indices].clip(np.tile(low, 2), np.tile(high, 2))
            sides.append((indices[areas(seen) > 0], torch.from_numpy(seen[areas(seen) > 0])))
        (a, seen_a), (b, seen_b) = sides
        iou = BoxPair(seen_a[:, None], seen_b).iou.numpy() * (classes[a, None] == classes[b])
        for row, column in np.argwhere(iou > SAME_OBJECT_IOU).tolist():
            partners[a[row]].append((iou[row, column], b[column]))
            partners[b[column]].append((iou[row, column], a[row]))
    return partners
