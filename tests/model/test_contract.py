"""What every registered piece of a model must do. A new piece is tested here by being registered."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from detector.config import load_config
from detector.deploy import exporters
from detector.deploy.exportable import Exportable
from detector.engine.fast import fusing
from detector.engine.fast.packed import for_inference
from detector.engine.info import ModelInfo
from detector.engine.runtimes import open_exported
from detector.model import Detector
from detector.registry import PIECES, load_plugins
from tests.helpers import ROOT, TINY

load_plugins(ROOT / "examples" / name for name in ("my_block.py", "direct_head.py", "one_to_one_head.py"))

SLOTS = {slot: f"model.backbone.p4.{slot}" for slot in ("down", "block", "attention")}
SLOTS |= {slot: f"model.neck.top_down.p3.{slot}" for slot in ("up", "join")} | {"sppf": "model.backbone.sppf"}
SLOTS |= {part: f"model.{part}" for part in ("activation", "backbone", "neck", "head")}
OPTIONS = {"timm": ["model.backbone.name=test_resnet"]}
every_piece = pytest.mark.parametrize("piece", [(kind, name) for kind in SLOTS for name in PIECES[kind]], ids="-".join)


def build(piece):
    kind, name = piece
    if name == "timm":
        pytest.importorskip("timm")
    overrides = [*TINY, "model.levels=[p3,p4]", f"{SLOTS[kind]}={name}", *OPTIONS.get(name, [])]
    model = Detector(load_config([], overrides).model, 3)
    with torch.no_grad():  # no zero-initialised layer or untouched batch norm may hide a fault
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        for _ in range(3):
            model(torch.rand(2, 3, 64, 64))
    return model


@every_piece
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_shapes_and_a_gradient_for_every_parameter(piece, precision):
    model = build(piece)
    with torch.autocast("cpu", enabled=precision == torch.bfloat16):
        predictions = model(torch.rand(3, 3, 32, 96))
    points = 4 * 12 + 2 * 6
    boxes, scores = model.decode(predictions)
    assert (boxes.shape, scores.shape) == ((3, points, 4), (3, points, 3)) and boxes.dtype == torch.float32
    branch = getattr(predictions, "one", predictions)
    assert branch.points[13].tolist() == [12, 12] and branch.strides[-1] == 16
    sum(output.float().square().mean() for output in tree_leaves(predictions)).backward()
    assert [name for name, own in model.named_parameters() if own.grad is None or not own.grad.isfinite().all()] == []


@every_piece
def test_fusing_changes_nothing(piece, packing):
    model, images = build(piece).eval(), torch.rand(1, 3, 64, 32)
    fused = fusing.fused(model)
    packed = for_inference(model, torch.device("cpu"))
    torch.testing.assert_close(packed.detect(images), model.decode(model(images)), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(fused.detect(images), model.decode(model(images)), atol=1e-3, rtol=1e-4)
    assert not any(
        isinstance(module, torch.nn.BatchNorm2d) for module in (*fused.neck.modules(), *fused.head.modules())
    )


@pytest.mark.slow
@every_piece
def test_it_compiles_as_one_graph(piece):
    torch.compiler.reset()
    model, images = build(piece), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


@pytest.mark.slow
@every_piece
def test_it_exports_to_standard_onnx(piece, tmp_path):
    onnx = pytest.importorskip("onnx")
    model, info, path = build(piece), ModelInfo(["a", "b", "c"], [64, 64]), tmp_path / "model.onnx"
    exporters.write_onnx(exporters.trace(Exportable(fusing.fused(model)), info), info, path)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    batches = [torch.randint(256, shape, dtype=torch.uint8) for shape in ((3, 32, 128, 3), (1, 96, 64, 3))]
    assert exporters.verify(open_exported(path, "cpu"), Exportable(model), batches, half=False) < 0.01
