"""Choosing each class's confidence threshold from its curve."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from detector.metrics.curves import Curve


def choose_thresholds(
    curves: Mapping[str, Curve], precision: float | None = None, recall: float | None = None
) -> dict[str, dict[str, Any]]:
    """For each class that is ever found, a `confidence` and the `precision`, `recall` and `f1` that it gives.

    That is the most recall at the given `precision`, or the most precision at the given `recall`, or else the best F1.
    Where the aim is not `reached`, the threshold is the one that comes nearest.
    """
    return {name: _choose(curve, precision, recall) for name, curve in curves.items() if curve.true_positives.any()}


def _choose(curve: Curve, least_precision: float | None, least_recall: float | None) -> dict[str, Any]:
    scores = np.unique(curve.score)[::-1]
    precision, recall, f1 = curve.at(scores)
    if least_precision is not None:
        meets, merit, nearness = precision >= least_precision, recall, precision
    elif least_recall is not None:
        meets, merit, nearness = recall >= least_recall, precision, recall
    else:
        meets, merit, nearness = np.ones(len(scores), bool), f1, f1
    best = int(np.argmax(np.where(meets, merit, -1) if meets.any() else nearness))  # the highest among equals

    # Halfway to the next score, rounding in another runtime is least likely to change which detections pass.
    following = scores[best + 1] if best + 1 < len(scores) else scores[best] - abs(scores[best]) / 10
    figures = {"confidence": (scores[best] + following) / 2, "precision": precision[best], "recall": recall[best]}
    return {name: float(value) for name, value in (figures | {"f1": f1[best]}).items()} | {"reached": bool(meets.any())}
