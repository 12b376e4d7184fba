import torch
from torch import Tensor, nn

from detector.blocks.conv import Conv
from detector.registry import register


@register("down", "ghost_conv")
class GhostConv(nn.Module):
    """Half the channels from a full convolution, and half from a cheap depthwise one of those.

    Enhanced YOLOv8n, equations 8 and 9, with s = 2.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.primary = Conv(in_channels, half, 3, stride=2)
        self.cheap = Conv(half, half, 5, groups=half)

    def forward(self, x: Tensor) -> Tensor:
        intrinsic = self.primary(x)
        return torch.cat([intrinsic, self.cheap(intrinsic)], 1)
