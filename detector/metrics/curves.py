"""Precision-recall curves, and the figures that every protocol reads from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


class Curve(NamedTuple):
    """One class's results as the confidence threshold falls."""

    score: np.ndarray  # (D,) falling
    true_positives: np.ndarray  # (D,) so far
    counted: np.ndarray  # (D,) true and false positives so far
    positives: int

    @classmethod
    def of(cls, score: np.ndarray, hit: np.ndarray, positives: int) -> "Curve":
        """From the detections that count, in falling order of score."""
        return cls(score, hit.cumsum(), np.arange(1, len(hit) + 1), positives)

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / np.maximum(self.counted, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / self.positives

    def precision_at(self, recalls: np.ndarray) -> np.ndarray:
        """The best precision at a recall of at least each of these, or 0."""
        return np.append(envelope(self.precision), 0)[np.searchsorted(self.recall, recalls)]

    def area(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ envelope(self.precision))

    def at(self, confidences: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Precision, recall and F1 of the detections that score at least each confidence."""
        kept = np.searchsorted(-self.score, -confidences, "right")
        hits, counted = (np.concatenate([[0], running])[kept] for running in (self.true_positives, self.counted))
        return hits / np.maximum(counted, 1), hits / self.positives, 2 * hits / (counted + self.positives)


def envelope(precision: np.ndarray) -> np.ndarray:
    """The running maximum from the right."""
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


@dataclass
class Scores:
    """What a protocol gives. `figures` is what `evaluate --json` writes: fractions, and None where undefined."""

    figures: dict[str, Any]
    curves: dict[str, Curve]  # of each class with true boxes
    notes: list[str] = field(default_factory=list)


def collect_scores(protocol: str, names: Sequence[str], ap: dict[str, np.ndarray], curves: dict[str, Curve]) -> Scores:
    """`ap` holds a (K,) array for each figure that the protocol defines, with NaN for a class with no truth."""
    confidence = best_confidence(list(curves.values()))
    keys = ("map", "map50", "map75", "map_small", "map_medium", "map_large", "precision", "recall")
    columns = {key: ap.get(key, np.full(len(names), np.nan)) for key in keys}
    for index, name in enumerate(names):
        if name in curves:
            precision, recall, _ = curves[name].at(np.array([confidence or 0.0]))
            columns["precision"][index], columns["recall"][index] = precision[0], recall[0]
    per_class = {
        name: {"objects": curves[name].positives if name in curves else 0}
        | {key: None if np.isnan(column[index]) else float(column[index]) for key, column in columns.items()}
        for index, name in enumerate(names)
    }
    means = {key: None if np.isnan(column).all() else float(np.nanmean(column)) for key, column in columns.items()}
    return Scores(
        {"protocol": protocol, **means, "confidence": confidence, "max_det": None, "per_class": per_class}, curves
    )


def at_thresholds(ap: np.ndarray) -> dict[str, np.ndarray]:
    """The three usual figures, from AP (K, 10) at each of IOU_THRESHOLDS."""
    return {"map": ap.mean(1), "map50": ap[:, 0], "map75": ap[:, 5]}


def best_confidence(curves: Sequence[Curve]) -> float | None:
    """The one confidence threshold that gives the highest F1, averaged over the classes."""
    score = np.concatenate([[], *(curve.score for curve in curves)])
    if not len(score):
        return None
    change = np.concatenate([np.diff(2 * c.true_positives / (c.counted + c.positives), prepend=0) for c in curves])
    order = np.argsort(-score)
    score, total = score[order], change[order].cumsum()
    ends = np.flatnonzero(np.append(score[1:] != score[:-1], True))  # a threshold takes all of a tie
    return float(score[ends[total[ends].round(12).argmax()]])
