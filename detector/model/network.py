"""Backbone, neck and head, built from a config."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from detector import registry
from detector.blocks import Conv
from detector.blocks.activations import SiLU
from detector.errors import UserError
from detector.model.heads import Head, decode_distributions
from detector.model.stage import dry_run
from detector.schema import STRIDES, ModelConfig
from detector.structures import Candidates, Features, Predictions

PROBE_SIZE = 64  # the side of the blank image that a new model is tried on


def to_input(images: Tensor) -> Tensor:
    """(B, H, W, 3) bytes to the network's (B, 3, H, W) floats in 0..1. The memory is already channels-last."""
    return images.float().div_(255).permute(0, 3, 1, 2)


class Detector(nn.Module):
    """Images → backbone → neck → head. A head that is not a `Head` is decoded and trained as YOLOv8's is."""

    def __init__(self, config: ModelConfig, classes: int, initialise: bool = True) -> None:
        """`initialise=False` tells the pieces that their weights are about to be loaded."""
        super().__init__()
        self.levels = list(config.levels)
        self.strides = [STRIDES[level] for level in self.levels]
        offered = {"scale": config.scale, "levels": self.levels, "classes": classes, "initialise": initialise}

        self.backbone = registry.build("backbone", config.backbone, "model.backbone", **offered)
        maps = self._probe("backbone", torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE))

        self.neck = registry.build("neck", config.neck, "model.neck", channels=_widths(maps), **offered)
        maps = self._probe("neck", maps)
        self.neck_channels = _widths(maps)

        self.head = registry.build("head", config.head, "model.head", channels=_widths(maps), **offered)
        self._set_activation(config.activation)

        answers = self.head if isinstance(self.head, Head) else Head
        self.loss_name, self.needs_nms = answers.loss_name, answers.needs_nms
        decodes_itself = isinstance(self.head, Head) and type(self.head).decode is not Head.decode
        if not decodes_itself or self.loss_name == Head.loss_name:
            _check_distributions(dry_run(self.head, maps))

    def forward(self, images: Tensor) -> Any:
        """The head's raw output for (B, 3, H, W) images. The shipped heads give `Predictions`."""
        return self.features_and_predictions(images)[1]

    def features(self, images: Tensor) -> Features:
        """The neck's maps by level name. `self.backbone(images)` gives the backbone's."""
        maps = self._own_levels(self.backbone(images))
        return self._own_levels(self.neck(maps))

    def features_and_predictions(self, images: Tensor) -> tuple[Features, Any]:
        """All that the loss may read."""
        features = self.features(images)
        return features, self.head(features)

    def decode(self, predictions: Any) -> Candidates:
        if isinstance(self.head, Head):
            return Candidates(*self.head.decode(predictions))
        return decode_distributions(predictions)

    def detect(self, images: Tensor) -> Candidates:
        """A box and class scores for every point, by the head's quickest way."""
        if isinstance(self.head, Head):
            return Candidates(*self.head.detect(self.features(images)))
        return self.decode(self(images))

    def channels_last(self, device: torch.device) -> Self:
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _set_activation(self, spec: registry.Spec) -> None:
        """A layer that has no activation, or has chosen its own, keeps that."""
        for layer in list(self.modules()):
            if isinstance(layer, Conv) and type(layer.nonlinearity) is SiLU:
                channels = getattr(layer.conv, "out_channels", 0)
                layer.nonlinearity = registry.build("activation", spec, "model.activation", channels=channels)

    def _own_levels(self, maps: Features) -> Features:
        return {level: maps[level] for level in self.levels}

    def _probe(self, part: str, example: Tensor | Features) -> Features:
        """The maps that a part makes of an example, once their strides have been checked."""
        maps = dry_run(getattr(self, part), example)
        for level, stride in zip(self.levels, self.strides, strict=True):
            if not isinstance(maps, dict) or level not in maps or maps[level].shape[-1] != PROBE_SIZE // stride:
                raise UserError(f"model.{part} must return a dict that holds '{level}', a map of stride {stride}.")
        return self._own_levels(maps)


def _widths(maps: Features) -> dict[str, int]:
    return {level: x.shape[1] for level, x in maps.items()}


def _check_distributions(predictions: Any) -> None:
    """A softmax over one bin is always 1, so such a head would train and predict empty boxes without an error."""
    if not isinstance(predictions, Predictions) or predictions.box_logits.shape[-1] < 2:
        raise UserError(
            "model.head must return `Predictions` with at least 2 bins. "
            "For any other output, subclass detector.model.heads.Head and give it its own `decode` and `loss_name`."
        )
