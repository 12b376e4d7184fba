"""COCO's box AP, with pycocotools' figures. VOC's difficult boxes and KITTI's DontCare count as crowds."""

from typing import NamedTuple

import numpy as np

from detector.metrics import matching
from detector.metrics.caps import OFFICIAL_MAX_DET, crowded_images, scored_per_class
from detector.metrics.curves import IOU_THRESHOLDS, Curve, Scores, at_thresholds, collect_scores, envelope
from detector.records import Boxes, Detections, Kind, Split, rows

RECALL_LEVELS = np.linspace(0, 1, 101)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


class _Outcome(NamedTuple):
    """One class in one size range: D detections by falling score, of which M overlap some box."""

    false_if_unmatched: np.ndarray  # (D,)
    places: np.ndarray  # (M,) among the D
    hit: np.ndarray  # (thresholds, M) matched to a box that counts
    matched: np.ndarray  # (thresholds, M) matched to any box
    positives: int


def score_coco(split: Split, detections: Detections, max_det: int | None = None) -> Scores:
    cap, class_count = max_det or scored_per_class(split), len(split.classes)
    truth = matching.regions_per_class(split.boxes, class_count)
    detections = matching.by_class_and_score(detections)
    if np.bincount(detections.image).max(initial=0) > cap:
        detections = rows(detections, matching.rank_in_group(detections.image * class_count + detections.classes) < cap)
    wanted = _in_sizes(truth.area) & (truth.kind == Kind.OBJECT)  # (sizes, G)
    contested, hit, matched = _match(detections, truth, wanted, class_count)
    false_if_unmatched = _in_sizes(detections.box_area)  # (sizes, D): only in its own size range

    ap, curves = np.full((class_count, len(SIZES), len(IOU_THRESHOLDS)), np.nan), {}
    positives = np.stack([np.bincount(truth.classes[mask], minlength=class_count) for mask in wanted], 1)
    bounds = np.searchsorted(detections.classes, np.arange(class_count + 1))
    contested_bounds = np.searchsorted(contested, bounds)
    for index, name in enumerate(split.classes):
        ranks, part = slice(*bounds[index : index + 2]), slice(*contested_bounds[index : index + 2])
        places = contested[part] - ranks.start
        for size in np.flatnonzero(positives[index]):
            matches = hit[size, :, part], matched[size, :, part]
            outcome = _Outcome(false_if_unmatched[size, ranks], places, *matches, int(positives[index, size]))
            ap[index, size] = _average_precision(outcome)
            if size == 0:
                curves[name] = _curve_at_50(detections.score[ranks], outcome)

    by_size = {f"map_{name}": ap[:, size].mean(1) for size, name in enumerate(SIZES) if size}
    scores = collect_scores("coco", split.names, at_thresholds(ap[:, 0]) | by_size, curves)
    scores.figures["max_det"] = cap
    if not max_det and cap != OFFICIAL_MAX_DET:
        official = f"--max-det {OFFICIAL_MAX_DET} gives COCO's official figures"
        scores.notes.append(
            f"The images are crowded, so {cap:,} detections per image and class are scored; {official}."
        )
    if crowded := crowded_images(split, cap):
        advice = f"only {cap} detections per image and class are scored. Raise --max-det."
        scores.notes.append(f"{crowded:,} images hold more than {cap} objects of one class, and {advice}")
    return scores


def _in_sizes(area: np.ndarray) -> np.ndarray:
    return np.stack([(low <= area) & (area <= high) for low, high in SIZES.values()])


def _match(
    detections: Detections, truth: Boxes, wanted: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The M detections that overlap some box, then (sizes, thresholds, M) whether each hit a wanted box, and any."""
    crowd = truth.kind != Kind.OBJECT
    pairs = matching.overlapping_pairs(detections, truth, IOU_THRESHOLDS[0], region=crowd)
    pairs = rows(pairs, np.lexsort((pairs.overlap, pairs.detection)))  # the later pair wins, so the best comes last
    # Any wanted box is preferred to any ignored one.
    appeal = (1 + wanted.T[pairs.truth, :, None].astype(np.uint8)) * (pairs.overlap[:, None, None] >= IOU_THRESHOLDS)
    contests = len(SIZES), len(IOU_THRESHOLDS)
    group = truth.image[pairs.truth] * class_count + truth.classes[pairs.truth]
    appeal = appeal.reshape(-1, contests[0] * contests[1])
    contested, choice = matching.greedy_match(pairs.detection, pairs.truth, group, appeal, crowd[pairs.truth])
    choice = np.ascontiguousarray(choice.T).reshape(*contests, len(contested))
    hit = np.stack([np.append(mask, False)[taken] for mask, taken in zip(wanted, choice, strict=True)])
    return contested, hit, choice >= 0


def _average_precision(outcome: _Outcome) -> np.ndarray:
    """AP at each threshold. Precision peaks only at hits, so the curve is needed only at the contested places."""
    false_if_unmatched, places, hit, matched, positives = outcome
    true_positives = hit.cumsum(1, dtype=np.int32)
    excused = (matched & false_if_unmatched[places]).cumsum(1, dtype=np.int32)
    counted = true_positives + (false_if_unmatched.cumsum(dtype=np.int32)[places] - excused)
    precision = np.pad(envelope(true_positives / np.maximum(counted, 1)), ((0, 0), (0, 1)))
    hits_needed = np.searchsorted(np.arange(positives + 1) / positives, RECALL_LEVELS)
    reached = np.stack([np.searchsorted(hits, hits_needed) for hits in true_positives])
    return np.take_along_axis(precision, reached, 1).mean(1)


def _curve_at_50(score: np.ndarray, outcome: _Outcome) -> Curve:
    false_if_unmatched, places, hit, matched, positives = outcome
    hits, false = np.zeros(len(score), bool), false_if_unmatched.copy()
    hits[places] = hit[0]
    false[places] &= ~matched[0]
    return Curve.of(score[hits | false], hits[hits | false], positives)
