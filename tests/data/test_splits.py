import json

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from detector import UserError
from detector.config import load_config
from detector.data.dataset import Dataset
from detector.data.duplicates import group_copies, signatures, similar_pairs
from detector.data.splits import HOLDOUT, image_keys, scoring_split, training_data
from tests.helpers import picture, put, voc_xml, write_layout

ONE = [("a", 16, 12, 48, 36)]


def prepare(path, *overrides, seed=0):
    return training_data(Dataset(path), load_config([], overrides).data, seed)


def test_copies_are_grouped_and_other_pictures_are_not(tmp_path):
    original = picture(1, 160, 120)
    copies = [
        original,
        original.resize((80, 80)),
        ImageEnhance.Brightness(original).enhance(0.6),
        original.convert("L"),
    ]
    copies += [original.transpose(method) for method in Image.Transpose]
    images = [
        *copies,
        *(picture(seed) for seed in range(2, 42)),
        Image.new("RGB", (9, 9)),
        Image.new("RGB", (9, 9), "red"),
    ]
    files = [str(put(tmp_path / f"{index}.jpg", image)) for index, image in enumerate(images)]
    files += [str(put(tmp_path / f"x_jpg.rf.{seed:032}.jpg", picture(seed))) for seed in (50, 51)]
    groups = group_copies(files, signatures(files)[0]).tolist()
    assert groups == [0] * 11 + list(range(11, 53)) + [53, 53]


def test_the_search_finds_what_all_pairs_would():
    rng = np.random.default_rng(0)
    signed = rng.standard_normal((4000, 12, 12), np.float32)
    signed[-100:] = signed[:100] + 0.25 * signed[-100:]
    signed /= np.linalg.norm(signed, axis=(1, 2), keepdims=True)
    assert similar_pairs(signed).tolist() == [[index, 3900 + index] for index in range(100)]


def test_a_dataset_with_no_validation_split_gets_a_seeded_one(tmp_path):
    dataset = Dataset(write_layout(tmp_path / "set", "voc", ["a"], [ONE] * 10))
    data = prepare(dataset.path)
    assert (len(data.train), len(data.val), data.val_name) == (8, 2, HOLDOUT)
    keys = image_keys(data.val)
    assert keys == image_keys(prepare(dataset.path).val) != image_keys(prepare(dataset.path, seed=1).val)
    assert image_keys(scoring_split(dataset, None, HOLDOUT, keys)[1]) == keys
    assert len(scoring_split(dataset, None)[1]) == len(scoring_split(dataset, "val", HOLDOUT, ["other.jpg 5"])[1]) == 10


def test_splits_that_share_an_image_are_refused(tmp_path):
    root = write_layout(tmp_path, "voc", ["a"], [ONE] * 3)
    put(root / "ImageSets/Main/train.txt", "000\n001")
    put(root / "ImageSets/Main/val.txt", "001\n002")
    with pytest.raises(UserError, match=r"share 1 images, such as .*001.png"):
        prepare(root)


def test_repairs_apply_to_training_only(tmp_path):
    boxes = [*ONE, *ONE, ("a", 30, 30, 10, 10), ("a", 50, 40, 70, 60), ("a", 5, 5, 5, 9)]
    data = prepare(write_layout(tmp_path, "coco", ["a"], [boxes] * 5))
    assert data.train.boxes.xyxy[:3].tolist() == [[16, 12, 48, 36], [10, 10, 30, 30], [50, 40, 64, 48]]
    assert (len(data.train.boxes.image), len(data.val.boxes.image), len(data.problems)) == (4 * 3, 5, 4 * 4)


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([], "no labels"),
        ([("a", 0.1, 0.1, 0.5, 0.5)], "no coordinate above 1"),
        ([("a", 300, 200, 400, 300)], "outside their images"),
    ],
)
def test_meaningless_labels_are_refused(boxes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(write_layout(tmp_path, "coco", ["a"], [boxes] * 5))


def test_a_broken_image_stops_training_unless_skipped(tmp_path):
    put(write_layout(tmp_path, "voc", ["a"], [ONE] * 6) / "JPEGImages/002.png", "broken")
    with pytest.raises(UserError, match=r"002\.png"):
        prepare(tmp_path)
    data = prepare(tmp_path, "data.skip_broken=true")
    assert len(data.train) + len(data.val) == 5 and "left out" in data.problems[0].kind


def test_the_split_command_keeps_copies_together(cli, tmp_path):
    for index in range(40):
        put(tmp_path / f"set/{index // 2}-{index % 2}.png", picture(index // 2).rotate(180 * index))
        put(tmp_path / f"set/{index // 2}-{index % 2}.xml", voc_xml(ONE))
    before = sorted((tmp_path / "set").iterdir())
    words = ("split", "--data", tmp_path / "set", "--ratios", 7, 1, 2, "--out", tmp_path / "lists")
    assert cli(*words)[0] == 0 and sorted((tmp_path / "set").iterdir()) == before
    dataset = Dataset(tmp_path / "lists")
    sources = [{id.split("-")[0] for id in dataset.split(name).images.id} for name in ("train", "val", "test")]
    assert list(map(len, sources)) == [14, 2, 4] and len(prepare(tmp_path / "lists").train) == 28
    assert cli(*words)[0] == 2


def test_check_data_finds_fire_8s_near_duplicates(cli, real_data, tmp_path):
    assert (
        cli(
            "check-data",
            "--data",
            real_data / "fire-8",
            "--json",
            tmp_path / "r.json",
            "--out",
            tmp_path,
            "--imgsz",
            96,
        )[0]
        == 0
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["classes"] == ["Fire", "default", "smoke"] and report["splits"]["val"]["images"] == 47
    assert sum("duplicate" in problem["kind"] for problem in report["problems"]) > 10
    assert Image.open(tmp_path / "augmented.jpg").size == (400, 400) and (tmp_path / "box_sizes.png").exists()


def test_check_data_lists_every_error_and_fails(cli, tmp_path):
    root = write_layout(tmp_path / "set", "yolo", ["a"], [ONE] * 5)
    put(root / "labels/train/001.txt", "\n\n4 0.5 0.5 0.5 0.5")
    put(root / "images/train/003.png", "broken")
    code, text = cli("check-data", "--data", root)
    assert code == 2 and "001.txt:3" in text and "003.png" in text
