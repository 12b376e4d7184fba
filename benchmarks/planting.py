"""Planting label errors of four kinds in a dataset, so that a search for them can be scored."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detector.records import Kind, Split, rows, stack

SHARE = 0.05  # of the boxes


class Planted(NamedTuple):
    image: int
    kind: str
    places: list[list[float]]  # where the box was, or is now, or both


def iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared + 1e-9)


def plant(split: Split, seed: int) -> tuple[Split, list[Planted]]:
    """The kinds take turns. A dataset of one class has no wrong one."""
    rng, classes = np.random.default_rng(seed), len(split.classes)
    truth = rows(split.boxes, split.boxes.kind == Kind.OBJECT)
    boxes = rows(truth, np.arange(len(truth.image)))  # a copy
    kinds = ["missing", "misplaced", "spurious"] + ["wrong_class"] * (classes > 1)
    planted, kept, added = [], np.ones(len(boxes.image), bool), []
    for turn, row in enumerate(rng.permutation(len(kept))[: round(SHARE * len(kept))].tolist()):
        kind, image, box = kinds[turn % len(kinds)], int(truth.image[row]), truth.xyxy[row]
        size, places = split.images.size[image], [box]
        if kind == "missing":
            kept[row] = False
        elif kind == "wrong_class":
            boxes.classes[row] = (truth.classes[row] + rng.integers(1, classes)) % classes
        elif kind == "misplaced":
            boxes.xyxy[row] = _moved(box, size, rng)
            places.append(boxes.xyxy[row])
        else:
            places = [_on_nothing(box, size, truth.xyxy[truth.image == image], rng)]
            added.append(rows(truth, np.array([row]))._replace(xyxy=places[0][None]))
        planted.append(Planted(image, kind, np.array(places).tolist()))
    boxes = stack([rows(boxes, kept), *added])
    return replace(split, boxes=rows(boxes, np.argsort(boxes.image, kind="stable"))), planted


def _moved(box: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shifted until its IoU with the true box is from 0.2 to 0.5."""
    while True:
        shift = rng.uniform(-0.7, 0.7, 2) * (box[2:] - box[:2])
        moved = (box.reshape(2, 2) + shift).clip(0, size).ravel()
        if 0.2 <= iou(moved, box[None])[0] <= 0.5:
            return moved


def _on_nothing(like: np.ndarray, size: np.ndarray, others: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A box of the same size, at whichever of a few random places overlaps the true boxes least."""
    sides = np.minimum(like[2:] - like[:2], size)
    corners = rng.uniform(0, 1, (20, 2)) * (size - sides)
    return min(np.concatenate([corners, corners + sides], 1), key=lambda box: iou(box, others).max())
