import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import detector
from detector import UserError
from detector.config import load_config
from detector.data.dataset import Dataset
from detector.data.duplicates import group_copies, signatures, similar_pairs
from detector.data.identity import image_keys
from detector.data.splits import HOLDOUT, Past, scoring_split, training_data
from tests.helpers import picture, put, voc_xml, write_layout

ONE = [("a", 16, 12, 48, 36)]


def prepare(path, *overrides, seed=0, after=None):
    past = Past(after.train_keys.content, after.val_keys.content[after.held_out]) if after else Past()
    return training_data(Dataset(path), load_config([], overrides).data, seed, past)


def names(split):
    return {Path(file).name for file in split.images.file}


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


def test_a_dataset_with_no_validation_split_has_a_part_set_aside(tmp_path):
    dataset = Dataset(write_layout(tmp_path / "set", "voc", ["a"], [ONE] * 10))
    data = prepare(dataset.path)
    assert 1 <= len(data.val) <= 4 and len(data.train) + len(data.val) == 10 and data.val_name == HOLDOUT
    assert names(scoring_split(dataset, None, HOLDOUT, data.val_keys.content.tolist())[1]) == names(data.val)
    assert len(scoring_split(dataset, None)[1]) == len(scoring_split(dataset, "val", HOLDOUT, [5])[1]) == 10


def test_an_image_stays_on_its_side_whatever_the_seed_its_name_or_the_size_of_the_set(tmp_path):
    small, large = (write_layout(tmp_path / str(count), "yolo", ["a"], [ONE] * count) for count in (100, 130))
    before = names(prepare(small).val)
    assert 10 <= len(before) <= 40 and before == {name for name in names(prepare(large, seed=1).val) if name < "100"}
    for file in list(small.rglob("0*")):
        file.rename(file.with_stem(f"x{file.stem[::-1]}"))
    assert {f"{name[1:4][::-1]}.png" for name in names(prepare(small).val)} == before


@pytest.mark.parametrize("count", range(2, 9))
def test_going_on_never_validates_on_what_was_trained_on(tmp_path, count):
    first = prepare(write_layout(tmp_path / "first", "yolo", ["a"], [ONE] * count))
    second = prepare(
        write_layout(tmp_path / "second", "yolo", ["a"], [ONE] * (count + 3)), "data.holdout=0.5", after=first
    )
    assert names(first.val) <= names(second.val) and not names(first.train) & names(second.val)


def with_val(root, count, val):
    write_layout(root, "voc", ["a"], [ONE] * count)
    for split, ids in (("train", set(range(count)) - set(val)), ("val", val)):
        put(root / f"ImageSets/Main/{split}.txt", "\n".join(f"{id:03}" for id in ids))
    return root


def test_validation_images_that_the_start_was_trained_on_are_left_out(tmp_path):
    first = prepare(with_val(tmp_path / "first", 6, [4, 5]))
    assert names(prepare(with_val(tmp_path / "second", 6, [3, 4]), after=first).val) == {"004.png"}
    with pytest.raises(UserError, match="trained on every validation image"):
        prepare(with_val(tmp_path / "third", 6, [0]), after=first)


def test_a_renamed_copy_in_val_leaves_the_training_side(tmp_path):
    images = with_val(tmp_path, 6, [4, 5]) / "JPEGImages"
    shutil.copy(images / "001.png", images / "005.png")
    data = prepare(tmp_path)
    assert names(data.train) == {"000.png", "002.png", "003.png"} and len(data.val) == 2
    assert [(Path(own.file).name, "copy" in own.kind) for own in data.problems] == [("001.png", True)]


def test_evaluate_counts_renamed_copies_of_training_images(trained, tmp_path):
    data = shutil.copytree(trained[1], tmp_path / "data", ignore=shutil.ignore_patterns("train*.*"))
    shutil.copy(trained[1] / "images/train/train0003.jpg", data / "images/val/val0000.jpg")
    assert "trained on 1 of these 16" in detector.evaluate(data, weights=trained[0])["notes"][0]


def test_images_that_differ_in_one_corner_are_not_copies(tmp_path):
    root = with_val(tmp_path, 2, [1])
    for index in range(2):
        (root / f"JPEGImages/00{index}.png").unlink()
        image = Image.new("RGB", (300, 300))
        image.putpixel((0, 0), (index, 0, 0))
        put(root / f"JPEGImages/00{index}.bmp", image)
        put(root / f"Annotations/00{index}.xml", voc_xml(ONE, (300, 300)))
    assert len(prepare(root).train) == 1


def test_cached_keys_follow_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr("detector.data.identity.MIN_IMAGES", 2)
    files = np.array([str(put(tmp_path / name, name)) for name in "ab"])
    first, again = image_keys(files), image_keys(files)
    put(tmp_path / "b", "a")
    assert again.content.tolist() == first.content.tolist() and again.stamps.tolist() == first.stamps.tolist()
    assert image_keys(files).content.tolist() == [int(hashlib.sha256(b"a").hexdigest()[:14], 16)] * 2


def test_frames_of_a_fixed_camera_are_split_in_runs(cli, tmp_path):
    for index in range(40):
        frame = picture()
        frame.paste("red", (index, 20, index + 2, 22))
        put(tmp_path / f"set/frame{index}.png", frame)
        put(tmp_path / f"set/frame{index}.xml", voc_xml(ONE))
    assert cli("split", "--data", tmp_path / "set", "--out", tmp_path / "lists")[0] == 0
    parts = [Dataset(tmp_path / "lists").split(name) for name in ("train", "val", "test")]
    held_out = prepare(tmp_path / "set").val
    assert list(map(len, parts)) == [28, 4, 8] and 4 <= len(held_out) <= 16
    for split in (*parts, held_out):
        assert len({int(id.removeprefix("frame")) // 4 for id in split.images.id}) == len(split) / 4


def test_a_source_with_no_validation_split_is_validated_too(cli, tmp_path):
    with_val(tmp_path / "a", 4, [3])
    write_layout(tmp_path / "b", "yolo", ["b"], [[("b", 1, 1, 30, 30)]] * 10, (48, 64))
    for path in (put(tmp_path / "both.yaml", "sources: [a, b]"), [tmp_path / "a", tmp_path / "b"]):
        data = prepare(path)
        assert set(data.val.boxes.classes) == {0, 1} and len(data.train) + len(data.val) == 14
        held_out = data.val_keys.content[data.held_out].tolist()
        assert (
            scoring_split(Dataset(path), "val", "val", held_out)[1].images.file.tolist()
            == data.val.images.file.tolist()
        )
    assert len(scoring_split(Dataset(tmp_path / "b"), None, "val", held_out)[1]) == len(held_out)
    code, text = cli("check-data", "--data", tmp_path / "a", "--data", tmp_path / "b")
    assert code == 0 and "  a " in text and "  b " in text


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
    assert (len(data.train.boxes.image), len(data.val.boxes.image), len(data.problems)) == (
        3 * len(data.train),
        5 * len(data.val),
        4 * len(data.train),
    )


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
