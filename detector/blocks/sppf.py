import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.blocks.conv import Conv, linear_conv
from detector.registry import register


@register("sppf", "sppf")
class SPPF(nn.Module):
    """Spatial pyramid pooling: three chained 5×5 max-pools see 5, 9 and 13 cells."""

    def __init__(self, channels: int, linear: bool = False, residual: bool = False) -> None:
        """With `linear`, the first convolution has no activation. With `residual`, the input is added back."""
        super().__init__()
        self.reduce = linear_conv(channels, channels // 2) if linear else Conv(channels, channels // 2)
        self.merge = Conv(channels // 2 * 4, channels)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.reduce(x)]
        for _ in range(3):
            pyramid.append(F.max_pool2d(pyramid[-1], 5, stride=1, padding=2))
        y = self.merge(torch.cat(pyramid, 1))
        return x + y if self.residual else y
