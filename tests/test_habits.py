"""What people who come from Ultralytics type, and expect."""

import csv
import json
import shlex

import numpy as np
import pytest
from PIL import Image

import detector
from detector.cli.arguments import build_parsers, parse
from detector.cli.examples import EXAMPLES
from detector.data.dataset import Dataset
from detector.data.images import read_image
from tests.helpers import QUICK, put, write_layout


@pytest.mark.parametrize(
    ("typed", "instead"),
    [
        ("train epochs=50 imgsz=320 'data=my data.yaml'", "train --epochs 50 --imgsz 320 --data 'my data.yaml'"),
        ("detect train model=yolo11n.yaml lr0=0.01 time=0.5", "train --config yolo11n optimizer.lr=0.01 --minutes 30"),
        ("task=detect mode=val model=best.pt data=d", "evaluate --weights best.pt --data d"),
        (
            "predict model=a.pt source=x.mp4 classes=[0,2] conf=0.4",
            "predict --weights a.pt x.mp4 --classes 0 2 --conf 0.4",
        ),
        ("export model=a.pt format=engine half=True nms=False", "export --weights a.pt --format tensorrt --half"),
        ("train --data d project=runs name=b optimizer=SGD", "train --data d --out runs/b optimizer=sgd"),
        ("train data=d batch=-1 imgsz=[320,640]", "train --data d --imgsz 640"),
        ("track model=a.pt source=x.mp4", "predict --track --weights a.pt x.mp4"),
    ],
)
def test_key_value_words_get_the_command_to_type(cli, typed, instead):
    code, text = cli(*shlex.split(typed))
    assert code == 2 and f"\n  detector {instead}\n" in text


def test_our_own_words_are_left_alone():
    arguments = parse(["train", "--data", "a=b", "optimizer=sgd", "optimizer={type: sgd}", "train.epochs=3"])
    assert str(arguments.data[0]) == "a=b" and len(arguments.overrides) == 3


@pytest.mark.parametrize(
    "command", [["train", "--data", "."], ["predict", __file__], ["export", "--out", "m.onnx"]], ids=str
)
def test_a_missing_stock_file_says_where_it_comes_from(cli, command):
    code, text = cli(*command, "--weights", "yolo11s.pt")
    assert code == 2 and "https://github.com/ultralytics/assets/" in text and "--config yolo11s" in text


@pytest.mark.parametrize("command", build_parsers()[1])
def test_each_help_has_examples_that_parse(cli, command):
    examples = [line.strip() for line in EXAMPLES[command].strip().splitlines()]
    assert all(parse(shlex.split(line)[1:]).command == command and line in cli(command, "-h")[1] for line in examples)


def test_a_run_with_no_out_and_the_commands_that_it_ends_with(cli, few_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, text = cli("train", "--data", few_shapes, *QUICK)
    evaluate, predict, export = (shlex.split(line)[1:] for line in text.partition("Next:\n")[2].splitlines()[:3])
    assert code == 0 and " left\n" in text and parse(export).format == "onnx"
    assert cli(*evaluate)[0] == cli(*predict)[0] == cli(*predict)[0] == 0
    assert read_image("runs/predict2/val0000.jpg").shape == (48, 64, 3)
    assert cli(*predict, "--json", "found.json")[0] == 0 and not (tmp_path / "runs/predict3").exists()
    assert all(read_image(f"runs/train1/{name}.jpg").std() > 20 for name in ("batch", "validation"))


def test_keep_in_a_dataset_file(tmp_path):
    write_layout(tmp_path / "d", "yolo", list("abcd"), [[(name, 1, 1, 9, 9) for name in "abcd"]])
    for rules, names in (
        ("keep: [c, a]", "ac"),
        ("keep: [x, d]\nrename: {a: x, b: x}", "xd"),
        ("keep: [a]\nrename: {a: y}", "y"),
    ):
        split = Dataset(put(tmp_path / "dataset.yaml", f"sources: [d]\n{rules}")).split("train")
        assert split.names == list(names) and len(split.boxes.image) == len(names) + (names == "xd")
    for rules, message in (("keep: [e]", "no source has a class 'e'"), ("keep: [a]\ndrop: [a]", "under `keep`")):
        with pytest.raises(detector.UserError, match=message):
            Dataset(put(tmp_path / "dataset.yaml", f"sources: [d]\n{rules}")).split("train")


def test_a_folder_and_a_glob_stream_their_results(trained, tmp_path):
    model, folder = detector.load(trained[0]), trained[1] / "images/val"
    results = model(folder)
    assert list(next(results)) == list(model(folder / "val0000.jpg")) and len(list(results)) == 15
    assert [result.source for result in model(f"{folder}/val001[01].jpg")] == ["val0010.jpg", "val0011.jpg"]
    assert len(model(put(tmp_path / "a[1].jpg", Image.open(folder / "val0001.jpg")))) > 0  # a file, and no glob


def test_conf_and_classes_for_one_call_are_filters(cli, trained, tmp_path):
    model, files = detector.load(trained[0], conf=0.05), sorted((trained[1] / "images/val").iterdir())
    every = [entry for result in model(files) for entry in result]
    for options, passes in (
        ({"conf": 0.6}, lambda name, score: score > 0.6),
        ({"classes": 0}, lambda name, score: name == "circle"),
        ({"classes": ["circle", 2]}, lambda name, score: name != "square"),
        (
            {"conf": {"circle": 0.7, "square": 0.1}},
            lambda name, score: score > {"circle": 0.7, "square": 0.1}.get(name, 0.25),
        ),
    ):
        expected = [entry for entry in every if passes(entry["class"], entry["score"])]
        found = [entry for result in model(files, **options) for entry in result]
        assert [entry["score"] for entry in found] == [entry["score"] for entry in expected] and 0 < len(found) < len(
            every
        )
    words = ["predict", "--weights", trained[0], files[1].parent, "--json", tmp_path / "r.json", "--classes"]
    assert "Did you mean 'square'" in cli(*words, "sqare")[1] and cli(*words, "square")[0] == 0
    assert {entry["class"] for entry in json.loads((tmp_path / "r.json").read_text())} == {"square"}


def test_sources_may_follow_a_flag_that_takes_several_words(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path / "photos/a.jpg", "").parents[1])
    arguments = parse(["predict", "--weights", "a.pt", "--classes", "car", "bus", "a.jpg", "b/c.mp4"])
    assert arguments.classes == ["car", "bus"] and arguments.source == ["a.jpg", "b/c.mp4"]
    arguments = parse(["predict", "--weights", "a.pt", "--save", "yolo", "photos"])
    assert arguments.save == ["yolo"] and arguments.source == ["photos"]
    with pytest.raises(SystemExit):
        parse(["predict", "--weights", "a.pt", "--classes", "car", "bus"])


