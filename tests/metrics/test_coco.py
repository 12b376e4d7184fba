import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detector
from detector.data.dataset import Dataset
from detector.data.index import Box
from detector.data.results import read_detections
from detector.metrics import score
from detector.metrics.matching import overlapping_pairs, stable_order
from detector.records import Kind
from tests.helpers import crowded_case, detections_of, iou, put, split_of

KEYS = ("map", "map50", "map75", "map_small", "map_medium", "map_large")


def official_scorer(truth, results, max_det):
    labels = COCO(str(truth))
    labels.dataset.setdefault("info", {})
    scorer = COCOeval(labels, labels.loadRes(str(results)), "bbox")
    scorer.params.maxDets = [max_det]
    scorer.evaluate()
    scorer.accumulate()
    return scorer


def official_curve(truth, results, max_det, category):
    """The scores and the running hits, at IoU 0.5, of the detections that count; and the number of objects."""
    scorer = official_scorer(truth, results, max_det)
    images = [e for e in scorer.evalImgs if e and (e["category_id"], e["aRng"]) == (category, scorer.params.areaRng[0])]
    found = [row for e in images for row in zip(e["dtScores"], e["dtMatches"][0] > 0, e["dtIgnore"][0], strict=True)]
    counted = sorted((row for row in found if not row[2]), key=lambda row: -row[0])
    objects = sum(not ignored for image in images for ignored in image["gtIgnore"])
    return [row[0] for row in counted], np.cumsum([row[1] for row in counted]).tolist(), objects


def official(truth, results, max_det=100):
    p = official_scorer(truth, results, max_det).eval["precision"][..., 0]
    parts = (p[..., 0], p[0, ..., 0], p[5, ..., 0], p[..., 1], p[..., 2], p[..., 3])
    return [own[own >= 0].mean() if (own >= 0).any() else None for own in parts]


