import numpy as np
import pytest

import detector
from detector.data.index import Box
from detector.metrics import score
from detector.records import Kind
from detector.records import rows as rows_of
from tests.helpers import crowded_case, detections_of, iou, split_of

NAMES = ("Car", "Pedestrian", "Van", "Person_sitting")
LIMITS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}


def naive_pass(images, rows, name, limits, threshold):
    """The scores of the hits, the false positives and the wanted boxes. With no threshold, it is the first pass."""
    needed, neighbour = (0.7, "Van") if name == "Car" else (0.5, "Person_sitting")
    hits, false, wanted = [], 0, 0
    for image, boxes in enumerate(images):
        own = [
            (s, box, box[3] - box[1] < limits[0], NAMES[c])
            for i, c, s, box in rows
            if i == image and s >= (threshold or 0)
        ]
        free = [found for found in own if found[2] or found[3] == name]
        for true in (box for box in boxes if box.name in (name, neighbour)):
            counts = true.name == name and true.y2 - true.y1 > limits[0]
            counts = counts and true.occlusion <= limits[1] and true.truncation <= limits[2]
            wanted += counts
            near = [(found, iou(found[1], true[1:5])) for found in free if iou(found[1], true[1:5]) > needed]
            if near:
                best = max(near, key=lambda pair: pair[0][0] if threshold is None else pair[1] * (not pair[0][2]))[0]
                free.remove(best)
                hits += [best[0]] * bool(counts and not best[2])
        for _, box, low, _ in free:
            regions = (true[1:5] for true in boxes if true.kind == Kind.DONT_CARE)
            shares = (iou(box, np.clip(box, region[:2] * 2, region[2:] * 2)) for region in regions)
            false += not low and all(share <= needed for share in shares)
    return hits, false, wanted


@pytest.mark.parametrize("seed", range(8))
def test_random_cases_equal_a_naive_loop(seed):
    def make_box(rng, box):
        name = rng.choice([*NAMES, "Car", "Pedestrian", "Car", "Pedestrian", "DontCare"])
        kind, truncation = Kind.DONT_CARE * (name == "DontCare"), rng.choice([0, 0, 0.15, 0.3, 0.5, 0.6])
        return Box(name, *box, kind=kind, truncation=truncation, occlusion=rng.choice([0, 0, 0, 1, 2, 3]))

    images, rows = crowded_case(seed, make_box, classes=2, unit=10)
    figures = score(split_of(images, NAMES), detections_of(rows), "kitti").figures
    table = figures["kitti"]
    for name in NAMES[:2]:
        assert figures["per_class"][name]["map"] == table[name]["moderate"]["r40"]
        for level, limits in LIMITS.items():
            scores, _, wanted = naive_pass(images, rows, name, limits, None)
            assert wanted < 40  # so every hit's score is a threshold
            passes = [naive_pass(images, rows, name, limits, own) for own in sorted(scores, reverse=True)]
            precision = [len(hits) / max(len(hits) + false, 1) for hits, false, _ in passes] + [0] * 41
            precision = [max(precision[index:]) for index in range(41)]
            expected = (
                {"r40": np.mean(precision[1:]), "r11": np.mean(precision[::4])}
                if wanted
                else {"r40": None, "r11": None}
            )
            assert table[name][level] == pytest.approx(expected)


def test_the_devkits_figures(real_data):
    folder = real_data / "scored/kitti"
    car = detector.evaluate(folder, detections=folder / "detections", protocol="kitti")["kitti"]["Car"]
    for level, curve in zip(LIMITS, np.loadtxt(folder / "devkit_car_precision.txt"), strict=True):
        assert car[level] == pytest.approx({"r40": curve[1:].mean(), "r11": curve[::4].mean()}, abs=1e-6)


def test_other_layouts_lack_its_fields():
    with pytest.raises(detector.UserError, match="truncation and occlusion"):
        score(
            split_of([[Box("Car", 0, 0, 50, 50), Box("Car", 0, 0, 9, 9, occlusion=0)]], NAMES),
            detections_of([]),
            "kitti",
        )


def test_labels_with_none_of_its_classes_are_refused():
    with pytest.raises(detector.UserError, match="scores Car"):
        score(split_of([[Box("a", 0, 0, 50, 50, truncation=0, occlusion=0)]]), detections_of([]), "kitti")


def test_thresholds_lie_nearest_to_each_fortieth_of_recall():
    boxes = [Box("Car", 60 * index, 0, 60 * index + 50, 50, truncation=0, occlusion=0) for index in range(130)]
    found = detections_of([(0, 0, -index, box[1:5]) for index, box in enumerate(boxes, 1)])
    hits = -score(split_of([boxes], NAMES), found, "kitti").curves["Car"].score
    assert len(hits) == 41 and np.abs(hits[1:] - np.arange(1, 41) * 130 / 40).max() <= 0.5
    few = rows_of(found, slice(2))  # the last hit is always a threshold
    assert score(split_of([boxes], NAMES), few, "kitti").curves["Car"].score.tolist() == [-1, -2]


@pytest.mark.parametrize(("truncation", "levels"), [(0.15, 3), (0.16, 2), (0.3, 2), (0.31, 1), (0.5, 1), (0.51, 0)])
def test_the_borders_of_truncation(truncation, levels):
    split = split_of([[Box("Car", 0, 0, 50, 50, truncation=truncation, occlusion=0)]], NAMES)
    table = score(split, detections_of([]), "kitti").figures["kitti"]["Car"]
    assert sum(figures["r40"] is not None for figures in table.values()) == levels


@pytest.mark.parametrize(("name", "needed"), [("Car", 70), ("Pedestrian", 50), ("Cyclist", 50)])
def test_the_overlap_that_each_class_must_exceed(name, needed):
    split = split_of([[Box(name, 0, 0, 100, 50, truncation=0, occlusion=0)]], [name])
    found = (detections_of([(0, 0, 0.5, [0, 0, width, 50])]) for width in (needed, needed + 1))
    assert [score(split, one, "kitti").figures["recall"] for one in found] == [0, 1]


def test_an_upside_down_detection_is_false_and_not_too_low():
    split = split_of([[Box("Car", 0, 0, 50, 50, truncation=0, occlusion=0)]], NAMES)
    found = detections_of([(0, 0, 0.9, [100, 50, 150, 0]), (0, 0, 0.5, [0, 0, 50, 50])])
    assert score(split, found, "kitti").figures["precision"] == 0.5
