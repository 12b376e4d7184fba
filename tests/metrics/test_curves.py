from fractions import Fraction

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


def test_of_thresholds_with_equal_f1_the_highest_is_taken():
    for rng in map(np.random.default_rng, range(350, 400)):
        hit, classes = rng.random(24) < 0.4, [np.arange(0, 24, 2), np.arange(1, 24, 2)]
        seen = [[ranks[ranks <= last] for ranks in classes] for last in range(24)]
        exact = [sum(Fraction(2 * int(hit[ranks].sum()), len(ranks) + 13) for ranks in kept) for kept in seen]
        assert best_confidence([Curve.of(-1.0 * ranks, hit[ranks], 13) for ranks in classes]) == -exact.index(
            max(exact)
        )
