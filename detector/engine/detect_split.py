"""Running a predictor over a split, with its classes matched to the dataset's by name."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from detector.data.images import read_image
from detector.engine.predictor import Predictor, batches_by_shape, to_detections
from detector.engine.sources import ahead
from detector.errors import UserError, abridge
from detector.model.postprocess import Found
from detector.records import Detections, Split, rows


class Outcome(NamedTuple):
    detections: Detections
    ms_per_image: float  # from decoded pixels to boxes
    notes: list[str]


def detect_split(
    predictor: Predictor, split: Split, degrade: Callable[[np.ndarray], np.ndarray] | None = None
) -> Outcome:
    lookup, notes = match_classes(predictor.classes, split.names)

    def read(batch: list[int]) -> tuple[list[int], list[np.ndarray]]:
        images = [read_image(str(split.images.file[index])) for index in batch]
        return batch, list(map(degrade, images)) if degrade else images

    frames = [predictor.frame(size) for size in split.images.size]
    batches = batches_by_shape(frames, predictor.runtime.device, 1 if predictor.tile else None)
    found: dict[int, Found] = {}
    seconds = 0.0
    with tqdm(total=len(split), desc="detecting", leave=False, disable=None) as bar:
        for batch, images in ahead(map(read, batches)):
            began = time.perf_counter()
            found.update(zip(batch, predictor.detect(images), strict=True))
            seconds += time.perf_counter() - began
            bar.update(len(batch))
    detections = to_detections(found)
    detections = detections._replace(classes=lookup[detections.classes])
    return Outcome(rows(detections, detections.classes >= 0), 1000 * seconds / len(split), notes)


def match_classes(model: list[str], dataset: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each of the model's classes as an index into the dataset's, or −1. Letter case counts only if it must."""
    position = {name.casefold(): index for index, name in enumerate(dataset) if name not in model}
    exact = {name: index for index, name in enumerate(dataset)}
    lookup = np.array([exact[name] if name in exact else position.pop(name.casefold(), -1) for name in model])
    if dataset and (lookup < 0).all():
        raise UserError(
            f"None of the model's classes ({abridge(model)}) is among the dataset's ({abridge(dataset)}). "
            "Classes are matched by name; a dataset file can `rename` them."
        )
    notes = []
    if extra := [name for name, index in zip(model, lookup, strict=True) if index < 0]:
        notes.append(f"The model's classes that this split lacks are not scored: {abridge(extra)}.")
    if missing := [name for index, name in enumerate(dataset) if index not in lookup]:
        notes.append(f"The model cannot find these classes: {abridge(missing)}.")
    return lookup, notes


def latency_ms(predictor: Predictor, split: Split, images: int = 8) -> float:
    """The median time from one decoded image to its boxes."""
    times = []
    for image in map(read_image, split.images.file[:images].tolist()):
        predictor(image)  # the first call at a shape is slower
        for _ in range(3):
            began = time.perf_counter()
            predictor(image)
            times.append(time.perf_counter() - began)
    return 1000 * float(np.median(times))
