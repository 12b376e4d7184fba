"""From the flat list of layers in an Ultralytics file to the paths that the same modules have in our model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from detector.engine.checkpoint.stand_ins import StandIn
from detector.schema import STRIDES

Parts = dict[str, StandIn]  # the file's modules, by their paths in our model

_LEVEL_CHOICES = (["p3", "p4", "p5"], ["p2", "p3", "p4", "p5"])
_CHAIN = {"cv1": "split", "cv2": "merge", "m": "bottlenecks"}
_CONV = {"bn": "norm", "act": "nonlinearity"}
# For each kind of module, our names for its children.
_OUR_NAMES = {
    "Conv": _CONV,
    "DWConv": _CONV,
    "C2f": _CHAIN,
    "C3k2": _CHAIN,
    "C3k": {"cv1": "main", "cv2": "bypass", "cv3": "merge", "m": "bottlenecks"},
    "Bottleneck": {"cv1": "first", "cv2": "second"},
    "SPPF": {"cv1": "reduce", "cv2": "merge", "m": "pool"},
    "C2PSA": {"cv1": "split", "cv2": "merge", "m": "blocks"},
    "PSABlock": {"attn": "attention", "ffn": "feed_forward"},
    "Attention": {"proj": "project", "pe": "position"},
}
_BRANCHES = {"cv2": "head.{}.box", "cv3": "head.{}.classes"}
_BRANCHES |= {"one2one_cv2": "head.one.{}.box", "one2one_cv3": "head.one.{}.classes"}


class Different(Exception):
    """The file's model is not one that we can build. The message says how, if there is more to say than its layers."""


class _Layer(NamedTuple):
    """One entry of the file's list."""

    kind: str
    path: str  # in our model, or empty for a layer with no weights
    inputs: list[int]  # the layers whose outputs it reads


def find_parts(layers: list[StandIn]) -> tuple[list[str], Parts]:
    """The model's levels, and its modules."""
    for levels in _LEVEL_CHOICES:
        for block in ("C2f", "C3k2"):
            layout = _layout(levels, block)
            if [layer.kind for layer in layers] == [entry.kind for entry in layout]:
                _check_wiring(layers, layout)
                parts = dict(_head_parts(layers[-1], levels))
                for layer, entry in zip(layers[:-1], layout, strict=False):
                    parts.update(_renamed(layer, entry.path) if entry.path else ())
                return levels, parts
    raise Different


def _layout(levels: list[str], block: str) -> list[_Layer]:
    """In the file's order. YOLOv8's block is C2f. YOLO11 and YOLO26 have C3k2, and attention after SPPF."""
    layout: list[_Layer] = []
    latest: dict[str, int] = {}  # the layer that gives each level's newest map

    def add(kind: str, path: str = "", lateral: int | None = None) -> int:
        previous = len(layout) - 1
        layout.append(_Layer(kind, path, [previous] if lateral is None else [previous, lateral]))
        return previous + 1

    add("Conv", "backbone.stem")
    for level in STRIDES:
        add("Conv", f"backbone.{level}.down")
        latest[level] = add(block, f"backbone.{level}.block")
    latest["p5"] = add("SPPF", "backbone.sppf")
    if block == "C3k2":
        latest["p5"] = add("C2PSA", "backbone.attention")
    for level in reversed(levels[:-1]):
        add("Upsample")
        add("Concat", lateral=latest[level])
        latest[level] = add(block, f"neck.top_down.{level}.block")
    for level in levels[1:]:
        add("Conv", f"neck.bottom_up.{level}.down")
        add("Concat", lateral=latest[level])
        latest[level] = add(block, f"neck.bottom_up.{level}.block")
    return [*layout, _Layer("Detect", "head", [latest[level] for level in levels])]


def _check_wiring(layers: list[StandIn], layout: list[_Layer]) -> None:
    for index, (layer, entry) in enumerate(zip(layers, layout, strict=True)):
        # The file gives one number or a list, and counts negative ones back from the layer itself.
        sources: Any = layer.fields["f"]
        sources = [sources] if isinstance(sources, int) else sources
        if [index + source if source < 0 else source for source in sources] != entry.inputs:
            raise Different(f"its layer {index} reads other layers")
        if entry.kind == "Upsample" and layer.fields["mode"] != "nearest":
            raise Different(f"its layer {index} enlarges in another way")


def _head_parts(head: StandIn, levels: list[str]) -> Iterator[tuple[str, StandIn]]:
    for name, child in head.children().items():
        if name in _BRANCHES:
            for level, branch in zip(levels, child.children().values(), strict=False):
                yield from _renamed(branch, _BRANCHES[name].format(level))
        elif name != "dfl":  # That only holds the bins' numbers, 0 to 15.
            yield from _renamed(child, f"head.{name}")


def _renamed(module: StandIn, path: str) -> Iterator[tuple[str, StandIn]]:
    yield path, module
    for name, child in module.children().items():
        yield from _renamed(child, f"{path}.{_OUR_NAMES.get(module.kind, {}).get(name, name)}")
