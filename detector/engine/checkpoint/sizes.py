"""Telling a model's scale and the widths of its head from the shapes of its tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from detector.config import SHIPPED, load_config
from detector.model.backbone import BASE_DEPTHS
from detector.model.stage import BASE_WIDTHS, level_width, scaled_depth
from detector.schema import STRIDES, Scale

_SHIPPED_SCALES = {16: "n", 32: "s", 48: "m", 64: "l", 80: "x"}  # by the stem's width


def find_scale(weights: Mapping[str, Tensor], base_depths: Sequence[int] = BASE_DEPTHS) -> Scale | None:
    """A scale that gives the backbone these widths and depths. It is a shipped one, if that fits."""
    widths = {"p1": len(weights["backbone.stem.conv.weight"])}
    widths |= {level: len(weights[f"backbone.{level}.down.conv.weight"]) for level in STRIDES}
    depths = [block_depth(weights, f"backbone.{level}.block") for level in STRIDES]
    for scale in _likely_scales(widths, depths[1], base_depths[1]):
        same_widths = all(level_width(level, scale) == width for level, width in widths.items())
        if same_widths and [scaled_depth(base, scale) for base in base_depths] == depths:
            return scale
    return None


def head_options(weights: Mapping[str, Tensor], level: str) -> dict[str, int]:
    """The options of the `decoupled` head that has these weights at `level`."""
    box, classes = weights[f"head.{level}.box.2.weight"], weights[f"head.{level}.classes.2.weight"]
    return {"bins": len(box) // 4, "box_width": box.shape[1], "class_width": classes.shape[1]}


def block_depth(weights: Mapping[str, Tensor], block: str) -> int:
    chain = f"{block}.bottlenecks."
    return len({name.removeprefix(chain).partition(".")[0] for name in weights if name.startswith(chain)})


def _likely_scales(widths: dict[str, int], depth: int, base_depth: int) -> Iterator[Scale]:
    if letter := _SHIPPED_SCALES.get(widths["p1"]):
        yield load_config([SHIPPED / f"models/yolov8{letter}.yaml"]).model.scale
    for max_channels in range(max(BASE_WIDTHS.values()), 0, -8):
        # Widths are rounded up, so the multiplier is at most the least of these ratios. It is rounded down in turn.
        ratio = min(width / min(BASE_WIDTHS[level], max_channels) for level, width in widths.items())
        scale = Scale(depth=1, width=int(ratio * 10_000) / 10_000, max_channels=max_channels)
        # Depths are rounded to the nearest, so the multiplier may lie on either side of its ratio.
        for offset in (0, -0.25, 0.25):
            yield replace(scale, depth=round((depth + offset) / base_depth, 2))
