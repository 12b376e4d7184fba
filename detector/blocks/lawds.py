import torch.nn.functional as F
from torch import Tensor, nn

from detector.blocks.conv import Conv
from detector.registry import register


@register("down", "lawds")
class LAWDS(nn.Module):
    """Light adaptive-weight downsampling (LSOD-YOLOv8). It keeps its input's width.

    Each output is a weighted sum of four candidate values. The weights are a softmax over the output cell's
    own 2×2 input window.
    """

    def __init__(self, in_channels: int, group_width: int = 16) -> None:
        super().__init__()
        groups = max(n for n in range(1, max(in_channels // group_width, 1) + 1) if in_channels % n == 0)
        self.values = Conv(in_channels, 4 * in_channels, 3, stride=2, groups=groups)
        self.weights = Conv(in_channels, in_channels)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.weights(F.avg_pool2d(x, 3, stride=1, padding=1))
        weights = F.pixel_unshuffle(logits, 2).unflatten(1, (-1, 4)).softmax(2)  # (B, C, 4, H/2, W/2)
        return (self.values(x).unflatten(1, (-1, 4)) * weights).sum(2)
