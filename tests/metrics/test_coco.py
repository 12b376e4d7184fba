import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detector
from detector.data.index import Box
from detector.metrics import score
from detector.records import Kind
from tests.helpers import crowded_case, detections_of, put, split_of

KEYS = ("map", "map50", "map75", "map_small", "map_medium", "map_large")


def official(truth, results, max_det=100):
    labels = COCO(str(truth))
    labels.dataset.setdefault("info", {})
    scorer = COCOeval(labels, labels.loadRes(str(results)), "bbox")
    scorer.params.maxDets = [max_det]
    scorer.evaluate()
    scorer.accumulate()
    p = scorer.eval["precision"][..., 0]
    parts = (p[..., 0], p[0, ..., 0], p[5, ..., 0], p[..., 1], p[..., 2], p[..., 3])
    return [own[own >= 0].mean() if (own >= 0).any() else None for own in parts]


@pytest.mark.parametrize("seed", range(24))
def test_random_cases_with_ties_crowds_and_empty_images(seed, tmp_path):
    images, rows = crowded_case(seed, lambda rng, box: Box("ab"[rng.integers(2)], *box))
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
    assert figures["per_class"]["class 7"]["map"] is None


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


def test_more_objects_than_the_cap_is_said():
    boxes = [Box("b", 4 * i, 0, 4 * i + 3, 3) for i in range(150)]
    split, found = split_of([[], boxes]), detections_of([(1, 1, 0.5, box[1:5]) for box in boxes])
    capped, whole = score(split, found), score(split, found, max_det=150)
    assert capped.figures["map"] == pytest.approx(67 / 101) and "1 images hold more than 100" in capped.notes[0]
    assert whole.figures["map"] == 1 and not whole.notes
    assert "2 images hold" in score(split_of([boxes, boxes]), found).notes[0]
