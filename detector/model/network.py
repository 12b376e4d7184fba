"""Backbone, neck and head, built from a config."""

from typing import Self

import torch
from torch import Tensor, nn

from detector import registry
from detector.errors import UserError
from detector.model.stage import Features, dry_run
from detector.schema import STRIDES, ModelConfig
from detector.structures import Predictions

_PROBE_SIZE = 64


def to_input(images: Tensor) -> Tensor:
    """(B, H, W, 3) bytes to the network's (B, 3, H, W) floats in 0..1. The memory is already channels-last."""
    return images.float().div_(255).permute(0, 3, 1, 2)


class Detector(nn.Module):
    def __init__(self, config: ModelConfig, classes: int, initialise: bool = True) -> None:
        """`initialise=False` tells the pieces that their weights are about to be loaded."""
        super().__init__()
        self.levels = list(config.levels)
        self.strides = [STRIDES[level] for level in self.levels]
        offered = {"scale": config.scale, "levels": self.levels, "classes": classes, "initialise": initialise}
        self.backbone = registry.build("backbone", config.backbone, "model.backbone", **offered)
        maps, channels = self._probe("backbone", torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
        self.neck = registry.build("neck", config.neck, "model.neck", channels=channels, **offered)
        _, channels = self._probe("neck", maps)
        self.head = registry.build("head", config.head, "model.head", channels=channels, **offered)

    def features(self, images: Tensor) -> Features:
        """The neck's maps by level name. `self.backbone(images)` gives the backbone's."""
        return self._own_levels(self.neck(self._own_levels(self.backbone(images))))

    def forward(self, images: Tensor) -> Predictions:
        return self.head(self.features(images))

    def channels_last(self, device: torch.device) -> Self:
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _own_levels(self, maps: Features) -> Features:
        return {level: maps[level] for level in self.levels}

    def _probe(self, part: str, example: Tensor | Features) -> tuple[Features, dict[str, int]]:
        """The maps that a part makes, and their channels."""
        maps = dry_run(getattr(self, part), example)
        for level, stride in zip(self.levels, self.strides, strict=True):
            if not isinstance(maps, dict) or level not in maps or maps[level].shape[-1] != _PROBE_SIZE // stride:
                raise UserError(f"model.{part} must return a dict that holds '{level}', a map of stride {stride}.")
        return self._own_levels(maps), {level: maps[level].shape[1] for level in self.levels}
