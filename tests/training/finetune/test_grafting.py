"""New parts on trained weights. Epoch 0 of a run is the grafted model, before any training."""

import csv

import pytest
import torch

import detector
from detector.engine.checkpoint import load_checkpoint
from tests.helpers import put

PLUGIN = """
from torch import nn
from detector.registry import register

@register("attention", "mixing")
class Mixing(nn.Sequential):
    def __init__(self, channels):
        super().__init__(nn.Conv2d(channels, channels, 1, bias=False), nn.BatchNorm2d(channels))
"""


@pytest.fixture(scope="module")
def before(trained):
    return detector.evaluate(trained[1], weights=trained[0])["map50"]


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    return [put(tmp_path_factory.mktemp("plugins") / "mixing.py", PLUGIN)]


def start_of(trained, out, *overrides, **options):
    """The run stops as soon as its start has been saved."""

    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("detector.training.run.draw_first_batch", stop)
        detector.train(trained[1], out, weights=trained[0], overrides=[*overrides, "finetune.rate=0.1"], **options)
    with open(out / "metrics.csv") as file:
        return float(next(csv.DictReader(file))["val/map50"])


@pytest.mark.parametrize(
    "change",
    [
        "model.backbone.every.block=c2f_dcn",
        *(f"model.neck.every.attention={name}" for name in ("cbam", "se", "eca", "coordinate")),
    ],
)
def test_a_neutral_part_changes_no_output(trained, tmp_path, change):
    start_of(trained, tmp_path / "run", change)
    old, new = (load_checkpoint(file).build_model() for file in (trained[0], tmp_path / "run/best.pt"))
    images = torch.rand(2, 3, 96, 128, generator=torch.Generator().manual_seed(0))
    assert len(new.state_dict()) > len(old.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(new(images)[:2], old(images)[:2], atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    "change",
    [
        "model.levels=[p2,p3,p4,p5]",
        "model.neck.top_down.p3.attention=mixing",
        pytest.param("model.backbone.p3.down=lawds", marks=pytest.mark.slow),
        pytest.param("model.head={type: shared_conv, width: 32, bins: 8}", marks=pytest.mark.slow),
    ],
)
def test_a_fitted_part_keeps_what_an_unfitted_one_loses(trained, before, plugins, tmp_path, change):
    fitted = start_of(trained, tmp_path / "fitted", change, "finetune.fit_steps=100", plugins=plugins)
    plain = start_of(trained, tmp_path / "plain", change, "finetune.fit_steps=0")
    assert fitted > before - 0.1 and plain < before - 0.3


def shares_of(trained, out, *overrides):
    start_of(trained, out, *overrides, "finetune.fit_steps=3")
    return load_checkpoint(out / "last.pt").training["carried"][0]


def test_a_fitted_head_learns_a_new_class_at_the_full_rate(trained, tmp_path):
    shares = shares_of(trained, tmp_path, "model.head=shared_conv", "finetune.classes.square=null")
    assert shares["head.classes.weight"].tolist() == pytest.approx([0.1, 1, 0.1]) and shares["head.box.weight"] == 0.1


def test_a_head_with_no_nms_starts_afresh(trained, tmp_path):
    shares = shares_of(trained, tmp_path, "model.head=dual")
    assert "backbone.stem.conv.weight" in shares and not any(name.startswith("head.one.") for name in shares)
