import numpy as np

from detector.metrics.curves import Curve, best_confidence


def test_precision_recall_and_f1_by_hand():
    curve = Curve.of(np.array([0.9, 0.8, 0.7]), np.array([True, False, True]), 5)
    np.testing.assert_allclose(
        curve.at(np.array([1, 0.9, 0.8, 0])), [[0, 1, 1 / 2, 2 / 3], [0, 0.2, 0.2, 0.4], [0, 1 / 3, 2 / 7, 0.5]]
    )


def test_the_best_confidence_beats_every_other():
    for rng in map(np.random.default_rng, range(20)):
        curves = [
            Curve.of(np.sort(rng.random(30).round(1))[::-1], rng.random(30) < np.linspace(0.9, 0, 30), n)
            for n in (20, 30, 60)
        ]
        f1 = sum(curve.at(np.array([best_confidence(curves), *np.arange(11) / 10]))[2] for curve in curves)
        assert f1[0] >= f1.max() - 1e-12


def test_of_two_thresholds_with_equal_f1_the_higher_is_taken():
    for hits in range(1, 30):  # F1 is 2/3 at the end of both runs of hits, but sums of floats round differently
        hit = np.repeat([True, False, True], [hits, 2 * hits, hits])
        assert best_confidence([Curve.of(-np.arange(1.0, len(hit) + 1), hit, 2 * hits)]) == -hits
