"""The one inference loop. Validation, evaluation and prediction differ only in the runtime and images they give it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detector.data.images import Letterbox
from detector.engine.selection import Selection, select
from detector.hardware import AtOnce, using
from detector.records import Detections
from detector.structures import Candidates
from detector.traps import naming_view_errors

_CPU_PIXELS, _DEVICE_PIXELS = 1 << 20, 1 << 24  # in a batch. A CPU is fastest while the maps fit its cache.
_MOST_PER_BATCH = 64


class InputBatch(NamedTuple):
    images: Tensor  # (B, H, W, 3) uint8 RGB, letterboxed, on the CPU
    members: list[int]  # the place of each among the images that `infer` was given


class Runtime:
    """Something that runs a model."""

    def __init__(self, device: torch.device, needs_nms: bool, most_per_batch: int | None = None) -> None:
        self.device, self.needs_nms = device, needs_nms
        self.at_once = AtOnce("Detection", most_per_batch)
        # A runtime may have one set of buffers, which the next call overwrites. So threads take turns at it.
        self.turn = threading.Lock()

    def __call__(self, batch: InputBatch, confidence: float) -> list[Candidates]:
        """Each image's candidates, on the CPU. Points that score no more than `confidence` may be left out."""
        raise NotImplementedError

    def batch_size(self, canvas: np.ndarray) -> int:
        """How many inputs of this (width, height) it is best given at once."""
        pixels = _CPU_PIXELS if self.device.type == "cpu" else _DEVICE_PIXELS
        return int(np.clip(pixels // canvas.prod(), 1, self.at_once.most or _MOST_PER_BATCH))

    def batches(self, frames: Sequence[Letterbox]) -> Iterator[list[int]]:
        """Images that pad to the same shape go together, so that an image's result doesn't depend on its company."""
        for members in same_shapes(frames):
            size = self.batch_size(frames[members[0]].canvas)
            for start in range(0, len(members), size):
                yield members[start : start + size]


@naming_view_errors()
@torch.inference_mode()
def infer(
    runtime: Runtime, frames: Sequence[Letterbox], image_at: Callable[[int], np.ndarray], selection: Selection
) -> list[Detections]:
    """The detections of each image, in its original pixels. `frames[i]` places `image_at(i)` in the input."""
    found = {}
    for members in runtime.batches(frames):
        images = np.stack([frames[index].paint(image_at(index)) for index in members])
        run = partial(_run_parts, runtime, InputBatch(torch.from_numpy(images), members), selection.lowest_confidence)
        with runtime.turn, using(runtime.device):
            candidates = runtime.at_once.attempt(len(members), run)
        for index, own in zip(members, candidates, strict=True):
            detections = select(own, selection, runtime.needs_nms)
            found[index] = detections.with_boxes(frames[index].to_original(detections.xyxy))
    return [found[index] for index in range(len(frames))]


def _run_parts(runtime: Runtime, batch: InputBatch, confidence: float, parts: list[slice]) -> list[Candidates]:
    candidates = []
    for part in parts:
        candidates += runtime(InputBatch(batch.images[part], batch.members[part]), confidence)
    return candidates


def same_shapes(frames: Sequence[Letterbox]) -> list[list[int]]:
    """The places of the frames, in groups of one canvas."""
    groups = defaultdict(list)
    for index, frame in enumerate(frames):
        groups[tuple(frame.canvas.tolist())].append(index)
    return list(groups.values())
