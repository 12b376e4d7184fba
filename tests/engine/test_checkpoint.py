import os
import shutil
import sys
import types

import pytest
import torch

import detector
from detector.config import load_config
from detector.engine.checkpoint import load_checkpoint
from detector.engine.checkpoint.migrations import migrate
from tests.helpers import ROOT, put

FIXTURE = ROOT / "tests/fixtures/format-1"


class Payload:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def foreign_object(monkeypatch, **fields):
    """An object whose pickle names a class of the `ultralytics` package."""
    for name in ("ultralytics", "ultralytics.made_up"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.Model = type("Model", (), {"__module__": "ultralytics.made_up"})
    made = module.Model()
    vars(made).update(fields)
    return made


@pytest.mark.parametrize("disguised", [False, True])
def test_a_checkpoint_that_tries_to_run_code(disguised, tmp_path, monkeypatch):
    content = {"format": 1, "payload": Payload(tmp_path / "ran")} | (
        {"model": foreign_object(monkeypatch)} if disguised else {}
    )
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(detector.UserError, match=r"bad\.pt"):
        load_checkpoint(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


def test_other_architectures_are_refused_by_name(tmp_path, monkeypatch):
    layers = torch.nn.Sequential(torch.nn.Identity())
    model = foreign_object(monkeypatch, _modules={"model": layers}, names={0: "a"}, yaml={"yaml_file": "yolo11n.yaml"})
    torch.save({"model": model}, tmp_path / "other.pt")
    with pytest.raises(detector.UserError, match=r"yolo11n\.yaml.*Only YOLOv8"):
        load_checkpoint(tmp_path / "other.pt")


def test_ultralytics_weights_score_as_their_own_predictions_do(real_data):
    figures = detector.evaluate(
        real_data / "bccd", weights=real_data / "weights/ultralytics-yolov8n-bccd.pt", device="cpu"
    )
    assert (figures["map"], figures["map50"]) == pytest.approx((0.376, 0.575), abs=0.002)
    assert "ultralytics" not in sys.modules


def test_damaged_and_later_checkpoints_are_explained(tmp_path):
    data = (FIXTURE / "run/best.pt").read_bytes()
    middle = len(data) // 2
    for content in (b"", b"hello", data[:middle], data[:middle] + bytes(range(256)) * 8 + data[middle + 2048 :]):
        with pytest.raises(detector.UserError, match="truncated or damaged"):
            load_checkpoint(put(tmp_path / "x.pt", content))
    torch.save({"format": 99}, tmp_path / "later.pt")
    with pytest.raises(detector.UserError, match="upgrade"):
        load_checkpoint(tmp_path / "later.pt")


def test_format_1_opens_whole_and_resumes(tmp_path):
    """These files stand for users' own. Never regenerate them: migrate."""
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    last = load_checkpoint(run / "last.pt")
    recorded = last.training["progress"]["history"][-1]
    assert (last.classes, last.epoch) == (["circle", "square", "triangle"], 30) and recorded["val/map50"] > 0.02
    assert detector.evaluate(FIXTURE / "data", weights=run / "best.pt")["map50"] == pytest.approx(
        recorded["val/map50"], abs=0.005
    )
    detector.resume(run, data=FIXTURE / "data")
    assert load_checkpoint(run / "last.pt").epoch == 32 and len((run / "metrics.csv").read_text().splitlines()) == 33
    resumed = load_checkpoint(run / "last.pt").config
    assert (resumed.train.norm_momentum, resumed.train.ema_span, resumed.schedule.flips_off) == (0.1, 0, "0")
    detector.train(FIXTURE / "data", tmp_path / "again", run / "config.yaml", weights=run / "best.pt", epochs=1)


def test_the_config_file_of_a_format_1_run_repeats_its_recipe(tmp_path):
    file = FIXTURE / "run/config.yaml"
    config = load_config(file)
    assert config == load_checkpoint(FIXTURE / "run/last.pt").config
    assert (config.loss.p2_below, config.schedule.flips_off, config.augment.widen_thin) == (0, "0", False)
    assert load_config(put(tmp_path / "mine.yaml", f"extends: '{file}'")) == config


def test_the_state_of_a_plugins_loss_moves_with_it():
    content = torch.load(FIXTURE / "run/last.pt")
    content["training"]["step"]["criterion"] = {"box_loss.mean": torch.ones(1), "extra_modules.0.count": torch.ones(2)}
    step = migrate(content)["training"]["step"]
    wanted = {"head_loss.box_loss.mean": torch.ones(1), "extra_modules.0.count": torch.ones(2)}
    torch.testing.assert_close([step["criterion"], step["averaged_criterion"]], [wanted, wanted])
