"""Heads: feature maps by level name to predictions, and those to boxes and scores."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detector.blocks import Conv
from detector.blocks.c2f import MakeConv
from detector.boxes import anchor_points, decode_bins
from detector.registry import register
from detector.schema import STRIDES
from detector.structures import Candidates, Features, Predictions


class Head(nn.Module):
    """What the rest of the package asks of a head. The answers here are YOLOv8's, and a subclass changes any of them.

    `forward(features)` may return any NamedTuple of tensors, or of such tuples. Only `decode` and the head's loss
    read it.
    """

    loss_name = "distribution"  # the registered `head_loss` that trains it
    needs_nms = True  # whether several points find the same object, so that all but the best must be suppressed

    def decode(self, predictions: Any) -> Candidates:
        """The boxes (B, A, 4) and class scores (B, A, K) that the output of `forward` stands for, in float32."""
        return decode_distributions(predictions)

    def detect(self, features: Features) -> Candidates:
        """What prediction and exports run. A head may override it to skip a branch that only training needs."""
        return self.decode(self(features))


def decode_distributions(predictions: Predictions) -> Candidates:
    boxes = decode_bins(predictions.box_logits, predictions.points, predictions.strides)
    return Candidates(boxes, predictions.class_logits.float().sigmoid())


def gather_predictions(levels: Sequence[str], boxes: Sequence[Tensor], classes: Sequence[Tensor]) -> Predictions:
    """Join each level's (B, 4R, H, W) box logits and (B, K, H, W) class logits."""
    box_logits = torch.cat([_by_point(level) for level in boxes], 1)  # (B, A, 4R)
    class_logits = torch.cat([_by_point(level) for level in classes], 1)  # (B, A, K)
    points, strides = anchor_points(classes, [STRIDES[level] for level in levels])
    return Predictions(box_logits.unflatten(2, (4, -1)), class_logits, points, strides)


def _by_point(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H × W, C)."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


class BoxOutput(nn.Conv2d):
    """The last layer of a box branch: `bins` numbers for each of the four sides."""

    def __init__(self, channels: int, bins: int) -> None:
        if bins < 1:
            raise ValueError("bins must be at least 1")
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
    """One level's box branch and class branch. Each is two 3×3 convolutions and then its output layer."""

    def __init__(self, channels: int, box_output: BoxOutput, class_output: ClassOutput, depthwise: bool) -> None:
        super().__init__()
        self.box = _branch(channels, box_output, Conv)
        self.classes = _branch(channels, class_output, _separable if depthwise else Conv)


def _branch(channels: int, output: nn.Conv2d, conv: MakeConv) -> nn.Sequential:
    width = output.in_channels
    return nn.Sequential(conv(channels, width, 3), conv(width, width, 3), output)


def _separable(in_channels: int, out_channels: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(Conv(in_channels, in_channels, kernel, groups=in_channels), Conv(in_channels, out_channels))


@register("head", "decoupled")
class DecoupledHead(Head, nn.ModuleDict):
    """YOLOv8's anchor-free head: each level has its own box branch and class branch."""

    def __init__(
        self,
        channels: dict[str, int],
        classes: int,
        bins: int = 16,
        class_width: int = 0,
        box_width: int = 0,
        depthwise: bool = False,
    ) -> None:
        """A width of 0 follows YOLOv8's rule, from the finest level's width and the number of classes or bins.

        With `depthwise`, the class branch's convolutions are separable, as YOLO11's are.
        """
        super().__init__()
        finest = next(iter(channels.values()))
        box_width = box_width or max(4 * bins, finest // 4)
        class_width = class_width or max(finest, min(classes, 100))
        for level, width in channels.items():
            box_output = BoxOutput(box_width, bins)
            class_output = ClassOutput(class_width, classes, STRIDES[level])
            self[level] = Branches(width, box_output, class_output, depthwise)

    def forward(self, features: Features) -> Predictions:
        boxes = [getattr(self, level).box(x) for level, x in features.items()]
        classes = [getattr(self, level).classes(x) for level, x in features.items()]
        return gather_predictions(list(features), boxes, classes)


@register("head", "shared_conv")
class SharedConvHead(Head):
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
        classes = [self.classes(x) for x in hidden.values()]
        return gather_predictions(list(hidden), boxes, classes)
