import pytest

from detector.data.index import Box
from detector.metrics.confusion import ERRORS, confusion, lost_ap
from detector.metrics.paired import paired_difference, t_quantile
from detector.records import Kind
from tests.helpers import detections_of, split_of

FIRST, SECOND, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]
SPLIT = split_of([[Box("a", *FIRST), Box("a", *SECOND)], []])
HALF_FOUND, ONE_FALSE_BETWEEN = 50 / 101, 50 / 101 / 3


@pytest.mark.parametrize(
    ("kind", "others", "lost"),
    [
        ("class", [(0, 1, 0.8, SECOND)], HALF_FOUND),
        ("location", [(0, 0, 0.8, [26, 0, 36, 10])], HALF_FOUND),
        ("missed", [], HALF_FOUND),
        ("duplicate", [(0, 0, 0.8, FIRST), (0, 0, 0.7, SECOND)], ONE_FALSE_BETWEEN),
        ("background", [(1, 0, 0.8, FAR), (0, 0, 0.7, SECOND)], ONE_FALSE_BETWEEN),
    ],
)
def test_one_error_of_each_kind(kind, others, lost):
    losses = lost_ap(SPLIT, detections_of([(0, 0, 0.9, FIRST), *others]))
    for name in ERRORS:
        assert losses[name] == pytest.approx((1, lost) if name == kind else (0, 0))


def test_confusion_by_hand():
    found = detections_of([(0, 1, 0.9, FIRST), (1, 2, 0.8, FAR), (0, 0, 0.1, SECOND)])
    matrix, mistakes = confusion(SPLIT, found, 0.5)
    assert matrix.tolist() == [[0, 1, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]]
    assert mistakes.tolist() == [2, 1]


def test_paired_intervals_match_printed_tables():
    assert [t_quantile(degrees) for degrees in (1, 2, 9, 120)] == pytest.approx([12.706, 4.303, 2.262, 1.980], abs=1e-3)
    assert paired_difference({0: 11, 1: 22, 2: 33, 3: 0}, {0: 10, 1: 20, 2: 30}) == pytest.approx(
        (2, 4.303 / 3**0.5), abs=1e-3
    )
    assert paired_difference({0: 3, 1: 5}, {0: 1, 1: 1}) == pytest.approx((3, 12.706), abs=1e-3)
    assert paired_difference({0: 3}, {0: 1}) == (2, None) and paired_difference({0: 3}, {1: 1}) == (None, None)


def test_errors_at_their_borders_and_in_the_last_class():
    split = split_of([[Box("c", *FIRST), Box("c", *SECOND), Box("c", *FAR, kind=Kind.CROWD)]])
    wrong_on_both_counts, half_overlap = (0, 0, 0.9, [6, 0, 16, 10]), (0, 1, 0.8, [20, 0, 30, 5])
    losses = lost_ap(split, detections_of([wrong_on_both_counts, half_overlap, (0, 2, 0.95, FAR)]))
    assert [losses[name][0] for name in ERRORS] == [1, 0, 0, 1, 1]
    assert losses["class"][1] == pytest.approx(51 / 101)
    assert lost_ap(split, detections_of([(0, 1, 0.8, FIRST)]))["class"][1] == pytest.approx(51 / 101)


def test_a_hit_counts_once_even_in_a_crowd_or_beside_another_class():
    split = split_of([[Box("a", *FIRST), Box("b", *FIRST), Box("a", *FIRST, kind=Kind.CROWD)]])
    matrix = confusion(split, detections_of([(0, 0, 0.5, FIRST)]), 0.5).matrix
    assert matrix[:2].tolist() == [[1, 0, 0, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize(("width", "kind"), [(1, "location"), (0.99, "background")])
def test_an_iou_of_a_tenth_parts_location_from_background(width, kind):
    assert lost_ap(SPLIT, detections_of([(0, 0, 0.9, [0, 0, width, 10])]))[kind][0] == 1


def test_the_best_scoring_error_on_a_box_is_the_one_mended():
    near = [4, 0, 14, 10]
    found = detections_of([(0, 0, 0.9, near), (1, 0, 0.8, FAR), (0, 0, 0.7, near)])
    assert lost_ap(SPLIT, found)["location"] == pytest.approx((2, 51 / 101))


def test_gains_are_averaged_over_the_classes_and_mending_invents_no_hit():
    split = split_of([[Box("a", *FIRST), Box("b", *SECOND)]])
    losses = lost_ap(split, detections_of([(0, 0, 0.9, FIRST), (0, 1, 0.8, FAR)]))
    assert losses["missed"] == (1, 0.5) and losses["background"] == (1, 0)
