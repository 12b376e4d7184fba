"""Reading an Ultralytics YOLOv8 checkpoint without that package, and without running anything that it names."""

import io
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from detector.config import SHIPPED, load_config
from detector.files import BadFile, PathLike
from detector.model import Detector
from detector.schema import MAX_IMGSZ, SIZE_STEP, Config

_BACKBONE = [("Conv", "backbone.stem")]
for _level in ("p2", "p3", "p4", "p5"):
    _BACKBONE += [("Conv", f"backbone.{_level}.down"), ("C2f", f"backbone.{_level}.block")]
_BACKBONE += [("SPPF", "backbone.sppf")]

_INNER_NAMES = {
    "C2f": {
        r"^cv1": "split",
        r"^cv2": "merge",
        r"^m\.(\d+)\.cv1": r"bottlenecks.\1.first",
        r"^m\.(\d+)\.cv2": r"bottlenecks.\1.second",
    },
    "SPPF": {r"^cv1": "reduce", r"^cv2": "merge"},
}


class _Inert:
    """Stands in for every class and function that the file names. It keeps attributes and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state if isinstance(state, dict) else {}

    fields: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed)


def convert(path: PathLike, data: bytes, named: list[str]) -> tuple[Config, list[str], dict[str, Tensor]]:
    """The config, class names and weights of the file whose pickle names the globals `named`."""
    stand_ins: list[Any] = [(type(name.rpartition(".")[2], (_Inert,), {}), name) for name in named]
    with torch.serialization.safe_globals(stand_ins):
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    try:
        model = content.get("ema") or content["model"]
        layers = list(model.fields["_modules"]["model"].fields["_modules"].values())
        names = model.fields["names"]
        classes = [str(names[index]) for index in range(len(names))]
        described = str((model.fields.get("yaml") or {}).get("yaml_file") or type(model).__name__)
        imgsz = (content.get("train_args") or {}).get("imgsz")
    except (AttributeError, KeyError, TypeError) as error:
        raise BadFile(path, "an Ultralytics file, but it holds no model that can be read") from error
    kinds = [type(layer).__name__ for layer in layers]
    activations = {
        type(part.fields["_modules"].get("act")).__name__ for part in _parts(model) if type(part).__name__ == "Conv"
    }
    for levels in (["p3", "p4", "p5"], ["p2", "p3", "p4", "p5"]):
        if kinds == [kind for kind, _ in _layout(levels)] and activations == {"SiLU"}:
            weights = dict(_rename(layers, levels))
            if config := _fitting_config(weights, levels, len(classes)):
                if isinstance(imgsz, int) and 0 < imgsz <= MAX_IMGSZ:
                    config.train.imgsz = -(-imgsz // SIZE_STEP) * SIZE_STEP
                return config, classes, weights
    raise BadFile(
        path,
        f"holds {described} (layers: {', '.join(dict.fromkeys(kinds))}). "
        "Only YOLOv8 detection models, n to x, with or without P2, can be loaded.",
    )


def _layout(levels: list[str]) -> list[tuple[str, str]]:
    """The kind of each layer in the file's flat list, and its path in our model."""
    layout = list(_BACKBONE)
    for level in levels[-2::-1]:
        layout += [("Upsample", ""), ("Concat", ""), ("C2f", f"neck.top_down.{level}.block")]
    for level in levels[1:]:
        layout += [("Conv", f"neck.bottom_up.{level}.down"), ("Concat", ""), ("C2f", f"neck.bottom_up.{level}.block")]
    return [*layout, ("Detect", "head")]


def _rename(layers: list[_Inert], levels: list[str]) -> Iterator[tuple[str, Tensor]]:
    head = {rf"^cv2\.{index}": f"{level}.box" for index, level in enumerate(levels)}
    head |= {rf"^cv3\.{index}": f"{level}.classes" for index, level in enumerate(levels)}
    for layer, (kind, path) in zip(layers, _layout(levels), strict=True):
        for name, tensor in _tensors(layer):
            for pattern, ours in {**(_INNER_NAMES | {"Detect": head}).get(kind, {}), r"\bbn\b": "norm"}.items():
                name = re.sub(pattern, ours, name)
            if not name.startswith("dfl."):  # the constants 0 to 15
                yield f"{path}.{name}", tensor.detach().float() if tensor.is_floating_point() else tensor


def _parts(module: _Inert) -> Iterator[_Inert]:
    yield module
    for child in filter(None, module.fields.get("_modules", {}).values()):
        yield from _parts(child)


def _tensors(module: _Inert, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for group in ("_parameters", "_buffers"):
        yield from ((prefix + name, own) for name, own in module.fields.get(group, {}).items() if own is not None)
    for name, child in module.fields.get("_modules", {}).items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")


def _fitting_config(weights: dict[str, Tensor], levels: list[str], classes: int) -> Config | None:
    scale = {16: "n", 32: "s", 48: "m", 64: "l", 80: "x"}.get(len(weights.get("backbone.stem.conv.weight", ())))
    if scale is None or not classes:
        return None
    config = load_config([SHIPPED / f"models/yolov8{scale}.yaml"], [f"model.levels=[{','.join(levels)}]"])
    with torch.random.fork_rng([]):
        expected = Detector(config.model, classes).state_dict()
    same = {name: own.shape for name, own in expected.items()} == {name: own.shape for name, own in weights.items()}
    return config if same else None
