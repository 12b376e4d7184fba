"""YOLO11 and YOLO26 go through all that YOLOv8 does."""

import pytest

import detector
from detector.engine.checkpoint import load_checkpoint
from tests.helpers import TINY, assert_same_runs, put, stop_after

SETTINGS = {"imgsz": 64, "batch": 4, "epochs": 2, "device": "cpu"}


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n"])
def test_training_resuming_and_fine_tuning(name, few_shapes, tmp_path):
    overrides = [*TINY[:2], "loss.weight_by_class.square=2"]
    detector.train(few_shapes, tmp_path / "whole", name, overrides=overrides, **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        detector.train(few_shapes, tmp_path / "parts", name, overrides=overrides, on_epoch=stop_after(1), **SETTINGS)
    detector.resume(tmp_path / "parts")
    assert_same_runs(tmp_path / "whole", tmp_path / "parts")
    start = tmp_path / "whole/last.pt"
    assert load_checkpoint(start).config.loss.weight_by_class == {"circle": 1, "square": 2, "triangle": 1}

    renamed = put(tmp_path / "dataset.yaml", f"sources: ['{few_shapes}']\nrename: {{circle: coin}}")
    for keep, classes in ((False, 3), (True, 4)):
        detector.train(renamed, tmp_path / str(keep), weights=start, keep_classes=keep, **SETTINGS | {"epochs": 1})
        model = detector.load(tmp_path / str(keep) / "last.pt")
        assert len(model.classes) == classes and model.info.needs_nms == (keep or name == "yolo11n")


@pytest.mark.slow
def test_yolo26_finds_each_shape_once_with_no_nms_in_an_export_too(trained, tmp_path):
    onnx = pytest.importorskip("onnx")
    best = detector.train(
        trained[1], tmp_path, "yolo26n", overrides=TINY[:2], imgsz=128, batch=8, epochs=12, device="cpu"
    )
    path = detector.export(tmp_path / "best.pt", tmp_path / "model.onnx", nms=True, conf=0.001)
    assert "NonMaxSuppression" not in {node.op_type for node in onnx.load(path).graph.node}
    assert best["val/map50"] > 0.6 and detector.evaluate(trained[1], weights=path)["map"] == pytest.approx(
        best["val/map"], abs=0.002
    )
