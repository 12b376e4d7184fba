import torch
from torch import Tensor, nn

from detector.blocks.c2f import Bottleneck, C2f
from detector.blocks.conv import Conv
from detector.blocks.psa import PSABlock
from detector.errors import suggest
from detector.registry import register


class C3k(nn.Module):
    """Two bottlenecks on half of the width, merged with a second half that bypasses them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.main = Conv(channels, half)
        self.bypass = Conv(channels, half)
        self.bottlenecks = nn.Sequential(Bottleneck(half, shortcut=True), Bottleneck(half, shortcut=True))
        self.merge = Conv(2 * half, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.bottlenecks(self.main(x)), self.bypass(x)], 1))


def _narrow(channels: int) -> nn.Module:
    return Bottleneck(channels, shortcut=True, hidden=channels // 2)


def _attending(channels: int) -> nn.Module:
    return nn.Sequential(_narrow(channels), PSABlock(channels))


_LINKS = {"bottleneck": _narrow, "c3k": C3k, "attention": _attending}


@register("block", "c3k2", replaceable=True)
def c3k2(in_channels: int, out_channels: int, depth: int, link: str = "bottleneck", widen: int = 1) -> C2f:
    """YOLO11's block: a C2f whose `link` is a narrow `bottleneck`, a `c3k`, or a bottleneck with `attention`.

    Its output is `widen` times as wide as the stage.
    """
    if link not in _LINKS:
        raise ValueError(f"there is no link '{link}'. {suggest(link, _LINKS)}")
    half = out_channels // 2
    return C2f(in_channels, half, widen * out_channels, depth, lambda: _LINKS[link](half))
