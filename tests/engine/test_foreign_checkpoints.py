"""Other people's checkpoints. The look-alikes here have the attributes of the peer's pickles, and their own forward."""

import os
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import detector
from detector.config import load_config
from detector.deploy.exportable import Exportable
from detector.engine.checkpoint import load_checkpoint
from detector.engine.checkpoint.sizes import find_scale
from detector.engine.fast.packed import for_inference
from detector.model import Detector
from detector.model.backbone import CSPBackbone
from detector.schema import Scale
from tests.peer import needs_peer, run_peer_script

IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


class Conv(nn.Module):
    def __init__(self, inputs, outputs, kernel=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3, momentum=1.0)
        self.act = nn.SiLU()
        nn.init.uniform_(self.bn.weight, 0.3, 0.6)
        nn.init.normal_(self.bn.bias, std=0.5)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def forward_fuse(self, x):
        return self.act(self.conv(x))


class Bottleneck(nn.Module):
    def __init__(self, width, add):
        super().__init__()
        self.cv1, self.cv2, self.add = Conv(width, width, 3), Conv(width, width, 3), add

    def forward(self, x):
        return self.cv2(self.cv1(x)) + self.add * x


class C2f(nn.Module):
    def __init__(self, inputs, outputs, depth, add):
        super().__init__()
        self.cv1, self.cv2 = Conv(inputs, outputs), Conv((2 + depth) * outputs // 2, outputs)
        self.m = nn.ModuleList(Bottleneck(outputs // 2, add) for _ in range(depth))

    def forward(self, x):
        joined = self.cv1(x)
        half = joined.shape[1] // 2
        for bottleneck in self.m:
            joined = torch.cat([joined, bottleneck(joined[:, -half:])], 1)
        return self.cv2(joined)


class SPPF(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cv1, self.cv2, self.m = Conv(width, width // 2), Conv(2 * width, width), nn.MaxPool2d(5, 1, 2)

    def forward(self, x):
        x = self.cv1(x)
        return self.cv2(torch.cat([F.max_pool2d(x, side, 1, side // 2) for side in (1, 5, 9, 13)], 1))


class Concat(nn.Module):
    def forward(self, maps):
        return torch.cat(maps, 1)


class Detect(nn.Module):
    def __init__(self, widths, classes, class_width, box_width, bins):
        super().__init__()
        for name, hidden, outputs in (("cv2", box_width, 4 * bins), ("cv3", class_width, classes)):
            branches = [
                [Conv(own, hidden, 3), Conv(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1)] for own in widths
            ]
            self.add_module(name, nn.ModuleList(nn.Sequential(*layers) for layers in branches))

    def forward(self, maps):
        """The logits of all points: (B, 4R + K, A)."""
        levels = zip(maps, self.cv2, self.cv3, strict=True)
        return torch.cat([torch.cat([box(x), classes(x)], 1).flatten(2) for x, box, classes in levels], 2)


class DetectionModel(nn.Module):
    def __init__(self, widths=(8, 16, 32, 64, 64), depths=(1, 2), class_width=32, box_width=64, bins=16):
        super().__init__()
        self.names, self.yaml = {0: "circle", 1: "square", 2: "triangle"}, {"yaml_file": "mine.yaml"}
        (c1, c2, c3, c4, c5), (few, many) = widths, depths
        layers = [Conv(3, c1, 3, 2)]
        for inputs, outputs, depth in ((c1, c2, few), (c2, c3, many), (c3, c4, many), (c4, c5, few)):
            layers += [Conv(inputs, outputs, 3, 2), C2f(outputs, outputs, depth, True)]
        layers += [SPPF(c5)]
        layers += [nn.Upsample(scale_factor=2), Concat(), C2f(c5 + c4, c4, few, False)]
        layers += [nn.Upsample(scale_factor=2), Concat(), C2f(c4 + c3, c3, few, False)]
        layers += [Conv(c3, c3, 3, 2), Concat(), C2f(c3 + c4, c4, few, False)]
        layers += [Conv(c4, c4, 3, 2), Concat(), C2f(c4 + c5, c5, few, False)]
        layers += [Detect((c3, c4, c5), 3, class_width, box_width, bins)]
        sources = {11: [-1, 6], 14: [-1, 4], 17: [-1, 12], 20: [-1, 9], 22: [15, 18, 21]}
        for index, layer in enumerate(layers):
            layer.f = sources.get(index, -1)
        self.model = nn.Sequential(*layers)

    def forward(self, x):
        outputs = []
        for layer in self.model:
            outputs.append(x := layer(x if layer.f == -1 else [outputs[index] for index in layer.f]))
        return x


def _load_type(name):
    raise AssertionError("A function that the file names was run.")


class DilledType:
    """dill writes `set(...)` as `_load_type("set")(...)`."""

    def __call__(self, *_):
        pass

    def __reduce__(self):
        return _load_type, ("set",)


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def save(tmp_path):
    """Pickle a look-alike as if its classes were those of `module`, which cannot be imported afterwards."""

    def write(model, module="ultralytics.nn.made_up", kinds=(), **content):
        homes = dict.fromkeys((Conv, Bottleneck, C2f, SPPF, Concat, Detect, DetectionModel, *kinds), module)
        with pytest.MonkeyPatch.context() as patch:
            for name in (module, module.partition(".")[0], "dill", "dill._dill"):
                patch.setitem(sys.modules, name, types.ModuleType(name))
            for thing, home in (homes | {_load_type: "dill._dill"}).items():
                patch.setattr(thing, "__module__", home)
                setattr(sys.modules[home], thing.__name__, thing)
            torch.save({"model": model, "train_args": {"imgsz": 64}, **content}, tmp_path / "theirs.pt")
        return tmp_path / "theirs.pt"

    return write


def look_alike(linear=False, fused=False, **sizes):
    model = DetectionModel(**sizes)
    if linear:
        model.model[9].cv1.act = nn.Identity()
    with torch.no_grad():
        model(IMAGES)  # The norms take these statistics, so that every layer has a say in the output.
    model.eval()
    for layer in list(model.modules()):
        if fused and isinstance(layer, Conv):
            layer.conv, layer.forward = fuse_conv_bn_eval(layer.conv, layer.bn), layer.forward_fuse
            del layer.bn
    return model


@torch.no_grad()
def assert_same_logits(ours, theirs):
    predictions = ours(IMAGES)
    logits = torch.cat([predictions.box_logits.flatten(2), predictions.class_logits], 2).transpose(1, 2)
    torch.testing.assert_close(logits, theirs(IMAGES), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"linear": True},
        {"fused": True},
        {"linear": True, "fused": True},
        {"class_width": 80},
        {"bins": 8, "box_width": 24},
        {"widths": (16, 24, 40, 80, 160), "depths": (2, 3)},
    ],
    ids=str,
)
def test_a_file_computes_what_its_own_layers_do(save, options):
    theirs = look_alike(**options)
    ours = load_checkpoint(save(theirs)).build_model()
    assert_same_logits(ours, theirs)
    fast = for_inference(ours, torch.device("cpu"))
    assert_same_logits(fast, theirs)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.modules())


def test_the_usual_model_gets_the_usual_config(save, caplog):
    checkpoint = load_checkpoint(save(look_alike(widths=(16, 32, 64, 128, 256), class_width=64)))
    assert checkpoint.config.model == load_config(["yolov8n"]).model
    assert not caplog.records


@pytest.mark.parametrize("depth", [0.1, 0.33, 0.42, 0.5, 0.67, 0.8, 1.17])
@pytest.mark.parametrize(("width", "max_channels"), [(0.05, 1024), (0.17, 1024), (0.33, 600), (1.1, 200)])
def test_any_scale_is_found(depth, width, max_channels):
    def tensors(scale):
        with torch.device("meta"):
            return CSPBackbone(scale, ["p5"]).state_dict(prefix="backbone.")

    wanted = tensors(Scale(depth, width, max_channels))
    found = tensors(find_scale(wanted))
    assert {name: own.shape for name, own in found.items()} == {name: own.shape for name, own in wanted.items()}


def test_a_file_that_dill_wrote(save):
    theirs = look_alike()
    theirs.model[0].dilled = Call(DilledType(), [])
    assert_same_logits(load_checkpoint(save(theirs)).build_model(), theirs)


def test_nothing_is_run_by_way_of_dill_or_getattr(save, tmp_path):
    theirs, target = look_alike(), tmp_path / "ran"
    load_checkpoint(save(theirs, extra=Call(eval, f"open({str(target)!r}, 'w')"), method=Call(getattr, "", "join")))
    with pytest.raises(detector.UserError):
        load_checkpoint(save(theirs, extra=Call(DilledType(), Call(os.mkdir, str(target)))))
    assert not target.exists()


def test_another_config_keeps_the_files_linear_sppf(save, few_shapes, tmp_path):
    detector.train(
        few_shapes, tmp_path / "run", "yolov8n-p2", weights=save(look_alike(linear=True)), epochs=1, imgsz=64
    )
    assert load_checkpoint(tmp_path / "run/last.pt").config.model.backbone["sppf"]["linear"]


@pytest.mark.parametrize(
    ("path", "attribute", "value", "message"),
    [
        ("9.cv2", "act", nn.Identity(), "backbone.sppf.merge"),
        ("9.cv1", "act", nn.ReLU(), "backbone.sppf.reduce"),
        ("9.m", "kernel_size", 3, "backbone.sppf"),
        ("3.conv", "stride", (1, 1), "backbone.p3.down.conv"),
        ("0.bn", "eps", 1e-5, "backbone.stem.norm"),
        ("12.m.0", "add", True, "neck.top_down.p4.block"),
        ("17", "f", [-1, 6], "layer 17"),
        ("10", "mode", "bilinear", "layer 10"),
        ("22", "one2one", nn.Conv2d(1, 1, 1), "head.one2one"),
        ("22", "cv3", None, "another kind"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(save, path, attribute, value, message):
    theirs = DetectionModel()
    setattr(theirs.model.get_submodule(path), attribute, value)
    with pytest.raises(detector.UserError, match=rf"mine\.yaml.*{message}.*Only YOLOv8"):
        load_checkpoint(save(theirs))


@pytest.mark.parametrize("module", ["models.yolo", "yolov5.models.yolo"])
def test_yolov5_is_named(save, module):
    with pytest.raises(detector.UserError, match=r"YOLOv5.*Only YOLOv8"):
        load_checkpoint(save(DetectionModel(), module))


@pytest.mark.parametrize("fused", [False, True])
def test_fine_tuning_keeps_the_files_model(save, few_shapes, tmp_path, fused):
    theirs = look_alike(linear=True, fused=fused, class_width=80)
    overrides = ["finetune.rate=0", "finetune.keep_statistics=true"]
    detector.train(few_shapes, tmp_path / "run", weights=save(theirs), overrides=overrides, epochs=1, device="cpu")
    assert_same_logits(load_checkpoint(tmp_path / "run/last.pt").build_model(), theirs)


@pytest.mark.slow
def test_a_linear_sppf_exports(save, tmp_path):
    """An export checks itself against the unfused model."""
    detector.export(save(look_alike(linear=True)), tmp_path / "model.onnx", fixed=True)


PEER_SAVES = """
import torch, yaml
from ultralytics import YOLO

images, trained = torch.load("images.pt"), YOLO(sys.argv[1])
description = dict(trained.model.yaml, nc=3, scale="n", scales={"n": [0.5, 0.17, 768]})
yaml.safe_dump(description, open("yolov8n-scaled.yaml", "w"))
for name, source in (("scaled", "yolov8n-scaled.yaml"), ("p2", "yolov8n-p2.yaml")):
    model = YOLO(source)
    with torch.no_grad():
        for _ in range(30):  # The norms' statistics settle, so that the output depends on every layer.
            model.model.train()(images)
    model.save(f"{name}.pt")
trained.fuse()
trained.save("fused.pt")
for name in ("scaled", "p2", "fused"):
    torch.save(YOLO(f"{name}.pt").model.float().eval()(images)[0].detach(), f"{name}.output")
print(json.dumps(["scaled", "p2", "fused"]))
"""


@pytest.mark.slow
@needs_peer
def test_the_peers_own_files(real_data, tmp_path):
    torch.save(IMAGES, tmp_path / "images.pt")
    for name in run_peer_script(PEER_SAVES, tmp_path, real_data / "weights/ultralytics-yolov8n-coco.pt"):
        ours = Exportable(load_checkpoint(tmp_path / f"{name}.pt").build_model())(IMAGES)[0]
        theirs = torch.load(tmp_path / f"{name}.output")
        for part in (slice(0, 4), slice(4, None)):  # boxes, then scores
            assert (ours - theirs)[:, part].abs().max() < 1e-4 * theirs[:, part].abs().max()


PEER_SAVES_NEWER = """
import torch
from ultralytics import YOLO

def raw(name):
    with torch.no_grad():
        output = YOLO(f"{name}.pt").model.float().eval()(images)[1]
    branches = [output[key] for key in ("one2many", "one2one") if output.get(key)] or [output]
    torch.save([torch.cat([own["boxes"], own["scores"]], 1) for own in branches], f"{name}.output")

images, counts = torch.load("images.pt"), {}
for name in ("yolo11n", "yolo11m", "yolo26n", "yolo26l", "yolo26n-p2"):
    model = YOLO(f"{name}.yaml")
    counts[name] = sum(own.numel() for own in model.model.parameters() if own.requires_grad)
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # Every layer gets a say, and rounding is not blown up.
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.3, 0.6)
            torch.nn.init.normal_(module.bias, std=0.5)
    with torch.no_grad():
        model.model.train()(images)
    model.save(f"{name}.pt")
    raw(name)
print(json.dumps(counts))
"""


@pytest.mark.slow
@needs_peer
@torch.no_grad()
def test_the_peers_yolo11_and_yolo26(tmp_path):
    torch.save(IMAGES, tmp_path / "images.pt")
    for name, parameters in run_peer_script(PEER_SAVES_NEWER, tmp_path).items():
        model = load_checkpoint(tmp_path / f"{name}.pt").build_model()
        assert sum(map(torch.numel, model.parameters())) == parameters
        branches = model(IMAGES) if "26" in name else [model(IMAGES)]
        for ours, theirs in zip(branches, torch.load(tmp_path / f"{name}.output"), strict=True):
            logits = torch.cat([ours.box_logits.flatten(2), ours.class_logits], 2).transpose(1, 2)
            torch.testing.assert_close(logits, theirs, rtol=0, atol=1e-4)


THEIR_NAMES = {"norm": "bn", "nonlinearity": "act", "first": "cv1", "second": "cv2", "split": "cv1", "reduce": "cv1"}
THEIR_NAMES |= {"main": "cv1", "bypass": "cv2", "bottlenecks": "m", "blocks": "m", "attention": "attn"}
THEIR_NAMES |= {"feed_forward": "ffn", "project": "proj", "position": "pe"}
THEIR_KINDS = {"C2f": "C3k2", "SelfAttention": "Attention"}


def as_theirs(ours, kinds):
    """One of our modules under the peer's names. It cannot run, so this checks the reading and not the arithmetic."""
    kind = type(ours).__name__
    if kind in ("SiLU", "Identity", "Conv2d", "BatchNorm2d"):
        return nn.SiLU() if kind == "SiLU" else ours
    kind = THEIR_KINDS.get(kind, kind)
    theirs = kinds.setdefault(kind, type(kind, (nn.Module,), {}))()
    theirs.add, theirs.num_heads = getattr(ours, "residual", True), getattr(ours, "heads", 0)
    for name, child in ours.named_children():
        merge = "cv3" if kind == "C3k" else "cv2"
        theirs._modules[(THEIR_NAMES | {"merge": merge}).get(name, name)] = as_theirs(child, kinds)
    if kind == "SPPF":
        theirs.m = nn.MaxPool2d(5, 1, 2)
    return theirs


@pytest.mark.parametrize(
    ("name", "dropped"),
    [("yolo11n", ""), ("yolo11l", ""), ("yolo26n", ""), ("yolo26l", ""), ("yolo26n", "one2one_"), ("yolo26n", "cv")],
)
@torch.no_grad()
def test_the_newer_families_are_read_from_their_layers(save, name, dropped):
    ours, kinds = Detector(load_config([name], ["model.scale.width=0.125"]).model, 3).eval(), {}
    backbone, down, up = ours.backbone, ours.neck.top_down, ours.neck.bottom_up
    stages = [backbone.p2, backbone.p3, backbone.p4, backbone.p5]
    layers = [backbone.stem, *(own for stage in stages for own in (stage.down, stage.block)), backbone.sppf]
    layers += [backbone.attention, *(own for stage in down.values() for own in (stage.up, stage.join, stage.block))]
    layers += [own for stage in up.values() for own in (stage.down, stage.join, stage.block)]
    layers = [own if isinstance(own, nn.Upsample) else as_theirs(own, kinds) for own in layers]
    layers.append(head := as_theirs(type("Detect", (nn.Module,), {})(), kinds))
    for prefix, branches in {"": ours.head, "one2one_": getattr(ours.head, "one", None)}.items():
        for key, part in (("cv2", "box"), ("cv3", "classes")) if branches else ():
            by_level = (getattr(branches[level], part) for level in ours.levels)
            outputs = [[*own[:2], nn.Conv2d(own[2].in_channels, own[2].out_channels, 1)] for own in by_level]
            for level, own in zip(ours.levels, outputs, strict=True):
                own[2].load_state_dict(getattr(branches[level], part)[2].state_dict())
            if not dropped or not (prefix + key).startswith(dropped):
                head.add_module(prefix + key, as_theirs(nn.ModuleList(nn.Sequential(*own) for own in outputs), kinds))
    for index, layer in enumerate(layers):
        layer.f = {12: [-1, 6], 15: [-1, 4], 18: [-1, 13], 21: [-1, 10], 23: [16, 19, 22]}.get(index, -1)
    theirs = DetectionModel()
    theirs.model = nn.Sequential(*layers)

    read = load_checkpoint(save(theirs, kinds=kinds.values())).build_model()
    expected = ours.head.one.decode(ours(IMAGES).many) if dropped == "one2one_" else ours.detect(IMAGES)
    torch.testing.assert_close(read.detect(IMAGES), expected, rtol=0, atol=0)
    assert read.needs_nms == (name.startswith("yolo11") or dropped == "one2one_")
