"""Turning an Ultralytics YOLOv8, YOLO11 or YOLO26 checkpoint into one of ours, without that package.

Releases build the same model in different ways, and each runs a file as it was saved. So all is read from the
file's own layers, and nothing from the release or the config that it names.
"""

import math
import re
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detector.blocks import SPPF, Bottleneck, Conv
from detector.blocks.psa import PSABlock, SelfAttention
from detector.config import load_config, merge
from detector.engine.checkpoint.layers import Different, Parts, find_parts
from detector.engine.checkpoint.sizes import block_depth, find_scale, head_options
from detector.engine.checkpoint.stand_ins import StandIn, load_with_stand_ins
from detector.errors import BadFile, UserError, abridge
from detector.files import PathLike
from detector.model import Detector
from detector.model.backbone import BASE_DEPTHS
from detector.model.stage import level_width, scaled_depth
from detector.schema import MAX_IMGSZ, SIZE_STEP, Config, Scale
from detector.text import one_line

_LIMIT = "Only YOLOv8, YOLO11 and YOLO26 detection models, with or without P2, can be loaded."
LINEAR_SPPF = {"type": "sppf", "linear": True}
_RELEASES = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
_C3K2_DEPTHS = [3, 3, 3, 3]
_LINKS = {"Bottleneck": "bottleneck", "C3k": "c3k", "Sequential": "attention"}


def where_to_get(path: PathLike) -> str:
    """The rest of a message about a missing file, if it has the name of one that Ultralytics downloads by itself."""
    name = Path(path).name
    if not re.fullmatch(r"yolo(v8|11|26)[nsmlx]\.pt", name):
        return ""
    return (
        f". Nothing is downloaded unless you ask. Ultralytics publishes it, under the AGPL, at {_RELEASES}/{name}\n"
        f"Save it here, or give `train` that address as --weights. To train from scratch, use --config {name[:-3]}."
    )


def refuse_relatives(path: PathLike, named: list[str]) -> None:
    """Name the files of YOLOv5 and its forks, which are often taken for YOLOv8's. `named` are the pickle's globals."""
    if any(re.fullmatch(r"(yolov\d+\.)?models\.(yolo|common)\.\w+", name) for name in named):
        raise BadFile(path, f"holds a model of YOLOv5, or of a relative such as YOLOv7 or YOLOv9. {_LIMIT}")


def convert(path: PathLike, data: bytes, named: list[str]) -> tuple[Config, list[str], dict[str, Tensor]]:
    """The config, class names and weights of the file whose pickle names the globals `named`."""
    try:
        content = load_with_stand_ins(data, named)
        model = content.get("ema") or content["model"]
        layers = list(model.fields["_modules"]["model"].fields["_modules"].values())
        classes = [str(model.fields["names"][index]) for index in range(len(model.fields["names"]))]
        described = one_line(str((model.fields.get("yaml") or {}).get("yaml_file") or model.kind))
        imgsz = (content.get("train_args") or {}).get("imgsz")
        config, weights = _read_model(layers, len(classes))
    except Different as error:
        how = str(error) or f"layers: {abridge(dict.fromkeys(type(layer).__name__ for layer in layers), 20)}"
        raise BadFile(path, f"holds {described} ({how}). {_LIMIT}") from None
    except (AttributeError, LookupError, TypeError) as error:
        raise BadFile(path, "an Ultralytics file, but it holds no model that can be read") from error
    if isinstance(imgsz, int) and 0 < imgsz <= MAX_IMGSZ:
        config.train.imgsz = math.ceil(imgsz / SIZE_STEP) * SIZE_STEP
    return config, classes, weights


def _read_model(layers: list[StandIn], classes: int) -> tuple[Config, dict[str, Tensor]]:
    """The config and weights of our model that computes the same."""
    levels, parts = find_parts(layers)
    # Fusing may have dropped YOLO26's one-to-many branch. The other one stands in for it, should training go on.
    for path in [path for path in parts if path.startswith("head.one.") and "head.p5.box" not in parts]:
        parts[path.replace("head.one.", "head.")] = parts[path]
    weights = _tensors(parts)
    try:
        config, model = _build_like(parts, weights, levels, classes)
    except (KeyError, UserError):  # A tensor is missing, or our model refuses its size.
        raise Different("its backbone or head is of another kind") from None
    _restore_norms(weights, model)
    _check_shapes(weights, model)
    for path, ours in model.named_modules():
        if not _has_same_settings(ours, path, parts):
            raise Different(f"with other settings at {path}")
    return config, weights


def _tensors(parts: Parts) -> dict[str, Tensor]:
    weights = {}
    for path, part in parts.items():
        for name, tensor in {**part.fields.get("_parameters", {}), **part.fields.get("_buffers", {})}.items():
            if tensor is not None:
                weights[f"{path}.{name}"] = tensor.detach().float() if tensor.is_floating_point() else tensor
    return weights


