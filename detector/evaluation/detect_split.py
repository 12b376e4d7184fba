"""Running a predictor over a split, with its classes matched to the dataset's by name."""

import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from tqdm import tqdm

from detector.data.class_names import match_names
from detector.data.identity import image_keys
from detector.data.index import numbered
from detector.data.splits import HOLDOUT
from detector.engine.predictor import Predictor
from detector.engine.sources import ahead
from detector.errors import UserError, abridge
from detector.records import Detections, Kind, Split, rows

Degrade = Callable[[np.ndarray], np.ndarray]


def detect_split(predictor: Predictor, split: Split, degrade: Degrade = np.asarray) -> tuple[Detections, float]:
    """The detections, and the milliseconds for each image from decoded pixels to boxes."""
    lookup = match_classes(predictor.classes, split.names)

    def read(batch: list[int]) -> tuple[list[int], list[np.ndarray]]:
        return batch, [degrade(predictor.read(str(split.images.file[index]))) for index in batch]

    frames = [predictor.frame(size) for size in split.images.size]
    batches = ([index] for index in range(len(split))) if predictor.tile else predictor.runtime.batches(frames)
    found: dict[int, Detections] = {}
    seconds = 0.0
    with tqdm(total=len(split), desc="detecting", leave=False, disable=None) as bar:
        for batch, images in ahead(map(read, batches)):
            began = time.perf_counter()
            found.update(zip(batch, predictor.detect(images), strict=True))
            seconds += time.perf_counter() - began
            bar.update(len(batch))
    detections = Detections.joined(found)
    detections = detections._replace(classes=lookup[detections.classes])
    return rows(detections, detections.classes >= 0), 1000 * seconds / len(split)


def match_classes(model: list[str], dataset: list[str]) -> np.ndarray:
    """Each of the model's classes as an index into the dataset's, or −1. Names match as they do for fine-tuning."""
    rows_of = numbered(dataset)
    matched = {own: rows_of[name] for name, own in match_names(dataset, model, {}).items()}
    lookup = np.array([matched.get(name, -1) for name in model])
    if dataset and (lookup < 0).all():
        cause = f"None of the model's classes ({abridge(model)}) is among the dataset's ({abridge(dataset)})."
        raise UserError(f"{cause} Classes are matched by name; a dataset file can `rename` them.")
    return lookup


def caveats(predictor: Predictor, split: Split, name: str) -> Iterator[str]:
    """What a reader of this model's figures on this split should know."""
    lookup = match_classes(predictor.classes, split.names)
    if extra := [own for own, index in zip(predictor.classes, lookup, strict=True) if index < 0]:
        yield f"The model's classes that this split lacks are not scored: {abridge(extra)}."
    if missing := [own for index, own in enumerate(split.classes) if index not in lookup]:
        yield f"The model cannot find these classes: {abridge(missing)}."
    cap, objects = predictor.selection.max_det, np.bincount(split.boxes.image[split.boxes.kind == Kind.OBJECT])
    if cap and (crowded := (objects > cap).sum()) and not predictor.tile:
        yield f"{crowded:,} images hold more objects than the {cap} detections kept. Raise --max-det."
    if predictor.info.trained_on and (seen := image_keys(split.images.file).among(predictor.info.trained_on).sum()):
        yield f"The model was trained on {seen:,} of these {len(split):,} images, so the figures flatter it."
    if name == "all" and predictor.info.val_split == HOLDOUT and not predictor.info.trained_on:
        yield f"An export has no record of its training images. If they are among these, add --split {HOLDOUT}."
    if name == HOLDOUT and not predictor.info.held_out and not predictor.info.holdout_checksum:
        yield "These are the images that a new run would hold out by default. The model has no record to confirm it."
    if predictor.info.nms:
        yield "This export drops low scores itself, so its AP is lower than the checkpoint's."


def latency_ms(predictor: Predictor, split: Split) -> float:
    """The median time from one decoded image to its boxes. The first calls at a shape are slower, and are left out."""
    slow = 4 if predictor.runtime.device.type == "cuda" else 1  # A GPU records a graph in the fourth.
    images = map(predictor.read, split.images.file[:8].tolist())
    seconds = [timeit.repeat(partial(predictor, image), number=1, repeat=slow + 3)[slow:] for image in images]
    return 1000 * float(np.median(seconds))
