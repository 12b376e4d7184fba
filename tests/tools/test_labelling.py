"""`predict --save`, read back by our readers and by another library's."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import detector
from detector.data.dataset import Dataset
from detector.data.images import read_image
from detector.engine.checkpoint import load_checkpoint
from tests.helpers import boxes_of, put

NAMES = ["no", "../é <&>", "007"]


@pytest.fixture
def photos(trained, tmp_path):
    """Pictures whose names collide, an empty one, and one that lies on its side in the file."""
    files = sorted((trained[1] / "images/val").iterdir())
    for name, file in zip(["a/x.jpg", "b/x.jpg", "a/X.png", "classes.jpg", "图 1.jpg"], files, strict=False):
        put(tmp_path / "photos" / name, Image.open(file))
    put(tmp_path / "photos/empty.png", Image.new("RGB", (128, 96), (90, 90, 90)))
    exif = Image.Exif()
    exif[0x112] = 6
    Image.open(files[6]).rotate(90, expand=True).save(tmp_path / "photos/turned.jpg", exif=exif)
    saved = load_checkpoint(trained[0])
    saved.classes = NAMES
    return ["--weights", put(tmp_path / "model.pt", saved.to_bytes()), tmp_path / "photos"]


@pytest.mark.parametrize("format", ["yolo", "voc", "coco"])
def test_a_saved_dataset_reads_back_with_the_same_boxes(cli, photos, tmp_path, format):
    out, model = tmp_path / "out", detector.load(photos[1])
    assert cli("predict", *photos, "--out", out, "--save", format, "crops", "pictures")[0] == 0
    split = Dataset(out).split("train")
    assert len(split) == 7 and not split.problems and cli("check-data", "--data", out)[0] == 0
    expected = [
        (index, own["class"], *own["box"]) for index, file in enumerate(split.images.file) for own in model(str(file))
    ]
    assert [box[:2] for box in boxes_of(split)] == [box[:2] for box in expected] and len(expected) > 10
    errors = np.abs(split.boxes.xyxy - [box[2:] for box in expected]).max(1)
    is_copy = ~np.char.endswith(split.images.file[split.boxes.image], "turned.jpg")  # That one is encoded again.
    assert errors[is_copy].max() < 0.005 and errors.max() < 0.5
    assert format == "voc" or split.names == NAMES
    assert len(list((out / "crops").glob("*/*.jpg"))) == len(expected) and len(list((out / "crops").iterdir())) == 3

    before = {file: file.read_bytes() for file in out.rglob("*.*") if file.is_file()}
    code, text = cli("predict", *photos, "--out", out, "--save", format, "--conf", 0.9, "--overwrite")
    assert code == 2 and "new folder" in text and all(file.read_bytes() == own for file, own in before.items())


def test_supervision_reads_each_format(cli, trained, tmp_path):
    datasets = pytest.importorskip("supervision").DetectionDataset
    words = [trained[1] / "images/val", "--out", tmp_path / "out", "--json", tmp_path / "r.json"]
    assert cli("predict", "--weights", trained[0], *words, "--save", "yolo", "voc", "coco")[0] == 0
    yolo, voc, coco = (tmp_path / "out" / name for name in ("yolo", "voc", "coco"))
    entries = json.loads((tmp_path / "r.json").read_text())
    for dataset in (
        datasets.from_yolo(str(yolo / "images/train"), str(yolo / "labels/train"), str(yolo / "data.yaml")),
        datasets.from_pascal_voc(str(voc / "JPEGImages"), str(voc / "Annotations")),
        datasets.from_coco(str(coco / "images/train"), str(coco / "annotations/instances_train.json")),
    ):
        found = [dataset.annotations[path] for path in sorted(dataset.image_paths)]
        assert [dataset.classes[id] for own in found for id in own.class_id] == [entry["class"] for entry in entries]
        np.testing.assert_allclose(
            np.vstack([own.xyxy for own in found]), [entry["box"] for entry in entries], atol=1.01
        )


def test_the_least_sure_pictures_come_first_and_a_crop_is_its_box(cli, trained, tmp_path):
    image = read_image(trained[1] / "images/val/val0001.jpg")
    put(tmp_path / "in/clear.png", Image.fromarray(image))
    put(tmp_path / "in/blank.png", Image.new("RGB", (128, 96), (90, 90, 90)))
    assert (
        cli("predict", "--weights", trained[0], tmp_path / "in", "--out", tmp_path / "out", "--save", "yolo", "crops")[
            0
        ]
        == 0
    )
    table = list(csv.DictReader((tmp_path / "out/least-sure.csv").read_text("utf-8-sig").splitlines()))
    found = detector.load(trained[0], conf=0.05)(image)
    assert [row["image"] for row in table] == ["clear.png", "blank.png"]
    assert float(table[0]["doubt"]) == pytest.approx(sum(4 * score * (1 - score) for score in found.scores), abs=1e-3)
    x1, y1, x2, y2 = found.boxes[0]
    crop = read_image(tmp_path / "out/crops" / found.names[0] / "clear-1.jpg").astype(int)
    assert np.abs(crop - image[int(y1) : int(np.ceil(y2)), int(x1) : int(np.ceil(x2))]).mean() < 8


def test_a_turned_photo_is_saved_upright_and_crops_are_never_mixed(cli, photos, tmp_path):
    assert cli("predict", *photos, "--out", tmp_path / "out", "--save", "coco", "crops")[0] == 0
    assert Image.open(tmp_path / "out/images/train/turned.jpg").size == (128, 96)
    code, text = cli("predict", *photos, "--out", tmp_path / "out", "--save", "crops", "--overwrite")
    assert code == 2 and "new folder" in text


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_nothing_is_written_among_a_datasets_images(cli, trained, command):
    out = trained[1] / "images/train/auto"
    code, text = cli(command, "--weights", trained[0], trained[1] / "images/val", "--out", out)
    assert code == 2 and "dataset's folder" in text and not out.exists()
