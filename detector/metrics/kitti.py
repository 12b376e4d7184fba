"""KITTI's 2D AP, at 40 and at 11 recall points, for three difficulties."""

from typing import NamedTuple

import numpy as np

from detector.errors import UserError, abridge
from detector.metrics.curves import Curve, Scores, collect_scores, envelope
from detector.metrics.matching import Pairs, greedy_match, overlapping_pairs
from detector.records import Boxes, Detections, Kind, Split, rows


class Difficulty(NamedTuple):
    height: float
    occlusion: int
    truncation: float


DIFFICULTIES = {"easy": Difficulty(40, 0, 0.15), "moderate": Difficulty(25, 1, 0.3), "hard": Difficulty(25, 2, 0.5)}
MIN_OVERLAP = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
NEIGHBOURS = {"Car": "Van", "Pedestrian": "Person_sitting"}  # neither wanted nor held against a detector
SAMPLES = 41


def score_kitti(split: Split, detections: Detections) -> Scores:
    """`map` is the mean moderate R40, by which KITTI ranks; precision and recall are the moderate ones too."""
    truth, position = split.boxes, {name: index for index, name in enumerate(split.classes)}
    if np.isnan(truth.occlusion).any():
        raise UserError("The kitti protocol needs each box's truncation and occlusion, which only KITTI labels have.")
    if len(truth.image) and not position.keys() & MIN_OVERLAP.keys():
        raise UserError(f"The kitti protocol scores {abridge(MIN_OVERLAP)}; the classes here are {abridge(position)}.")
    regions = truth.kind == Kind.DONT_CARE
    pairs = overlapping_pairs(detections, truth, min(MIN_OVERLAP.values()), region=regions, same_class=False)
    table: dict[str, dict[str, dict[str, float | None]]] = {name: {} for name in MIN_OVERLAP}
    moderate, curves = np.full(len(position), np.nan), {}
    for name, min_overlap in MIN_OVERLAP.items():
        index, neighbour = (position.get(key, len(position)) for key in (name, NEIGHBOURS.get(name, "")))
        close = rows(pairs, pairs.overlap > min_overlap)
        for level, difficulty in DIFFICULTIES.items():
            curve = _curve(detections, truth, close, index, neighbour, difficulty)
            precision = np.pad(envelope(curve.precision), (0, SAMPLES))[:SAMPLES]
            r40, r11 = (float(precision[1:].mean()), float(precision[::4].mean())) if curve.positives else (None, None)
            table[name][level] = {"r40": r40, "r11": r11}
            if level == "moderate" and curve.positives:
                moderate[index], curves[name] = r40, curve
    scores = collect_scores("kitti", split.names, {"map": moderate}, curves)
    scores.figures["kitti"] = table
    return scores


def _curve(detections: Detections, truth: Boxes, pairs: Pairs, index: int, neighbour: int, limit: Difficulty) -> Curve:
    wanted = (truth.classes == index) & (truth.xyxy[:, 3] - truth.xyxy[:, 1] > limit.height)
    wanted &= (truth.occlusion <= limit.occlusion) & (truth.truncation <= limit.truncation)
    # As in the devkit, a detection that is too low is ignored, yet may use up a box, whatever its class.
    low = np.abs(detections.xyxy[:, 3] - detections.xyxy[:, 1]) < limit.height
    valid = (detections.classes == index) & ~low
    punishable = valid.copy()
    punishable[pairs.detection[truth.kind[pairs.truth] == Kind.DONT_CARE]] = False
    pairs = rows(pairs, np.isin(truth.classes[pairs.truth], (index, neighbour)) & (valid | low)[pairs.detection])

    def match(merit: np.ndarray, appeal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each box takes its detection of highest merit, and the first among equals. Also says which are hits."""
        order = np.lexsort((-pairs.detection, merit, pairs.truth))
        offers = rows(pairs, order)
        boxes, taken = greedy_match(offers.truth, offers.detection, truth.image[offers.truth], appeal[order])
        return taken, wanted[boxes, None] & np.append(valid, False)[taken]

    score = detections.score[pairs.detection]
    taken, hit = match(score, np.ones((len(score), 1), np.uint8))
    thresholds = _thresholds(detections.score[taken[hit]], int(wanted.sum()))
    preferred = valid[pairs.detection].astype(np.uint8)
    taken, hit = match(pairs.overlap * preferred, (1 + preferred[:, None]) * (score[:, None] >= thresholds))
    could_be_false = np.searchsorted(np.sort(-detections.score[punishable]), -thresholds, "right")
    false_positives = could_be_false - np.append(punishable, False)[taken].sum(0)
    return Curve(thresholds, hit.sum(0), hit.sum(0) + false_positives, int(wanted.sum()))


def _thresholds(hit_scores: np.ndarray, positives: int) -> np.ndarray:
    """The scores at which recall comes nearest to 0, 1/40 ... 1."""
    chosen, target = [], 0.0
    for hits, score in enumerate(np.sort(hit_scores)[::-1].tolist(), 1):
        next_is_nearer = hits < len(hit_scores) and (hits + 1) / positives - target < target - hits / positives
        if not next_is_nearer:
            chosen.append(score)
            target += 1 / (SAMPLES - 1)
    return np.array(chosen)
