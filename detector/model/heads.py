"""Heads: feature maps by level name to `Predictions`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.blocks import Conv
from detector.boxes import anchor_points
from detector.model.stage import Features
from detector.registry import register
from detector.schema import STRIDES
from detector.structures import Predictions


def gather_predictions(levels: Sequence[str], boxes: Sequence[Tensor], classes: Sequence[Tensor]) -> Predictions:
    """Join each level's (B, 4R, H, W) box logits and (B, K, H, W) class logits."""
    box_logits, class_logits = (
        torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1) for maps in (boxes, classes)
    )
    points, strides = anchor_points(classes, [STRIDES[level] for level in levels])
    return Predictions(box_logits.unflatten(2, (4, -1)), class_logits, points, strides)


class BoxOutput(nn.Conv2d):
    def __init__(self, channels: int, bins: int) -> None:
        if bins < 2:
            raise ValueError("bins must be at least 2")
        super().__init__(channels, 4 * bins, 1)
        assert self.bias is not None
        nn.init.ones_(self.bias)


class ClassOutput(nn.Conv2d):
    """One row per class. It starts out expecting five objects at this stride in a 640 px image."""

    def __init__(self, channels: int, classes: int, stride: int) -> None:
        super().__init__(channels, classes, 1)
        assert self.bias is not None
        nn.init.constant_(self.bias, math.log(5 / classes / (640 / stride) ** 2))


class Branches(nn.Module):
    def __init__(self, channels: int, box_output: BoxOutput, class_output: ClassOutput) -> None:
        super().__init__()
        self.box, self.classes = (
            nn.Sequential(Conv(channels, last.in_channels, 3), Conv(last.in_channels, last.in_channels, 3), last)
            for last in (box_output, class_output)
        )


@register("head", "decoupled")
class DecoupledHead(nn.ModuleDict):
    """YOLOv8's anchor-free head: each level has its own box branch and class branch."""

    def __init__(self, channels: dict[str, int], classes: int, bins: int = 16, class_width: int = 0) -> None:
        """With `class_width=0`, the class branch's width follows from the number of classes."""
        super().__init__()
        finest = next(iter(channels.values()))
        box_width, class_width = max(4 * bins, finest // 4), class_width or max(finest, min(classes, 100))
        for level, width in channels.items():
            outputs = BoxOutput(box_width, bins), ClassOutput(class_width, classes, STRIDES[level])
            self[level] = Branches(width, *outputs)

    def forward(self, features: Features) -> Predictions:
        levels = [(getattr(self, level), x) for level, x in features.items()]
        boxes, classes = [level.box(x) for level, x in levels], [level.classes(x) for level, x in levels]
        return gather_predictions(list(features), boxes, classes)


@register("head", "shared_conv")
class SharedConvHead(nn.Module):
    """LSCSBD (LSOD-YOLOv8): the levels share their convolutions, and each keeps its own batch norms."""

    def __init__(self, channels: dict[str, int], classes: int, width: int = 64, bins: int = 16) -> None:
        super().__init__()
        self.towers = nn.ModuleDict()
        shared = [nn.Conv2d(width, width, 3, padding=1) for _ in range(2)]
        for level, level_width in channels.items():
            layers = [Conv(width, width, 3, bias=True) for _ in shared]
            for layer, convolution in zip(layers, shared, strict=True):
                layer.conv = convolution
            self.towers[level] = nn.Sequential(Conv(level_width, width), *layers)
        self.box = BoxOutput(width, bins)
        self.classes = ClassOutput(width, classes, stride=STRIDES["p3"])
        self.box_scales = nn.ParameterDict({level: nn.Parameter(torch.ones(1)) for level in channels})

    def forward(self, features: Features) -> Predictions:
        hidden = {level: self.towers[level](x) for level, x in features.items()}
        boxes = [self.box(x) * self.box_scales[level].to(x.dtype) for level, x in hidden.items()]
        return gather_predictions(list(hidden), boxes, [self.classes(x) for x in hidden.values()])
