import torch.nn.functional as F
from torch import Tensor, nn

from detector.blocks.conv import Conv
from detector.registry import register


@register("down", "lawds")
class LAWDS(nn.Module):
    """Light adaptive-weight downsampling (LSOD-YOLOv8, section 2.2.1). It keeps its input's width.

    Each output is a weighted sum of four candidate values. The weights are a softmax over the output cell's
    own 2×2 input window.
    """

    def __init__(self, in_channels: int, group_width: int = 16) -> None:
        super().__init__()
        if group_width < 1:
            raise ValueError("group_width must be at least 1")
        self.channels = in_channels
        groups = max(n for n in range(1, max(in_channels // group_width, 1) + 1) if in_channels % n == 0)
        self.values = Conv(in_channels, 4 * in_channels, 3, stride=2, groups=groups)
        self.weights = Conv(in_channels, in_channels)

    def forward(self, x: Tensor) -> Tensor:
        # A 3×3 average pool. As a depthwise convolution it is several times faster.
        pooled = F.conv2d(x, x.new_full((self.channels, 1, 3, 3), 1 / 9), padding=1, groups=self.channels)
        # With channels last, as they lie in memory, both become (B, H/2, W/2, 4, C).
        windows = self.weights(pooled).permute(0, 2, 3, 1).unflatten(1, (-1, 2)).unflatten(3, (-1, 2))
        weights = windows.transpose(2, 3).flatten(3, 4).softmax(3)
        values = self.values(x).permute(0, 2, 3, 1).unflatten(3, (-1, 4)).transpose(3, 4).contiguous()
        return (values * weights).sum(3).permute(0, 3, 1, 2)
