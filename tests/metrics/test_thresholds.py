import numpy as np
import pytest

from detector.metrics.curves import Curve
from detector.metrics.thresholds import choose_thresholds


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("aim", [{}, {"precision": 0.8}, {"recall": 0.5}, {"recall": 0.99}], ids=str)
def test_thresholds_against_trying_each(seed, aim):
    rng = np.random.default_rng(seed)
    scores = np.sort(rng.integers(1, 20, 60) / 20)[::-1]  # Many tie.
    hits = rng.random(60) < scores
    positives = hits.sum() + 5

    def figures(threshold):
        kept = scores > threshold
        precision, recall = hits[kept].mean(), hits[kept].sum() / positives
        return {"precision": precision, "recall": recall, "f1": 2 * hits[kept].sum() / (kept.sum() + positives)}

    point = choose_thresholds({"a": Curve.of(scores, hits, positives)}, **aim)["a"]
    assert {name: point[name] for name in ("precision", "recall", "f1")} == pytest.approx(figures(point["confidence"]))
    every = [figures(score - 0.01) for score in scores]
    meeting = [own for own in every if all(own[name] >= least for name, least in aim.items())]
    merit = (
        {"precision": "recall", "recall": "precision"}.get(next(iter(aim), ""), "f1") if meeting else next(iter(aim))
    )
    assert point["reached"] == bool(meeting) and point[merit] == pytest.approx(
        max(own[merit] for own in meeting or every)
    )


def test_a_class_that_is_never_found_has_no_threshold():
    assert choose_thresholds({"a": Curve.of(np.array([0.01, 0.004]), np.zeros(2, bool), 3)}) == {}
