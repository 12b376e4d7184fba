from collections.abc import Callable

import torch
from torch import Tensor, nn

from detector.blocks.conv import Conv
from detector.registry import register

MakeConv = Callable[[int, int, int], nn.Module]  # in channels, out channels, kernel


class Bottleneck(nn.Module):
    """Two 3×3 convolutions, with their input added back if there is a `shortcut`."""

    def __init__(self, channels: int, shortcut: bool, conv: MakeConv = Conv, hidden: int = 0) -> None:
        """`hidden` is the width between the two, if that is not `channels`."""
        super().__init__()
        self.first = conv(channels, hidden or channels, 3)
        self.second = conv(hidden or channels, channels, 3)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.shortcut else y


class C2f(nn.Module):
    """Split in halves, chain bottlenecks on the second, and merge both halves with every bottleneck's output."""

    def __init__(
        self, in_channels: int, half: int, out_channels: int, depth: int, link: Callable[[], nn.Module]
    ) -> None:
        """`link` makes one bottleneck of `half` channels."""
        super().__init__()
        self.split = Conv(in_channels, 2 * half)
        self.bottlenecks = nn.ModuleList(link() for _ in range(depth))
        self.merge = Conv((2 + depth) * half, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.split(x).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            parts.append(bottleneck(parts[-1]))
        return self.merge(torch.cat(parts, 1))


@register("block", "c2f")
def c2f(in_channels: int, out_channels: int, depth: int, shortcut: bool) -> C2f:
    """YOLOv8's block: a chain of bottlenecks on half of the channels, merged with the other half."""
    half = out_channels // 2
    return C2f(in_channels, half, out_channels, depth, lambda: Bottleneck(half, shortcut))
