"""Validating in few input shapes, since cuDNN tries all its kernels afresh on each new one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from detector.data.images import Letterbox

MOST_SHAPES = 4

Canvas = tuple[int, int]


def on_few_canvases(frames: Sequence[Letterbox]) -> list[Letterbox]:
    """Pad some pictures further. Two canvases at a time give way to one that holds both, where that adds least."""
    own = [(int(frame.canvas[0]), int(frame.canvas[1])) for frame in frames]
    uses = Counter(own)
    becomes = {canvas: canvas for canvas in uses}

    def added_pixels(pair: tuple[Canvas, Canvas]) -> int:
        return sum(uses[canvas] * (math.prod(_around(*pair)) - math.prod(canvas)) for canvas in pair)

    while len(uses) > MOST_SHAPES:
        pair = min(combinations(uses, 2), key=added_pixels)
        merged, count = _around(*pair), uses.pop(pair[0]) + uses.pop(pair[1])
        uses[merged] += count
        becomes = {canvas: merged if now in pair else now for canvas, now in becomes.items()}
    return [frame._replace(canvas=np.array(becomes[canvas])) for frame, canvas in zip(frames, own, strict=True)]


def _around(first: Canvas, second: Canvas) -> Canvas:
    return max(first[0], second[0]), max(first[1], second[1])


def equal_batches(members: list[int], most: int) -> Iterator[list[int]]:
    """Batches of one size. The last reaches back into the one before it, if it must."""
    size = math.ceil(len(members) / math.ceil(len(members) / most))
    for start in range(0, len(members), size):
        yield members[min(start, len(members) - size) : start + size]
