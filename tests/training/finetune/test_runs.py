import csv
import shlex
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import detector
from detector.data.images import read_image
from detector.engine.checkpoint import load_checkpoint
from examples.shapes import make_shapes
from tests.helpers import QUICK, assert_same_runs, put, stop_after


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Pictures like those that the shared model was trained on, and none of the same."""
    return make_shapes(tmp_path_factory.mktemp("other"), 24, 8, (128, 100))


def renamed(data, folder, names):
    put(shutil.copytree(data, folder) / "data.yaml", f"train: images/train\nval: images/val\nnames: {names}")
    return folder


def recorded(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_the_model_its_size_and_its_augmentation_come_from_the_weights(cli, few_shapes, tmp_path):
    detector.train(few_shapes, tmp_path / "first", overrides=[*QUICK, "augment.flip_horizontal=0"], epochs=1)
    words = [
        "--weights",
        tmp_path / "first/last.pt",
        "--epochs",
        1,
        "train.freeze=[backbone]",
        "finetune.keep_statistics=false",
    ]
    code, text = cli("train", "--data", few_shapes, "--out", tmp_path / "second", *words)
    old, new = (load_checkpoint(tmp_path / name / "last.pt") for name in ("first", "second"))
    assert code == 0 and f"Took {len(old.weights)} of the model's {len(old.weights)}" in text
    assert (new.config.train.imgsz, new.config.augment.flip_horizontal, new.config.finetune.rate) == (64, 0, 0.15)
    for name in (name for name in old.weights if name.endswith(("mean", "p3.block.merge.conv.weight"))):
        assert torch.equal(old.weights[name], new.weights[name]) == name.startswith("backbone")


def test_rows_follow_names_and_the_choices_are_printed_and_recorded(cli, trained, shapes, tmp_path):
    data = renamed(shapes, tmp_path / "data", "[Circle, box, wedge]")
    words = ["--weights", trained[0], "--epochs", 1, "finetune.classes.box=square"]
    code, text = cli("train", "--data", data, "--out", tmp_path / "run", *words)
    assert code == 0 and "Circle from circle, box from square" in text and "New classes: wedge" in text
    assert f"finetune.rate={recorded(tmp_path / 'run')['finetune']['rate']:g} " in text
    per_class = detector.evaluate(data, weights=tmp_path / "run/last.pt")["per_class"]
    assert min(per_class["Circle"]["map50"], per_class["box"]["map50"]) > 0.5
    assert set(load_checkpoint(trained[0]).trained_on) < set(load_checkpoint(tmp_path / "run/best.pt").trained_on)


@pytest.mark.parametrize(
    ("words", "rate"), [(["finetune.rate=0.3"], 0.3), (["optimizer.lr=0.004"], 1), (["--config", "stock"], 1)]
)
def test_explicit_settings_overrule(cli, trained, few_shapes, tmp_path, words, rate):
    flags = ["--weights", trained[0], "--epochs", 1, "--batch", 6, "--imgsz", 64]
    assert cli("train", "--data", few_shapes, "--out", tmp_path, *flags, *words)[0] == 0
    assert (recorded(tmp_path)["finetune"]["rate"], recorded(tmp_path)["train"]["batch"]) == (rate, 6)
    assert "optimizer.lr=0.004" not in words or recorded(tmp_path)["optimizer"]["adam_lr"] == pytest.approx(0.0032)


GATE = "model.backbone.p3.attention=cbam"


@pytest.mark.parametrize(("change", "kept"), [([], True), ([GATE], True), ([GATE, "finetune.fit_steps=0"], False)])
def test_statistics_are_kept_unless_a_new_layer_changes_their_inputs(trained, few_shapes, tmp_path, change, kept):
    detector.train(few_shapes, tmp_path, weights=trained[0], epochs=1, imgsz=64, overrides=change)
    old, new = (load_checkpoint(path).weights for path in (trained[0], tmp_path / "last.pt"))
    assert torch.equal(*(own["backbone.p4.down.norm.running_var"] for own in (old, new))) == kept


def test_the_start_competes_for_best(trained, shapes, tmp_path):
    best = detector.train(shapes, tmp_path, weights=trained[0], epochs=1, overrides=["optimizer.lr=0.5"])
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["0", "1"] and float(rows[1]["val/map"]) < best["val/map"]
    assert best["val/map"] == pytest.approx(detector.evaluate(shapes, weights=trained[0])["map"], abs=1e-4)
    torch.testing.assert_close(*(load_checkpoint(path).weights for path in (trained[0], tmp_path / "best.pt")))


@pytest.mark.parametrize("options", [{"overrides": ["finetune.rate=0.02"]}, {}, {"keep_classes": True}], ids=str)
def test_it_resumes_bit_for_bit(trained, few_shapes, tmp_path, options):
    data = renamed(few_shapes, tmp_path / "data", "[circle, square, wedge]")
    train = partial(detector.train, data, weights=trained[0], epochs=3, imgsz=64, **options)
    train(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", on_epoch=stop_after(1))
    detector.resume(tmp_path / "broken")
    assert_same_runs(tmp_path / "whole", tmp_path / "broken")


def test_coco_weights_keep_their_class_branch_and_what_they_know(real_data, tmp_path):
    lines = {
        name: (real_data / f"voc/VOC2007/ImageSets/Main/{name}.txt").read_text().split() for name in ("train", "val")
    }
    for name, ids in lines.items():
        put(tmp_path / f"{name}.txt", "\n".join(f"{real_data}/voc/VOC2007/JPEGImages/{id}.jpg" for id in ids[:48]))
    data = put(tmp_path / "data.yaml", f"sources: ['{real_data}/voc']\nlists: {{train: train.txt, val: val.txt}}")
    weights, rows = real_data / "weights/ultralytics-yolov8n-coco.pt", []
    best = detector.train(data, tmp_path / "run", weights=weights, epochs=1, imgsz=192, on_epoch=rows.append)
    config = recorded(tmp_path / "run")
    assert config["model"]["head"]["class_width"] == 80 and config["finetune"]["rate"] <= 0.04
    assert rows[0]["val/map"] > best["val/map"] - 0.02 > 0.35


@pytest.fixture(scope="module")
def extended(trained, tmp_path_factory):
    """The shared model with one class added, dark shapes on a light ground, and the data that it was learned from."""
    folder = tmp_path_factory.mktemp("extended")
    data = make_shapes(folder / "data", 64, 8, (128, 104))
    for file in data.glob("labels/*/*.txt"):
        file.write_text("".join(f"0{line[1:]}\n" for line in file.read_text().splitlines()))
    for file in data.glob("images/*/*.jpg"):
        put(file, Image.fromarray(255 - read_image(file)))
    put(data / "data.yaml", "train: images/train\nval: images/val\nnames: [blot]")
    detector.train(data, folder / "run", weights=trained[0], keep_classes=True, epochs=8)
    return folder / "run/last.pt", data


def test_added_classes_are_learned_and_the_old_ones_kept(trained, extended):
    old, new = load_checkpoint(trained[0]), load_checkpoint(extended[0])
    assert new.classes == [*old.classes, "blot"]
    assert all(torch.equal(tensor, new.weights[name]) for name, tensor in old.weights.items())
    assert detector.evaluate(extended[1], weights=extended[0])["map50"] > 0.5
    before, after = (detector.evaluate(trained[1], weights=own)["map"] for own in (trained[0], extended[0]))
    assert after > before - 0.02


def test_a_finished_run_with_added_classes_goes_on_as_it_says(cli, extended, tmp_path):
    command = cli("train", "--resume", extended[0].parent)[1].partition("detector ")[2].replace(" N ", " 1 ")
    assert cli(*shlex.split(command), "--out", tmp_path, "--config", extended[0].with_name("config.yaml"))[0] == 0
    old, new = load_checkpoint(extended[0]), load_checkpoint(tmp_path / "last.pt")
    assert new.classes == old.classes and new.training["progress"]["start"]["val/map50"] > 0.5


def test_classes_can_be_added_again_or_the_additions_dropped(extended, few_shapes, tmp_path):
    data, options = renamed(few_shapes, tmp_path / "data", "[circle, x, y]"), {"epochs": 1, "imgsz": 64}
    detector.train(data, tmp_path / "more", weights=extended[0], keep_classes=True, **options)
    old, new = load_checkpoint(extended[0]), load_checkpoint(tmp_path / "more/last.pt")
    assert new.classes == [*old.classes, "x", "y"] and new.config.model.added_classes == [1, 2]
    assert all(torch.equal(tensor, new.weights[name]) for name, tensor in old.weights.items())
    detector.train(data, tmp_path / "plain", weights=extended[0], **options)
    assert load_checkpoint(tmp_path / "plain/last.pt").classes == ["circle", "x", "y"]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "openvino", "pt2"])
def test_a_model_with_added_classes_exports_like_any_other(extended, tmp_path, format):
    images = sorted(extended[1].glob("images/val/*"))[:3]
    exported = detector.load(detector.export(extended[0], tmp_path, format))
    for ours, theirs in zip(exported(images), detector.load(extended[0])(images), strict=True):
        assert ours.names == theirs.names and "blot" in ours.names
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.05)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "none to add"),
        (["--config", "yolov8s"], "cannot describe another"),
        (["finetune.classes.circle=square"], "no class starts"),
    ],
)
def test_mistakes_with_keep_classes(cli, trained, few_shapes, tmp_path, words, message):
    code, text = cli(
        "train", "--data", few_shapes, "--out", tmp_path / "run", "--weights", trained[0], "--keep-classes", *words
    )
    assert code == 2 and message in text and not (tmp_path / "run").exists()


def test_a_pretrained_backbone_moves_gently_and_is_fetched_only_once(few_shapes, tmp_path, monkeypatch):
    timm, downloads = pytest.importorskip("timm"), []

    def create(name, pretrained=False, create_model=timm.create_model, **options):
        downloads.extend([name] if pretrained else [])
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create)
    options = {"config": "yolov8n-mobilenetv4", "overrides": [*QUICK, "model.backbone.name=test_resnet"]}
    detector.train(few_shapes, tmp_path / "first", **options)
    shares, _, _ = load_checkpoint(tmp_path / "first/last.pt").training["carried"]
    assert {name.partition(".")[0] for name in shares} == {"backbone"} and max(shares.values()) < 1
    detector.train(few_shapes, tmp_path / "second", weights=tmp_path / "first/best.pt", epochs=1)
    detector.train(few_shapes, tmp_path / "third", weights=tmp_path / "first/best.pt", **options)
    assert downloads == ["test_resnet"]


def test_a_url_is_fetched_once(cli, trained, few_shapes, tmp_path, monkeypatch):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def train(name, out):
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return cli("train", "--data", few_shapes, "--out", tmp_path / out, "--weights", url, *QUICK)

    put(tmp_path / "site/best.pt", trained[0].read_bytes())
    put(tmp_path / "site/page.pt", "<html>Please log in</html>")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        outcomes = [train("best.pt", "a"), train("best.pt", "b"), train("missing.pt", "c"), train("page.pt", "d")]
        server.shutdown()
    assert [code for code, _ in outcomes] == [0, 0, 2, 2] and requests == ["/best.pt", "/missing.pt", "/page.pt"]
    assert "404" in outcomes[2][1] and len(list((tmp_path / "cache/detector/weights").iterdir())) == 1