@pytest.mark.parametrize("seed", range(24))
def test_random_cases_with_ties_crowds_and_empty_images(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.metrics.matching._PAIRS_AT_ONCE", 16 if seed % 4 else 1 << 16)
    images, rows = crowded_case(seed, lambda rng, box: Box("ab"[rng.integers(2)], *box), unit=8 if seed < 20 else 0.25)
    rng = np.random.default_rng(seed)
    image_ids, category_ids, shift = rng.permutation(500)[:8].tolist(), [90, 0, 7], 0.1 * (seed % 2)

    def entry(image, category, box):
        sized = [box[0] + shift, box[1] + shift, box[2] - box[0], box[3] - box[1]]
        return {"image_id": image_ids[image], "category_id": category_ids[category], "bbox": sized}

    boxes = [entry(image, "ab".index(box.name), box[1:5]) for image, own in enumerate(images) for box in own]
    for id, box in enumerate(boxes, 1):
        box.update(id=id, iscrowd=int(rng.random() < 0.2), area=box["bbox"][2] * box["bbox"][3] * rng.choice([1, 0.5]))
    categories = [{"id": id, "name": f"class {id}"} for id in category_ids]
    content = {"images": [{"id": id} for id in image_ids], "categories": categories, "annotations": boxes}
    truth = put(tmp_path / "truth.json", json.dumps(content))
    results = put(tmp_path / "found.json", json.dumps([entry(i, c, box) | {"score": s} for i, c, s, box in rows]))
    max_det = 3 if seed % 3 == 0 else 100
    figures = detector.evaluate(truth, detections=results, max_det=max_det)
    assert [figures[key] for key in KEYS] == pytest.approx(official(truth, results, max_det), abs=1e-9)
    assert figures["per_class"]["class 7"]["map"] is None and figures["per_class"]["class 7"]["objects"] == 0
    split = Dataset(truth).everything()
    for name, curve in score(split, read_detections(results, split), max_det=max_det).curves.items():
        ours = curve.score.tolist(), curve.true_positives.tolist(), curve.positives
        assert ours == official_curve(truth, results, max_det, split.classes[name])


def test_the_coco_apis_example(real_data):
    truth, results = real_data / "scored/coco/instances.json", real_data / "scored/coco/detections.json"
    figures = detector.evaluate(truth, detections=results)
    assert [figures[key] for key in KEYS] == pytest.approx(official(truth, results), abs=1e-9)
    assert figures["map"] == pytest.approx(0.504581, abs=1e-6)


@pytest.mark.parametrize("protocol", ["coco", "voc07", "voc12"])
def test_no_detections_and_no_truth(protocol):
    figures = score(split_of([[Box("a", 0, 0, 9, 9)], []]), detections_of([]), protocol).figures
    assert (figures["map"], figures["recall"], figures["confidence"], figures["per_class"]["b"]["map"]) == (
        0,
        0,
        None,
        None,
    )
    assert score(split_of([[]]), detections_of([(0, 0, 0.5, [0, 0, 9, 9])]), protocol).figures["map"] is None


@pytest.mark.parametrize("protocol", ["coco", "voc12"])
def test_precision_and_recall_at_the_best_f1(protocol):
    boxes = [Box("a", 20 * i, 0, 20 * i + 9, 9) for i in range(4)] + [Box("a", 0, 50, 9, 59, kind=Kind.DIFFICULT)]
    miss = [0, 90, 9, 99]
    found = [(0.95, boxes[4][1:5]), (0.9, boxes[0][1:5]), (0.8, miss), (0.7, boxes[1][1:5])]
    found += [(0.6, boxes[2][1:5]), (0.6, miss), (0.6, miss), (0.6, miss), (0.6, miss)]  # a tie is taken whole
    figures = score(split_of([boxes]), detections_of([(0, 0, *own) for own in found]), protocol).figures
    assert (figures["confidence"], figures["precision"], figures["recall"]) == pytest.approx((0.7, 2 / 3, 0.5))


def test_dont_care_excuses_every_class():
    split = split_of([[Box("b", 0, 0, 9, 9), Box("", 100, 100, 200, 200, kind=Kind.DONT_CARE)]])
    assert (
        score(split, detections_of([(0, 1, 0.9, [110, 110, 120, 120]), (0, 1, 0.5, [0, 0, 9, 9])])).figures["map"] == 1
    )


def test_the_cap_follows_crowded_images_and_is_stated():
    boxes = [Box("b", 4 * i, 0, 4 * i + 3, 3) for i in range(150)]
    split, found = split_of([[], boxes]), detections_of([(1, 1, 0.5, box[1:5]) for box in boxes])
    capped, whole = score(split, found, max_det=100), score(split, found)
    assert capped.figures["map"] == pytest.approx(67 / 101) and "1 images hold more than 100" in capped.notes[0]
    assert (whole.figures["map"], whole.figures["max_det"]) == (1, 450) and "450 detections" in whole.notes[0]
    assert "2 images hold" in score(split_of([boxes, boxes]), found, max_det=100).notes[0]
    assert score(split_of([[], boxes[:100]]), found).figures["max_det"] == 100


@pytest.mark.parametrize(
    ("side", "sizes"), [(0.5, "small"), (32, "small medium"), (32.1, "medium"), (96, "medium large"), (96.1, "large")]
)
def test_the_borders_of_the_size_ranges(side, sizes):
    box = [0, 0, side, side]
    figures = score(split_of([[Box("a", *box)]]), detections_of([(0, 0, 0.5, box)])).figures
    assert [key for key in KEYS if figures[key] == 1] == [*KEYS[:3], *(f"map_{size}" for size in sizes.split())]


def test_a_box_of_another_image_and_class_is_never_matched():
    box = [0, 0, 9, 9]
    assert (
        len(overlapping_pairs(detections_of([(0, 1, 0.5, box)]), split_of([[], [Box("a", *box)]]).boxes, 0.5).truth)
        == 0
    )


def test_large_objects_count_towards_the_cap_too():
    boxes = [Box("a", 100 * index, 0, 100 * index + 99, 99) for index in range(4)]
    assert "1 images hold more than 3" in score(split_of([boxes]), detections_of([]), max_det=3).notes[0]


@pytest.mark.parametrize("largest", [5, 2**55, 2**56, 2**62])
def test_keys_of_any_size_are_sorted_stably(largest):
    keys = np.random.default_rng(0).choice([0, 3, largest - 1, largest], 200)
    assert stable_order(keys).tolist() == sorted(range(200), key=keys.__getitem__)


def test_pairs_found_in_chunks_are_those_of_a_double_loop(monkeypatch):
    monkeypatch.setattr("detector.metrics.matching._PAIRS_AT_ONCE", 16)
    images, rows = crowded_case(0, lambda rng, box: Box("ab"[rng.integers(2)], *box))
    truth = split_of(images).boxes
    expected = [
        (detection, index)
        for detection, (image, name, _, box) in enumerate(rows)
        for index in np.flatnonzero((truth.image == image) & (truth.classes == name))
        if iou(box, truth.xyxy[index]) >= 0.3
    ]
    assert list(zip(*overlapping_pairs(detections_of(rows), truth, 0.3)[:2], strict=True)) == expected != []