def _build_like(parts: Parts, weights: dict[str, Tensor], levels: list[str], classes: int) -> tuple[Config, Detector]:
    """Our model of the file's sizes. Its config has options only where the file departs from the usual YOLOv8."""
    has_c3k2 = "backbone.attention" in parts
    scale = find_scale(weights, _C3K2_DEPTHS if has_c3k2 else BASE_DEPTHS)
    if scale is None or not classes:
        raise Different("its widths and depths follow no one scale" if classes else "it has no classes")
    sizes = head_options(weights, levels[0])
    options: dict[str, Any] = {"scale": asdict(scale), "levels": levels, "head": _head(parts, sizes.pop("bins"))}
    if has_c3k2:
        options |= _c3k2_stages(parts, weights, scale)
    sppf: dict[str, Any] = {}
    if parts["backbone.sppf.reduce.nonlinearity"].kind == "Identity":
        sppf |= LINEAR_SPPF
    if parts["backbone.sppf"].fields.get("add"):
        sppf |= {"type": "sppf", "residual": True}
    if sppf:
        options = merge(options, {"backbone": {"sppf": sppf}})
    config = load_config(defaults={"model": options})
    with torch.random.fork_rng([]):
        model = Detector(config.model, classes)
        # A head that was fine-tuned to a few classes may keep the widths that it had for many.
        if not sizes.items() <= head_options(model.state_dict(), levels[0]).items():
            config.model.head |= sizes
            model = Detector(config.model, classes)
    return config, model


def _head(parts: Parts, bins: int) -> dict[str, Any]:
    if bins == 1:
        return {"type": "dual" if "head.one.p5.box" in parts else "distances"}
    head: dict[str, Any] = {"type": "decoupled"} if bins == 16 else {"type": "decoupled", "bins": bins}
    return head | {"depthwise": True} if parts["head.p5.classes.0"].kind == "Sequential" else head


def _c3k2_stages(parts: Parts, weights: dict[str, Tensor], scale: Scale) -> dict[str, Any]:
    """The config of YOLO11's or YOLO26's backbone and neck, with each block as the file has it."""
    blocks = {path: _c3k2(path, parts, weights, scale) for path, part in parts.items() if part.kind == "C3k2"}
    stages: dict[str, Any] = {
        "backbone": {"every": {"block": blocks["backbone.p4.block"]}, "depths": _C3K2_DEPTHS, "attention": "c2psa"},
        "neck": {"every": {"block": blocks["neck.top_down.p4.block"]}},
    }
    for path, spec in blocks.items():
        keys = path.split(".")  # such as neck, top_down, p4 and block
        if spec != stages[keys[0]]["every"]["block"]:
            stages = merge(stages, reduce(lambda inner, key: {key: inner}, reversed(keys), spec))
    return stages


def _c3k2(path: str, parts: Parts, weights: dict[str, Tensor], scale: Scale) -> dict[str, Any]:
    spec: dict[str, Any] = {"type": "c3k2", "link": _LINKS[parts[f"{path}.bottlenecks.0"].kind]}
    if (widen := len(weights[f"{path}.merge.conv.weight"]) // level_width(path.split(".")[-2], scale)) > 1:
        spec["widen"] = widen
    if (depth := block_depth(weights, path)) != scaled_depth(_C3K2_DEPTHS[0], scale):
        spec["depth"] = depth
    return spec


def _restore_norms(weights: dict[str, Tensor], model: Detector) -> None:
    """Give each fused convolution a batch norm that only adds its bias."""
    for path, norm in model.named_modules():
        bias_name = f"{path.removesuffix('.norm')}.conv.bias"
        if isinstance(norm, nn.BatchNorm2d) and f"{path}.weight" not in weights and bias_name in weights:
            state = norm.state_dict()  # A new norm has a scale of 1 and a mean of 0.
            state["bias"] = weights.pop(bias_name)
            state["running_var"] = state["running_var"] - norm.eps
            weights |= {f"{path}.{name}": tensor for name, tensor in state.items()}


def _check_shapes(weights: dict[str, Tensor], model: Detector) -> None:
    expected = model.state_dict()
    for name in {**expected, **weights}:
        if name not in expected or name not in weights or expected[name].shape != weights[name].shape:
            raise Different(f"with other weights at {one_line(name)}")


def _has_same_settings(ours: nn.Module, path: str, parts: Parts) -> bool:
    """Whether the file's module agrees with ours in what the shapes of its tensors don't show."""
    if isinstance(ours, nn.Conv2d):
        return all(parts[path].fields[key] == getattr(ours, key) for key in ("stride", "padding", "dilation"))
    if isinstance(ours, nn.BatchNorm2d):
        return path not in parts or parts[path].fields["eps"] == ours.eps
    if isinstance(ours, Conv):
        return parts[f"{path}.nonlinearity"].kind == type(ours.nonlinearity).__name__
    if isinstance(ours, PSABlock):
        return bool(parts[path].fields["add"])
    if isinstance(ours, SelfAttention):
        return parts[path].fields["num_heads"] == ours.heads
    if isinstance(ours, Bottleneck):
        return bool(parts[path].fields["add"]) == ours.shortcut
    if isinstance(ours, SPPF):
        return parts[f"{path}.pool"].fields["kernel_size"] == 5
    return True
