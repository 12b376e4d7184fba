"""New parts on trained weights. Epoch 0 of a run is the grafted model, before any training."""

import csv

import pytest
import torch

import detector
from detector.engine.checkpoint import load_checkpoint
from tests.helpers import put

PLUGIN = """
from torch import nn
from detector.model.neck import PAN
from detector.registry import register

@register("attention", "mixing")
class Mixing(nn.Sequential):
    def __init__(self, channels):
        super().__init__(nn.Conv2d(channels, channels, 1, bias=False), nn.BatchNorm2d(channels))

@register("attention", "third")
class Third(nn.Module):
    def forward(self, x):
        return x / 3

@register("attention", "twice")
class Twice(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * (self.gate(x.mean((2, 3), keepdim=True)) + self.gate(x.amax((2, 3), keepdim=True))).sigmoid()

@register("neck", "mixed_pan")
class MixedPAN(PAN):
    def __init__(self, channels, scale):
        super().__init__(channels, scale)
        self.last = nn.ModuleDict({level: Mixing(width) for level, width in channels.items()})

    def forward(self, features):
        return {level: self.last[level](input=x) for level, x in super().forward(features).items()}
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


def assert_same_outputs(*files):
    old, new = (load_checkpoint(file).build_model() for file in files)
    images = torch.rand(2, 3, 96, 128, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(new(images)[:2], old(images)[:2], atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    "change",
    [
        "model.backbone.every.block=c2f_dcn",
        *(f"model.neck.every.attention={name}" for name in ("cbam", "se", "eca", "coordinate")),
    ],
)
def test_a_neutral_part_changes_no_output(trained, tmp_path, change):
    start_of(trained, tmp_path / "run", change)
    new = tmp_path / "run/best.pt"
    assert len(load_checkpoint(new).weights) > len(load_checkpoint(trained[0]).weights)
    assert_same_outputs(trained[0], new)


def test_a_part_with_no_tensor_is_made_up_for(trained, plugins, tmp_path):
    start_of(trained, tmp_path / "run", "model.backbone.every.attention=third", plugins=plugins)
    assert_same_outputs(trained[0], tmp_path / "run/best.pt")


def test_a_part_that_is_taken_out_is_made_up_for(trained, tmp_path):
    start_of(trained, tmp_path / "with", "model.backbone.every.attention=cbam")
    start_of((tmp_path / "with/best.pt", trained[1]), tmp_path / "without", "model.backbone.every=null")
    assert load_checkpoint(tmp_path / "without/best.pt").weights.keys() == load_checkpoint(trained[0]).weights.keys()
    assert_same_outputs(trained[0], tmp_path / "without/best.pt")


def test_a_trained_layer_that_is_called_twice_is_left_as_it_is(trained, plugins, tmp_path):
    start_of(trained, tmp_path / "first", "model.neck.every.attention=twice", "finetune.fit_steps=0", plugins=plugins)
    start_of((tmp_path / "first/best.pt", trained[1]), tmp_path / "second", "model.backbone.p3.attention=se")
    assert_same_outputs(tmp_path / "first/best.pt", tmp_path / "second/best.pt")


def test_trained_kernels_are_not_scaled_to_a_new_layers_noise(trained, tmp_path):
    start_of(trained, tmp_path / "run", "model.backbone.p3.down=ghost_conv", "finetune.fit_steps=1")
    name = "backbone.p3.block.bottlenecks.0.first.conv.weight"
    old, new = (load_checkpoint(file).weights[name] for file in (trained[0], tmp_path / "run/best.pt"))
    assert (new - old).norm() < 0.05 * old.norm()


def test_a_finer_level_leaves_the_box_branches_their_width(trained, tmp_path):
    scratch = ["model.head=distances", "model.scale.width=0.5", "model.scale.max_channels=256"]
    detector.train(trained[1], tmp_path / "wide", overrides=scratch, epochs=1, imgsz=32)
    wide = tmp_path / "wide/best.pt"
    start_of((wide, trained[1]), tmp_path / "run", "model.levels=[p2,p3,p4,p5]", "finetune.fit_steps=0")
    old, new = (load_checkpoint(file).weights["head.p4.box.2.weight"] for file in (wide, tmp_path / "run/best.pt"))
    assert old.shape[1] == 32 and torch.equal(old, new)


@pytest.mark.parametrize(
    "change",
    [
        "model.levels=[p2,p3,p4,p5]",
        "model.neck.top_down.p3.attention=mixing",
        "model.neck=mixed_pan",
        pytest.param("model.backbone.p3.down=lawds", marks=pytest.mark.slow),
        pytest.param("model.head={type: shared_conv, width: 32, bins: 8}", marks=pytest.mark.slow),
    ],
)
def test_a_fitted_part_keeps_what_an_unfitted_one_loses(trained, before, plugins, tmp_path, change):
    fitted = start_of(trained, tmp_path / "fitted", change, "finetune.fit_steps=100", plugins=plugins)
    plain = start_of(trained, tmp_path / "plain", change, "finetune.fit_steps=0", plugins=plugins)
    assert fitted > before - 0.1 and plain < before - 0.3


@pytest.mark.slow
def test_deformable_blocks_that_are_swapped_back_keep_what_the_weights_know(trained, before, tmp_path):
    start_of(trained, tmp_path / "with", "model.backbone.every.block=c2f_dcn", "model.neck.every.block=c2f_dcn")
    deformable, back = (tmp_path / "with/best.pt", trained[1]), ["model.backbone.every=null", "model.neck.every=null"]
    fitted = start_of(deformable, tmp_path / "fitted", *back, "finetune.fit_steps=100")
    plain = start_of(deformable, tmp_path / "plain", *back, "finetune.fit_steps=0")
    assert fitted > before - 0.1 and plain < before - 0.3


def shares_of(trained, out, *overrides):
    start_of(trained, out, *overrides, "finetune.fit_steps=3")
    return load_checkpoint(out / "last.pt").training["carried"][0]


def test_a_fitted_head_learns_a_new_class_at_the_full_rate(trained, tmp_path):
    shares = shares_of(trained, tmp_path, "model.head=shared_conv", "finetune.classes.square=null")
    assert shares["head.classes.weight"].tolist() == pytest.approx([0.1, 1, 0.1]) and shares["head.box.weight"] == 0.1


def test_a_fitted_head_is_not_held_back_when_most_boxes_are_of_new_classes(trained, tmp_path):
    new = ["finetune.classes.square=null", "finetune.classes.circle=null"]
    shares = shares_of(trained, tmp_path, "model.head=shared_conv", *new)
    assert "backbone.stem.conv.weight" in shares and not any(name.startswith("head.") for name in shares)


def test_a_head_with_no_nms_starts_afresh(trained, tmp_path):
    shares = shares_of(trained, tmp_path, "model.head=dual")
    assert "backbone.stem.conv.weight" in shares and not any(name.startswith("head.one.") for name in shares)
