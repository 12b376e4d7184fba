from fractions import Fraction

import pytest

from detector.data.index import Box
from detector.metrics import score
from detector.records import Kind
from tests.helpers import crowded_case, detections_of, iou, split_of


def naive_ap(images, rows, name, protocol, threshold):
    wanted = sum(box.name == name and box.kind == Kind.OBJECT for boxes in images for box in boxes)
    taken, hits, counted, curve = set(), 0, 0, []
    for image, _, _, box in sorted((row for row in rows if "abc"[row[1]] == name), key=lambda row: (-row[2], row[0])):
        own = [(iou(box, true[1:5]), -index) for index, true in enumerate(images[image]) if true.name == name]
        overlap, index = max(own, default=(0, 0))
        if overlap >= threshold and images[image][-index].kind == Kind.DIFFICULT:
            continue
        if overlap >= threshold and (image, index) not in taken:
            taken.add((image, index))
            hits += 1
        counted += 1
        curve.append((Fraction(hits, wanted), hits / counted))
    levels = (
        [Fraction(i, 10) for i in range(11)]
        if protocol == "voc07"
        else [Fraction(i + 1, wanted) for i in range(wanted)]
    )
    return sum(max((p for r, p in curve if r >= level), default=0) for level in levels) / len(levels)


@pytest.mark.parametrize("protocol", ["voc07", "voc12"])
@pytest.mark.parametrize("seed", range(12))
def test_random_cases_with_difficult_boxes_and_ties(protocol, seed):
    images, rows = crowded_case(seed, lambda rng, box: Box("ab"[rng.integers(2)], *box, kind=int(rng.random() < 0.2)))
    figures = score(split_of(images), detections_of(rows), protocol).figures
    for key, threshold in (("map50", 0.5), ("map75", 0.75)):
        expected = [naive_ap(images, rows, name, protocol, threshold) for name in "ab"]
        assert [figures["per_class"][name][key] for name in "abc"] == pytest.approx([*expected, None])
        assert figures[key] == pytest.approx(sum(expected) / 2)
