import numpy as np
import pytest

from detector.data.index import Box
from detector.evaluation.opinion import fuse
from detector.metrics.suspects import KINDS, rank_suspects
from detector.records import Kind
from tests.helpers import detections_of, split_of

HERE, THERE = [0, 0, 40, 40], [100, 100, 140, 140]


@pytest.mark.parametrize("scale", [1, 0.4])
@pytest.mark.parametrize(
    ("labels", "seen", "expected"),
    [
        ([Box("a", *HERE)], [(0, HERE)], []),
        ([], [(0, HERE)], [("missing", -1, 0)]),
        ([Box("b", *HERE)], [(0, HERE)], [("wrong_class", 0, 0)]),
        ([Box("a", 20, 0, 60, 40)], [(0, HERE)], [("misplaced", 0, 0)]),
        ([Box("a", *HERE), Box("a", *THERE)], [(0, HERE)], [("spurious", 1, -1)]),
        ([Box("a", *HERE), Box("b", 2, 2, 40, 40)], [(0, HERE), (1, HERE)], []),  # two objects in one place
        ([Box("a", 0, 0, 200, 200, kind=Kind.CROWD)], [(0, HERE)], []),
        ([Box("c", *HERE), Box("c", *THERE)], [(0, HERE)], []),  # The model lacks this class.
    ],
)
def test_each_kind_by_hand_however_high_the_model_scores(labels, seen, expected, scale):
    sound = [[Box("a", *HERE), Box("b", *THERE)]] * 9
    found = [(0, label, 0.9 * scale, box) for label, box in seen]
    found += [(image, label, 0.9 * scale, box) for image in range(1, 10) for label, box in enumerate((HERE, THERE))]
    ranked = rank_suspects(split_of([labels, *sound]), detections_of(found), np.array([True, True, False]))
    assert [(KINDS[kind], label, detection) for kind, _, _, label, detection in zip(*ranked, strict=True)] == expected
    assert (ranked.doubt > 0.7).all()


def test_views_are_fused_by_hand():
    first = detections_of([(0, 0, 0.9, HERE), (0, 1, 0.4, HERE)])
    fused = fuse([first, detections_of([(0, 0, 0.3, [4, 0, 44, 40])]), detections_of([])])
    np.testing.assert_allclose(fused.xyxy, [[1, 0, 41, 40], HERE])
    np.testing.assert_allclose(fused.score, [0.4, 0.4 / 3])
