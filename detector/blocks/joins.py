"""How a node of the neck joins the map from another level, `x`, to the `lateral` one of its own."""

import torch
from torch import Tensor, nn

from detector.blocks.conv import linear_conv
from detector.registry import register


@register("join", "concat")
class Concat(nn.Module):
    """All the channels of both."""

    def forward(self, x: Tensor, lateral: Tensor) -> Tensor:
        return torch.cat([x, lateral], 1)


@register("join", "weighted_sum", replaceable=True)
class WeightedSum(nn.Module):
    """BiFPN's fast normalised fusion, Σ wᵢxᵢ / (ε + Σ wᵢ) with each wᵢ ≥ 0 (EfficientDet, Tan et al. 2020).

    If the widths differ, a 1×1 convolution brings `x` to that of the lateral map.
    """

    def __init__(self, channels: int, lateral_channels: int) -> None:
        super().__init__()
        self.match = nn.Identity() if channels == lateral_channels else linear_conv(channels, lateral_channels)
        self.weights = nn.Parameter(torch.ones(2))

    def forward(self, x: Tensor, lateral: Tensor) -> Tensor:
        weights = self.weights.relu()
        shares = (weights / (weights.sum() + 1e-4)).to(lateral.dtype)
        return shares[0] * self.match(x) + shares[1] * lateral
