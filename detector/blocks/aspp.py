from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.blocks.conv import Conv
from detector.registry import register


@register("sppf", "aspp", replaceable=True)
class ASPP(nn.Module):
    """Atrous spatial pyramid pooling: dilated convolutions side by side, and the map's mean (Chen et al. 2017).

    DeepLabv3's rates of 6, 12 and 18 are for a stride of 16, so they are halved here.
    """

    def __init__(self, channels: int, rates: Sequence[int] = (3, 6, 9)) -> None:
        super().__init__()
        if not isinstance(rates, list | tuple) or not all(type(rate) is int and rate >= 1 for rate in rates):
            raise ValueError("rates must be a list of whole numbers, each at least 1")
        width = max(channels // 4, 1)
        self.branches = nn.ModuleList([Conv(channels, width)])
        for rate in rates:
            branch = Conv(channels, width, 3)
            branch.conv.dilation = branch.conv.padding = (rate, rate)
            self.branches.append(branch)
        # The mean is one value for each image, which is too few for a batch norm.
        self.whole = nn.Sequential(nn.Conv2d(channels, width, 1), nn.ReLU())
        self.merge = Conv((len(rates) + 2) * width, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [branch(x) for branch in self.branches]
        whole = self.whole(x.mean((2, 3), keepdim=True))  # (B, width, 1, 1)
        return self.merge(torch.cat([*parts, whole.expand_as(parts[0])], 1))
