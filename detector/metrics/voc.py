"""PASCAL VOC's AP: 11 points for 2007, all points for 2012. Crowd and DontCare regions count as difficult."""

import numpy as np

from detector.metrics.curves import IOU_THRESHOLDS, Curve, Scores, at_thresholds, collect_scores
from detector.metrics.matching import best_pairs, by_class_and_score, overlapping_pairs, regions_per_class
from detector.records import Detections, Kind, Split, first_of_each, rows

ELEVEN_LEVELS = np.arange(11) / 10


def score_voc(split: Split, detections: Detections, protocol: str) -> Scores:
    """`map50` is the devkit's figure. `map` and `map75` repeat its rules at stricter overlaps."""
    truth = regions_per_class(split.boxes, len(split.classes))
    detections = by_class_and_score(detections)
    # A detection looks only at the box that it overlaps most, even if that one is taken.
    best = best_pairs(overlapping_pairs(detections, truth, IOU_THRESHOLDS[0]))
    difficult = truth.kind != Kind.OBJECT
    positives = np.bincount(truth.classes[~difficult], minlength=len(split.classes))
    bounds = np.searchsorted(detections.classes, np.arange(len(split.classes) + 1))
    ap, curves = np.full((len(split.classes), len(IOU_THRESHOLDS)), np.nan), dict[str, Curve]()
    for column, threshold in enumerate(IOU_THRESHOLDS):
        near = rows(best, best.overlap >= threshold)
        hit, counted = np.zeros(len(detections.score), bool), np.ones(len(detections.score), bool)
        hit[near.detection[first_of_each(near.truth)]] = True
        counted[near.detection[difficult[near.truth]]] = False
        for index in np.flatnonzero(positives):
            ranked = bounds[index] + np.flatnonzero(counted[bounds[index] : bounds[index + 1]])
            curve = Curve.of(detections.score[ranked], hit[ranked], int(positives[index]))
            curves.setdefault(split.names[index], curve)
            ap[index, column] = curve.precision_at(ELEVEN_LEVELS).mean() if protocol == "voc07" else curve.area()
    return collect_scores(protocol, split.names, at_thresholds(ap), curves)
