"""COCO's box AP, with pycocotools' figures. VOC's difficult boxes and KITTI's DontCare count as crowds.

Detections are matched to true boxes once for each size range and IoU threshold. A detection that takes a wanted box is
a hit. One that takes a crowd, or a box of another size, doesn't count. One that takes nothing is false, if it is of
that size itself. A class's AP is the mean, over 101 recall levels, of the best precision at that recall or above.

Shapes: D detections, of which M overlap some box; G true boxes; K classes; S size ranges; T thresholds.
"""

from typing import NamedTuple

import numpy as np

from detector.metrics import matching
from detector.metrics.caps import notes_on_cap, scored_per_class
from detector.metrics.curves import IOU_THRESHOLDS, Curve, Scores, at_thresholds, collect_scores, envelope
from detector.records import Boxes, Detections, Kind, Split, rows

RECALL_LEVELS = np.linspace(0, 1, 101)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


class _Outcome(NamedTuple):
    """One class in one size range, with its detections by falling score."""

    false_if_unmatched: np.ndarray  # (D,)
    places: np.ndarray  # (M,) among the D
    hit: np.ndarray  # (T, M) matched to a box that counts
    matched: np.ndarray  # (T, M) matched to any box
    positives: int


def score_coco(split: Split, detections: Detections, max_det: int | None = None) -> Scores:
    cap = max_det or scored_per_class(split)
    class_count = len(split.classes)
    truth = matching.regions_per_class(split.boxes, class_count)
    detections = _best_per_image_and_class(matching.by_class_and_score(detections), class_count, cap)

    wanted = _in_sizes(truth.area) & (truth.kind == Kind.OBJECT)  # (S, G)
    positives = np.stack([np.bincount(truth.classes[mask], minlength=class_count) for mask in wanted], 1)  # (K, S)
    contested, hit, matched = _match(detections, truth, wanted, class_count)
    false_if_unmatched = _in_sizes(detections.box_area)  # (S, D)

    # The detections are in order of class, so each class is a slice of them, and of the contested ones too.
    bounds = np.searchsorted(detections.classes, np.arange(class_count + 1))
    contested_bounds = np.searchsorted(contested, bounds)
    ap = np.full((class_count, len(SIZES), len(IOU_THRESHOLDS)), np.nan)
    curves = {}
    for index, name in enumerate(split.classes):
        own = slice(bounds[index], bounds[index + 1])
        own_contested = slice(contested_bounds[index], contested_bounds[index + 1])
        for size in np.flatnonzero(positives[index]):
            outcome = _Outcome(
                false_if_unmatched=false_if_unmatched[size, own],
                places=contested[own_contested] - own.start,
                hit=hit[size, :, own_contested],
                matched=matched[size, :, own_contested],
                positives=int(positives[index, size]),
            )
            ap[index, size] = _average_precision(outcome)
            if size == 0:
                curves[name] = _curve_at_50(detections.score[own], outcome)

    by_size = {f"map_{name}": ap[:, size].mean(1) for size, name in enumerate(SIZES) if name != "all"}
    scores = collect_scores("coco", split.names, at_thresholds(ap[:, 0]) | by_size, curves)
    scores.figures["max_det"] = cap
    scores.notes += notes_on_cap(split, cap, was_chosen=bool(max_det))
    return scores


def _best_per_image_and_class(detections: Detections, class_count: int, cap: int) -> Detections:
    if np.bincount(detections.image).max(initial=0) <= cap:
        return detections
    rank = matching.rank_in_group(detections.image * class_count + detections.classes)
    return rows(detections, rank < cap)


def _in_sizes(area: np.ndarray) -> np.ndarray:
    """(S, N): whether each area lies in each size range."""
    return np.stack([(low <= area) & (area <= high) for low, high in SIZES.values()])


def _match(
    detections: Detections, truth: Boxes, wanted: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The M detections that overlap some box, then (S, T, M) whether each took a wanted box, and whether any."""
    crowd = truth.kind != Kind.OBJECT
    pairs = matching.overlapping_pairs(detections, truth, IOU_THRESHOLDS[0], region=crowd)
    # Among pairs of equal appeal the later wins, so each detection's best overlap is put last.
    pairs = rows(pairs, np.lexsort((pairs.overlap, pairs.detection)))

    # A wanted box has an appeal of 2 and any other 1, provided that the overlap reaches the threshold.
    preference = 1 + wanted.T[pairs.truth].astype(np.uint8)  # (P, S)
    close_enough = pairs.overlap[:, None] >= IOU_THRESHOLDS  # (P, T)
    appeal = preference[:, :, None] * close_enough[:, None, :]
    appeal = appeal.reshape(-1, len(SIZES) * len(IOU_THRESHOLDS))

    group = truth.image[pairs.truth] * class_count + truth.classes[pairs.truth]
    contested, choice = matching.greedy_match(pairs.detection, pairs.truth, group, appeal, reusable=crowd[pairs.truth])
    choice = np.ascontiguousarray(choice.T).reshape(len(SIZES), len(IOU_THRESHOLDS), len(contested))
    # A choice of −1 reads the False that is appended.
    hit = np.stack([np.append(mask, False)[taken] for mask, taken in zip(wanted, choice, strict=True)])
    return contested, hit, choice >= 0


def _average_precision(outcome: _Outcome) -> np.ndarray:
    """(T,) AP at each threshold. Precision peaks only at hits, so the curve is needed only at the contested places."""
    false_if_unmatched, places, hit, matched, positives = outcome
    could_be_false = false_if_unmatched.cumsum(dtype=np.int32)[places]  # (M,) so far
    # Most contested detections belong to another size, or take nothing. Those that change no count are passed over.
    excused = matched & false_if_unmatched[places]  # (T, M)
    telling = np.flatnonzero((hit | excused).any(0))
    true_positives = hit.take(telling, 1).cumsum(1, dtype=np.int32)
    false_positives = could_be_false[telling] - excused.take(telling, 1).cumsum(1, dtype=np.int32)
    precision = envelope(true_positives / np.maximum(true_positives + false_positives, 1))
    precision = np.pad(precision, ((0, 0), (0, 1)))  # A recall that is never reached reads this last 0.

    hits_needed = np.searchsorted(np.arange(positives + 1) / positives, RECALL_LEVELS)  # (101,)
    reached_at = np.stack([hits.searchsorted(hits_needed) for hits in true_positives])  # (T, 101)
    return np.take_along_axis(precision, reached_at, 1).mean(1)


def _curve_at_50(score: np.ndarray, outcome: _Outcome) -> Curve:
    hits = np.zeros(len(score), bool)
    hits[outcome.places] = outcome.hit[0]
    false = outcome.false_if_unmatched.copy()
    false[outcome.places] &= ~outcome.matched[0]
    counted = hits | false
    return Curve.of(score[counted], hits[counted], outcome.positives)
