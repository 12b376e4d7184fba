"""Ranking labels by how firmly a model disagrees with them.

Models differ in how high they score, and so do classes. So a detection's `firmness` is its score over the median score
that the labelled objects of its class get. A firmness of 1 means "as sure as it usually is of these".
"""

from typing import NamedTuple

import numpy as np

from detector.metrics.matching import Pairs, overlapping_pairs, regions_per_class, run_starts
from detector.records import Boxes, Detections, Kind, Split, rows, stack

KINDS = ("missing", "wrong_class", "misplaced", "spurious")
MISSING, WRONG_CLASS, MISPLACED, SPURIOUS = range(4)

_NEAR_IOU, _TOUCHING_IOU, _SAME_IOU, _WELL_PLACED_IOU = 0.1, 0.3, 0.5, 0.7
_LEAST_USUAL_SCORE = 0.2  # A class that the model has not learned must not look certain.
_LEAST_DOUBT = 0.1
_FIRM_ENOUGH = 0.25  # to say what is there instead


class Suspects(NamedTuple):
    """Likeliest first."""

    kind: np.ndarray  # (S,) index into KINDS
    doubt: np.ndarray  # (S,) from 0 to 1; it ranks, and is no probability
    image: np.ndarray  # (S,)
    label: np.ndarray  # (S,) row among the split's boxes, or −1 for a missing one
    detection: np.ndarray  # (S,) row of what the model sees there, or −1 if it sees nothing


def rank_suspects(split: Split, found: Detections, known: np.ndarray) -> Suspects:
    """`known` (K,) says which classes the model has. It has no opinion of the others' labels."""
    boxes, is_object = split.boxes, split.boxes.kind == Kind.OBJECT
    pairs = overlapping_pairs(found, boxes, _NEAR_IOU, same_class=False)
    pairs = rows(pairs, is_object[pairs.truth])
    matching = (found.classes[pairs.detection] == boxes.classes[pairs.truth]) & (pairs.overlap >= _SAME_IOU)

    support, _ = _strongest(rows(pairs, matching), found.score[pairs.detection[matching]], boxes)
    usual, found_share = _by_class(support[is_object], boxes.classes[is_object], len(split.classes))
    firmness = found.score / usual[found.classes]

    # A detection speaks about one label: one that it matches, or else the one that it overlaps most.
    by_preference = rows(pairs, np.lexsort((-pairs.overlap, ~matching, pairs.detection)))
    nearest = rows(by_preference, run_starts(by_preference.detection))
    of_labels = _doubt_labels(boxes, found, nearest, firmness.clip(max=1), found_share)
    of_labels = rows(of_labels, is_object & known[boxes.classes])

    # A label is missing where the model sees something that no label, region or other suspect accounts for.
    covered = np.zeros(len(found.score))
    np.maximum.at(covered, pairs.detection, np.interp(pairs.overlap, [_TOUCHING_IOU, _SAME_IOU], [0, 1]))
    covered[of_labels.detection[(of_labels.detection >= 0) & (of_labels.doubt >= 0.5)]] = 1
    regions = regions_per_class(rows(boxes, ~is_object), len(split.classes))
    covered[overlapping_pairs(found, regions, _SAME_IOU, region=np.ones(len(regions.image), bool)).detection] = 1
    # Labellers often pass over the less clear objects on purpose, so these rank a little lower than the other kinds.
    doubt, count = (1 - covered) * np.interp(firmness, [0, 1, 1.5], [0, 0.8, 1]), len(firmness)
    missing = Suspects(np.full(count, MISSING), doubt, found.image, np.full(count, -1), np.arange(count))

    every = stack([of_labels, missing])
    every = rows(every, every.doubt >= _LEAST_DOUBT)
    return rows(every, np.argsort(-every.doubt, kind="stable"))


def _doubt_labels(
    boxes: Boxes, found: Detections, nearest: Pairs, firmness: np.ndarray, found_share: np.ndarray
) -> Suspects:
    """An entry for every label, from the detections that back it, rival it with another class, or lie beside it."""
    agrees = found.classes[nearest.detection] == boxes.classes[nearest.truth]
    firm = firmness[nearest.detection]
    placed = np.interp(nearest.overlap, [_SAME_IOU, _WELL_PLACED_IOU], [0, 1])
    backing, _ = _strongest(nearest, firm * agrees * placed, boxes)
    rival, by_rival = _strongest(nearest, firm * ~agrees * (nearest.overlap >= _SAME_IOU), boxes)
    beside, by_beside = _strongest(nearest, firm * agrees * (1 - placed), boxes)

    # A wrong class is the error that a model learns by heart soonest, so backing only halves that doubt.
    doubts = np.zeros((len(KINDS), len(backing)))
    doubts[WRONG_CLASS] = rival / (1 + backing)
    doubts[MISPLACED] = beside * (1 - backing)
    doubts[SPURIOUS] = (1 - backing) * found_share[boxes.classes]
    is_explained = (np.maximum(rival, beside) >= _FIRM_ENOUGH) | (doubts.argmax(0) != SPURIOUS)
    kind = np.where(is_explained, np.where(doubts[WRONG_CLASS] >= doubts[MISPLACED], WRONG_CLASS, MISPLACED), SPURIOUS)
    detection = np.select([kind == WRONG_CLASS, kind == MISPLACED], [by_rival, by_beside], -1)
    return Suspects(kind, doubts.max(0), boxes.image, np.arange(len(kind)), detection)


def _strongest(pairs: Pairs, strength: np.ndarray, boxes: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """For each label, the highest strength among its pairs and the detection that has it, or else 0 and −1."""
    order = np.lexsort((-strength, pairs.truth))
    best = order[run_starts(pairs.truth[order])]
    values, detections = np.zeros(len(boxes.image)), np.full(len(boxes.image), -1)
    values[pairs.truth[best]], detections[pairs.truth[best]] = strength[best], pairs.detection[best]
    return values, detections


def _by_class(support: np.ndarray, classes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class's usual score, and the share of its labels that get at least a fifth of that."""
    usual, found_share = np.ones(count), np.zeros(count)
    for index in np.unique(classes):
        own = support[classes == index]
        usual[index] = max(np.median(own), _LEAST_USUAL_SCORE)
        found_share[index] = np.mean(own >= usual[index] / 5)
    return usual, found_share
