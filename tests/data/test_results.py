import json

import numpy as np
import pytest

import detector
from detector.data.dataset import Dataset
from detector.data.results import read_detections
from detector.report.submission import write_detections
from tests.helpers import detections_of, put, split_of, write_layout

NAMES = ["Car", "traffic_light"]
IMAGES = [[("Car", 16, 12, 48, 36)], [], [("traffic_light", 0, 0, 32, 24)]]
FOUND = detections_of([(0, 0, 0.9, [16, 12, 48, 36]), (2, 1, 0.25, [0.5, 0, 32, 24.25])])


@pytest.mark.parametrize("layout", ["voc", "coco", "yolo", "kitti"])
@pytest.mark.parametrize("format", ["coco", "voc", "kitti"])
def test_saved_detections_read_back_the_same(layout, format, tmp_path):
    split = Dataset(write_layout(tmp_path / "set", layout, NAMES, IMAGES)).split("train")
    path = write_detections(format, tmp_path / "out", split, "val", FOUND)
    for ours, theirs in zip(read_detections(path, split), FOUND, strict=True):
        np.testing.assert_allclose(ours, theirs)


def test_saved_files_use_the_datasets_own_ids_and_conventions(tmp_path):
    split = Dataset(write_layout(tmp_path / "set", "coco", NAMES, IMAGES)).split("train")
    coco, voc, kitti = (write_detections(format, tmp_path, split, "test", FOUND) for format in ("coco", "voc", "kitti"))
    assert json.loads(coco.read_text())[1] == {
        "image_id": 14,
        "category_id": 5,
        "bbox": [0.5, 0, 31.5, 24.25],
        "score": 0.25,
    }
    assert (voc / "comp3_det_test_Car.txt").read_text() == "000 0.9 17.000 13.000 48.000 36.000\n"
    assert (kitti / "001.txt").read_text() == "" and len((kitti / "000.txt").read_text().split()) == 16


def test_yolo_text_is_matched_by_the_names_beside_it(tmp_path):
    data = write_layout(tmp_path / "set", "voc", NAMES, IMAGES)
    put(tmp_path / "found/000.txt", "1 0.5 0.5 0.5 0.5 0.8\n")
    with pytest.raises(detector.UserError, match=r"classes\.txt"):
        detector.evaluate(data, detections=tmp_path / "found")
    put(tmp_path / "found/classes.txt", "traffic_light\nCar\n")
    per_class = detector.evaluate(data, detections=tmp_path / "found")["per_class"]
    assert (per_class["Car"]["map"], per_class["traffic_light"]["map"]) == (1, 0)


GOOD = '{"image_id": 0, "category_id": 2, "bbox": [1, 2, 3, 4], "score": 0.5}'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.json", f"[{GOOD}, {GOOD.replace(': 0,', ': 99,')}]", "entry 1.*no image of the split is called 99"),
        ("d.json", f"[{GOOD.replace(': 2,', ': 4,')}]", "entry 0.*no category_id 4"),
        ("d.json", f"[{GOOD.replace('0.5', 'NaN')}]", "entry 0.*score is nan"),
        ("d.json", f"[{GOOD.replace('0.5', 'null')}]", "entry 0"),
        ("d.json", f"[{GOOD.replace('3, 4', '3')}]", "entry 0.*bbox"),
        ("d.json", f"[{GOOD.replace('score', 'conf')}]", "entry 0.*has no 'score'"),
        ("d.json", f"[{GOOD}, {GOOD[:30]}", "truncated JSON"),
        ("d/comp3_det_val_Car.txt", "000 0.5 1 1 9 9\n404 0.5 1 1 9 9", "Car.txt:2: no image"),
        ("d/comp3_det_val_Cra.txt", "000 0.5 1 1 9 9", "no class 'Cra'"),
        ("d/000.txt", "0 0.5 0.5 0.5 0.5", "000.txt:1: expected"),
        ("d/000.txt", "0 0.5 0.5 0.5 0.5 nan", "000.txt:1: expected finite"),
    ],
    ids=range(11),
)
def test_a_bad_entry_is_named(name, text, message, tmp_path):
    put(tmp_path / name, text)
    with pytest.raises(detector.UserError, match=message):
        detector.evaluate(
            write_layout(tmp_path / "set", "coco", NAMES, IMAGES), detections=tmp_path / name.split("/")[0]
        )


def test_kitti_rows_match_classes_in_any_letter_case_even_beside_an_empty_folder(tmp_path):
    data = write_layout(tmp_path / "set", "voc", ["car"], [[("car", 16, 12, 48, 36)]])
    put(tmp_path / "found/000.txt", "Car -1 -1 -10 16 12 48 36 -1 -1 -1 -1 -1 -1 -10 0.9")
    (tmp_path / "found/labels").mkdir()
    assert detector.evaluate(data, detections=tmp_path / "found")["map"] == 1


@pytest.mark.parametrize("extra", [{}, {"note": "},"}, {"mask": {"size": [1, 1]}, "more": 1}], ids=str)
def test_a_long_results_file_is_read_alike_wherever_it_is_cut(tmp_path, monkeypatch, extra):
    monkeypatch.setattr("detector.data.results._PIECE_BYTES", 50)
    entries = [
        extra | {"image_id": n % 2, "category_id": n % 3, "bbox": [n, 1, 2, 3], "score": n / 64} for n in range(40)
    ]
    found = read_detections(put(tmp_path / "found.json", json.dumps(entries)), split_of([[], []]))
    assert found.xyxy.tolist() == [[n, 1, n + 2, 4] for n in range(40)] and found.score.tolist() == [
        n / 64 for n in range(40)
    ]
    assert found.image.tolist() == [n % 2 for n in range(40)] and found.classes.tolist() == [n % 3 for n in range(40)]
