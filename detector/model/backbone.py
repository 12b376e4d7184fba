"""The backbone: (B, 3, H, W) RGB images in 0..1 to feature maps by level name."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from detector.blocks import Conv
from detector.model.stage import DEFAULT_PIECES, Slots, Stage, choose_pieces, fill_slot, level_width, scaled_depth
from detector.registry import register
from detector.schema import STRIDES, Scale
from detector.structures import Features

BASE_DEPTHS = (3, 6, 6, 3)  # bottlenecks in the block of p2 to p5, before scaling
_SLOTS = ("down", "block", "attention")


@register("backbone", "csp")
class CSPBackbone(nn.Module):
    """YOLOv8's backbone: a stem, one stage for each level, and then `sppf` and any `attention` on the last."""

    def __init__(
        self,
        scale: Scale,
        levels: list[str],
        every: Slots = None,
        p2: Slots = None,
        p3: Slots = None,
        p4: Slots = None,
        p5: Slots = None,
        sppf: Any = "sppf",
        attention: Any = None,
        depths: Sequence[int] = BASE_DEPTHS,
    ) -> None:
        """`every` fills the slots that a level leaves open."""
        super().__init__()
        if not isinstance(depths, list | tuple) or [type(depth) for depth in depths] != [int] * len(STRIDES):
            raise ValueError("depths must be four whole numbers, for p2 to p5")
        slots = {"p2": p2, "p3": p3, "p4": p4, "p5": p5}
        usual = choose_pieces(_SLOTS, every, "model.backbone.every", DEFAULT_PIECES)
        self.levels = [level for level in STRIDES if level <= levels[-1]]
        channels = level_width("p1", scale)
        self.stem = Conv(3, channels, 3, stride=2)
        for level, base_depth in zip(self.levels, depths, strict=False):
            where, width, depth = f"model.backbone.{level}", level_width(level, scale), scaled_depth(base_depth, scale)
            stage = Stage(choose_pieces(_SLOTS, slots[level], where, usual), where, channels, width, depth, width)
            self.add_module(level, stage)
            channels = stage.out_channels
        self.sppf, channels = fill_slot("sppf", sppf, "model.backbone.sppf", channels, channels, depth=depth)
        self.attention, _ = fill_slot(
            "attention", attention, "model.backbone.attention", channels, channels, depth=depth, shortcut=True
        )

    def forward(self, images: Tensor) -> Features:
        features = {}
        x = self.stem(images)
        for level in self.levels:
            x = getattr(self, level)(x)
            features[level] = x
        features[self.levels[-1]] = self.attention(self.sppf(x))
        return features
