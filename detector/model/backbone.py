"""Backbones: (B, 3, H, W) RGB images in 0..1 to feature maps by level name."""

import torch
from torch import Tensor, nn

from detector.blocks import SPPF, Conv
from detector.errors import UserError, require
from detector.model.stage import Features, Slots, Stage, level_width, scaled_depth
from detector.registry import register
from detector.schema import STRIDES, Scale


@register("backbone", "csp")
class CSPBackbone(nn.Module):
    """YOLOv8's backbone: a stem, one stage for each level, and SPPF after the last."""

    def __init__(
        self, scale: Scale, levels: list[str], p2: Slots = None, p3: Slots = None, p4: Slots = None, p5: Slots = None
    ) -> None:
        super().__init__()
        self.levels = [level for level in STRIDES if level <= levels[-1]]
        channels = level_width("p1", scale)
        self.stem = Conv(3, channels, 3, stride=2)
        for level, slots, depth in zip(self.levels, (p2, p3, p4, p5), (3, 6, 6, 3), strict=False):
            width, where = level_width(level, scale), f"model.backbone.{level}"
            stage = Stage(slots, where, channels, width, scaled_depth(depth, scale), down_width=width)
            self.add_module(level, stage)
            channels = stage.out_channels
        self.sppf = SPPF(channels)

    def forward(self, images: Tensor) -> Features:
        x, features = self.stem(images), {}
        for level in self.levels:
            x = features[level] = getattr(self, level)(x)
        features[self.levels[-1]] = self.sppf(x)
        return features


@register("backbone", "timm")
class TimmBackbone(nn.Module):
    """Any timm model that gives feature maps at the levels' strides. `pretrained` downloads its weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, levels: list[str], initialise: bool, name: str, pretrained: bool = False) -> None:
        super().__init__()
        timm = require("timm", "timm")
        name = name.removeprefix("timm/")
        # A name such as `hf-hub:...` would let a checkpoint choose what to download.
        if ":" in name or not timm.is_model(name):
            raise UserError(f"model.backbone.name: timm has no model named '{name}'.")
        try:
            strides = timm.create_model(name, features_only=True).feature_info.reduction()
            by_stride = {stride: index for index, stride in enumerate(strides)}
            if not all(STRIDES[level] in by_stride for level in levels):
                raise UserError(f"'{name}' has maps at strides {list(by_stride)}, which don't cover {levels}.")
            wanted = {"features_only": True, "out_indices": [by_stride[STRIDES[level]] for level in levels]}
            self.body = timm.create_model(name, pretrained=pretrained and initialise, **wanted)
        except (RuntimeError, OSError) as error:
            raise UserError(f"model.backbone: timm could not make '{name}': {error}") from error
        self.levels, self.pretrained = levels, pretrained and initialise
        self.channels_last = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.body.pretrained_cfg[key]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Features:
        maps = self.body((images - self.mean) / self.std)
        if self.channels_last:
            maps = [feature.permute(0, 3, 1, 2) for feature in maps]
        return dict(zip(self.levels, maps, strict=True))