def test_a_threshold_for_a_mistyped_class_is_named(cli, trained, tmp_path):
    words = ["--conf", put(tmp_path / "t.json", '{"circle": 0.1, "sqare": 0.9}'), "--json", tmp_path / "r.json"]
    assert "sqare" in cli("predict", "--weights", trained[0], trained[1] / "images/val/val0001.jpg", *words)[1]


def test_a_result_is_indexed_filtered_shown_and_converted(trained):
    result = max(detector.load(trained[0])(trained[1] / "images/val"), key=len)
    entries, name = list(result), result.names[0]
    assert result[-1] == entries[-1] and list(result[1:3]) == entries[1:3] and list(result[[2, 0]]) == entries[2::-2]
    assert list(result.filter(name, 0.4)) == [own for own in entries if own["class"] == name and own["score"] > 0.4]
    assert list(result.filter([result.classes[0]])) == list(result.filter(name)) and not len(result.filter([]))
    assert len(result[result.scores > 2]) == 0 and result._repr_jpeg_().startswith(b"\xff\xd8")
    assert (result.draw() != result.image).any()
    pytest.importorskip("supervision")
    converted = result.to_supervision()
    np.testing.assert_allclose(converted.xyxy, result.boxes, atol=1e-4)
    assert converted["class_name"].tolist() == result.names and len(result[:0].to_supervision()) == 0


def test_evaluates_thresholds_give_predict_the_promised_precision_and_recall(cli, trained, tmp_path):
    weights, data = trained
    words = ["--min-recall", 0.5, "--out", tmp_path, "--json", tmp_path / "figures.json"]
    assert cli("evaluate", "--weights", weights, "--data", data, *words)[0] == 0
    promised = json.loads((tmp_path / "figures.json").read_text())["operating_points"]["recall 0.5"]
    objects = np.bincount(Dataset(data).split("val").boxes.classes)
    for file in ("thresholds.json", "figures.json"):
        words = [data / "images/val", "--conf", tmp_path / file, "--json", tmp_path / "found.json", "--overwrite"]
        assert cli("predict", "--weights", weights, *words)[0] == 0
        names = [entry["class"] for entry in json.loads((tmp_path / "found.json").read_text())]
        for count, (name, point) in zip(objects, promised.items(), strict=True):
            assert point["recall"] >= 0.5 and names.count(name) == round(point["recall"] * count / point["precision"])
    curve = [
        row
        for row in csv.DictReader((tmp_path / "pr.csv").read_text("utf-8-sig").splitlines())
        if row["class"] == "circle"
    ]
    ap50 = json.loads((tmp_path / "figures.json").read_text())["per_class"]["circle"]["map50"]
    assert np.mean([float(row["precision"]) for row in curve]) == pytest.approx(ap50)
    assert all((tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in ("pr", "f1", "confusion"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nms", "conf"), [(False, {"circle": 0.8, "square": 0.05}), (True, {"circle": 0.8, "square": 0.05}), (True, 0.02)]
)
def test_an_export_carries_its_thresholds(trained, tmp_path, nms, conf):
    files = sorted((trained[1] / "images/val").iterdir())
    exported = detector.load(detector.export(trained[0], tmp_path / "model.onnx", nms=nms, conf=conf))
    expected, usual = ([result.names for result in detector.load(trained[0], conf=own)(files)] for own in (conf, 0.25))
    assert [result.names for result in exported(files)] == expected != usual
