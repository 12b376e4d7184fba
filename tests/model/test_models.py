import pytest
import torch

from detector import UserError
from detector.config import load_config
from detector.model import Detector
from detector.model.cost import stage_costs
from detector.training.freezing import freeze

DFL_CONSTANTS = 16  # Ultralytics counts these as parameters, and so do both papers.


def build(*names, classes=1, overrides=()):
    return Detector(load_config(names, overrides).model, classes)


def count(name, classes):
    return sum(own.numel() for own in build(name, classes=classes).parameters()) + DFL_CONSTANTS


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("yolov8n", 3_011_043),
        ("yolov8n-p2", 2_926_692),
        ("yolov8n-lawds-backbone", 2_732_835),
        ("yolov8n-lawds-neck", 2_959_331),
        ("yolov8n-lawds-all", 2_681_123),
        ("yolov8n-p2-lscsbd", 2_419_685),
        ("lsod-yolov8n", 2_141_477),
    ],
)
def test_parameter_counts_equal_those_in_the_lsod_paper(name, published):
    assert count(name, classes=1) == published


@pytest.mark.parametrize(
    ("name", "millions"), [("yolov8n-p2", 2.92), ("yolov8n-ghost", 2.91), ("enhanced-yolov8n", 2.90)]
)
def test_parameter_counts_are_near_the_rounded_ones_in_the_enhanced_paper(name, millions):
    assert count(name, classes=20) / 1e6 == pytest.approx(millions, abs=0.02)


@pytest.mark.parametrize(
    ("scale", "printed"), [("n", 3_157_200), ("s", 11_166_560), ("m", 25_902_640), ("l", 43_691_520), ("x", 68_229_648)]
)
def test_parameter_counts_equal_those_that_ultralytics_prints(scale, printed):
    assert count(f"yolov8{scale}", classes=80) == printed


def test_what_single_blocks_add_by_hand():
    plain = count("yolov8n", classes=20)
    gates = [2 * width * (width // 16) + 2 * 7 * 7 for width in (64, 128)]
    assert count("yolov8n-cbam", classes=20) - plain == sum(gates)
    offsets_and_masks, bias = 27 * (128 * 9 + 1), 128
    assert count("yolov8n-dcn", classes=20) - plain == 2 * (offsets_and_masks + bias)


def test_a_head_that_would_be_decoded_wrongly_is_refused():
    with pytest.raises(UserError, match="at least 2 bins"):
        build(overrides=["model.head.bins=1"])


@pytest.mark.parametrize("scale", "nmx")
def test_every_block_combines_at_any_scale(scale):
    model = build(f"yolov8{scale}", "enhanced-yolov8n", "lsod-yolov8n", "yolov8n-lawds-neck").eval()
    images = torch.rand(1, 3, 32, 96)
    assert {level: own.shape[2:] for level, own in model.features(images).items()} == {
        "p2": (8, 24), "p3": (4, 12), "p4": (2, 6), "p5": (1, 3)
    }  # fmt: skip
    assert model(images).class_logits.shape == (1, 255, 1)


@torch.inference_mode()
def test_costs_by_hand():
    costs, deformable = (stage_costs(build(name, classes=80), 640, 640) for name in ("yolov8n", "yolov8n-dcn"))
    assert costs["backbone.stem"]["gflops"] == pytest.approx(2 * 27 * 16 * 320 * 320 / 1e9)
    assert (
        costs.pop("total")["gflops"]
        == pytest.approx(sum(own["gflops"] for own in costs.values()))
        == pytest.approx(8.7, abs=0.05)
    )
    offsets, sampling = 2 * 9 * 128 * 27, 8 * 9 * 128
    extra = deformable["backbone.p5"]["gflops"] - costs["backbone.p5"]["gflops"]
    assert extra == pytest.approx(2 * 20 * 20 * (offsets + sampling) / 1e9)


def test_freezing_fixes_weights_and_statistics():
    model = build()
    freeze(model, ["backbone.stem", "neck.*.p4"])
    model(torch.rand(2, 3, 64, 64)).class_logits.sum().backward()
    assert model.backbone.stem.conv.weight.grad is None and not model.backbone.stem.norm.running_mean.any()
    assert model.neck.bottom_up.p4.down.conv.weight.grad is None and model.backbone.p2.down.conv.weight.grad.any()
    with pytest.raises(UserError, match="Did you mean 'backbone'"):
        freeze(model, ["backbon"])


@pytest.mark.parametrize(
    ("family", "trainable"),
    [
        ("yolo11", [2_624_064, 9_458_736, 20_114_672, 25_372_144, 56_966_160]),
        ("yolo26", [2_572_280, 10_009_784, 21_896_248, 26_299_704, 58_993_368]),
    ],
)
def test_the_newer_families_have_the_parameters_that_ultralytics_builds(family, trainable):
    with torch.device("meta"):
        assert [count(family + scale, classes=80) - DFL_CONSTANTS for scale in "nsmlx"] == trainable


def test_every_fills_what_a_stage_leaves_open():
    model = build(
        "yolo11n", "yolov8n-p2", overrides=["model.neck.every.attention=se", "model.neck.top_down.p3.attention=eca"]
    )
    attentions = [type(stage.attention).__name__ for stage in (*model.neck.top_down.values(), model.neck.bottom_up.p5)]
    assert (
        attentions == ["SE", "ECA", "SE", "SE"]
        and model.neck.top_down.p2.block.bottlenecks[0].first.conv.out_channels == 8
    )


def test_the_activation_goes_everywhere_but_into_linear_layers():
    model = build("yolo26n", overrides=["model.activation={type: leaky_relu, slope: 0.2}"])
    used = {str(layer.nonlinearity) for layer in model.modules() if hasattr(layer, "nonlinearity")}
    assert used == {"LeakyReLU(negative_slope=0.2)", "Identity()"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone.p3.up=dysample", "Unknown key 'model.backbone.p3.up'"),
        ("model.neck.top_down.p3.up={type: dysample, groups: 5}", "groups must divide the 128"),
        ("model.backbone.p3.block={type: c3k2, link: c3}", "Did you mean 'c3k'"),
        ("model.backbone.depths=[1]", "four whole numbers"),
        ("model.activation=rellu", "Did you mean 'relu'"),
    ],
)
def test_a_slot_that_is_filled_wrongly(override, message):
    with pytest.raises(UserError, match=message):
        build(overrides=[override])
