"""Where a model fails: a confusion matrix, the worst images, and the AP lost to each kind of error."""

from typing import NamedTuple

import numpy as np

from detector.metrics import matching
from detector.metrics.coco import RECALL_LEVELS
from detector.metrics.curves import Curve
from detector.metrics.matching import Pairs, overlapping_pairs
from detector.records import Boxes, Detections, Kind, Split, first_of_each, rows

MATCH_IOU, BACKGROUND_IOU = 0.5, 0.1
ERRORS = ("class", "location", "duplicate", "background", "missed")


class Confusion(NamedTuple):
    matrix: np.ndarray  # (K + 1, K + 1): rows are true classes, columns predicted ones, and the last is background
    mistakes: np.ndarray  # (N,) for each image, its missed objects plus its false detections


def confusion(split: Split, detections: Detections, confidence: float) -> Confusion:
    """Match confident detections at IoU 0.5: to their own class first, and what is left to any class."""
    background = len(split.classes)
    detections, truth, taken = _hits(split, rows(detections, detections.score >= confidence))
    pairs = overlapping_pairs(detections, truth, MATCH_IOU, same_class=False)
    spare = rows(pairs, (taken[pairs.detection] < 0) & ~np.isin(pairs.truth, taken))
    taken = np.maximum(taken, _take(spare, truth, len(taken)))
    missed = ~np.isin(np.arange(len(truth.image)), taken)
    true_class = np.append(truth.classes, background)[taken]
    matrix = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(matrix, (true_class, detections.classes), 1)
    np.add.at(matrix[:, background], truth.classes[missed], 1)
    wrong = np.concatenate([truth.image[missed], detections.image[true_class != detections.classes]])
    return Confusion(matrix, np.bincount(wrong, minlength=len(split)))


def lost_ap(split: Split, detections: Detections) -> dict[str, tuple[int, float]]:
    """For each kind of error, how many there are and the mAP50 gained by mending them (TIDE, Bolya et al. 2020)."""
    detections, truth, taken = _hits(split, detections)
    hit = taken >= 0
    kind, target = _classify(detections, truth, hit)
    found = np.isin(np.arange(len(truth.image)), taken)

    def mean_ap(keep: np.ndarray, hits: np.ndarray, classes: np.ndarray, wanted: np.ndarray) -> float:
        order = np.flatnonzero(keep)
        order = order[np.lexsort((-detections.score[order], classes[order]))]
        bounds = np.searchsorted(classes[order], np.arange(len(split.classes) + 1))
        positives, ap = np.bincount(wanted, minlength=len(split.classes)), []
        for index in np.unique(truth.classes):
            ranked = order[bounds[index] : bounds[index + 1]]
            curve = Curve.of(detections.score[ranked], hits[ranked], max(int(positives[index]), 1))
            ap.append(curve.precision_at(RECALL_LEVELS).mean() if positives[index] else 1)
        return float(np.mean(ap)) if ap else 0.0

    everything = np.ones(len(hit), bool)
    before, losses = mean_ap(everything, hit, detections.classes, truth.classes), {}
    for index, name in enumerate(ERRORS[:-1]):
        of_kind = kind == index
        # The best-scoring error on each unfound box becomes a hit; the others vanish.
        errors = np.flatnonzero(of_kind & ~np.append(found, True)[target])
        errors = errors[np.argsort(-detections.score[errors], kind="stable")]
        mended = errors[first_of_each(target[errors])]
        hits, classes = hit.copy(), detections.classes.copy()
        hits[mended], classes[mended] = True, truth.classes[target[mended]]
        losses[name] = int(of_kind.sum()), mean_ap(hits | ~of_kind, hits, classes, truth.classes) - before
    missed = ~found & ~np.isin(np.arange(len(found)), target)
    losses["missed"] = int(missed.sum()), mean_ap(everything, hit, detections.classes, truth.classes[~missed]) - before
    return losses


def _classify(detections: Detections, truth: Boxes, hit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's index in ERRORS (−1 for a hit), and the box that mending it would find (or −1)."""
    pairs = overlapping_pairs(detections, truth, BACKGROUND_IOU, same_class=False)
    same, close = detections.classes[pairs.detection] == truth.classes[pairs.truth], pairs.overlap >= MATCH_IOU
    kind, target = np.full(len(hit), ERRORS.index("background")), np.full(len(hit), -1)
    # A later line overrules an earlier one.
    for name, mask in (("location", same & ~close), ("class", ~same & close), ("duplicate", same & close)):
        best = matching.best_pairs(rows(pairs, mask))
        kind[best.detection], target[best.detection] = ERRORS.index(name), best.truth
    kind[hit] = target[hit] = -1
    return kind, target


def _hits(split: Split, detections: Detections) -> tuple[Detections, Boxes, np.ndarray]:
    """The detections and boxes that count, and the box of its own class that each detection takes, or −1."""
    boxes = matching.regions_per_class(split.boxes, len(split.classes))
    truth, regions = rows(boxes, boxes.kind == Kind.OBJECT), rows(boxes, boxes.kind != Kind.OBJECT)
    detections = matching.by_class_and_score(detections)
    taken = _take(overlapping_pairs(detections, truth, MATCH_IOU), truth, len(detections.score))
    excused = overlapping_pairs(detections, regions, MATCH_IOU, region=np.ones(len(regions.image), bool)).detection
    counted = (taken >= 0) | ~np.isin(np.arange(len(taken)), excused)
    return rows(detections, counted), truth, taken[counted]


def _take(pairs: Pairs, truth: Boxes, count: int) -> np.ndarray:
    pairs = rows(pairs, np.lexsort((pairs.overlap, pairs.detection)))
    appeal = np.ones((len(pairs.truth), 1), np.uint8)
    choosers, choice = matching.greedy_match(pairs.detection, pairs.truth, truth.image[pairs.truth], appeal)
    taken = np.full(count, -1)
    taken[choosers] = choice[:, 0]
    return taken
