import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.registry import register

_SCOPE = 0.25  # This keeps neighbouring samples from crossing.


@register("up", "dysample", replaceable=True)
class DySample(nn.Module):
    """Upsampling that learns where to sample (Liu et al. 2023, in the linear and pixel shuffle style).

    X' = grid_sample(X, G + 0.25 × linear(X)), where G is bilinear upsampling's grid. Each group of channels has offsets
    of its own.
    """

    def __init__(self, channels: int, groups: int = 4) -> None:
        super().__init__()
        if groups < 1 or channels % groups:
            raise ValueError(f"groups must divide the {channels} channels")
        self.groups = groups
        self.offsets = nn.Conv2d(channels, groups * 2 * 4, 1)  # x and y, for the four cells that each one becomes
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)  # It starts as bilinear upsampling.

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        offsets = _SCOPE * F.pixel_shuffle(self.offsets(x).float(), 2)  # (B, 2 × groups, 2H, 2W), in cells of x
        dx, dy = offsets.reshape(batch * self.groups, 2, 2 * height, 2 * width).unbind(1)
        columns = (torch.arange(2 * width, device=x.device) + 0.5) / 2
        rows = (torch.arange(2 * height, device=x.device)[:, None] + 0.5) / 2

        # grid_sample wants the map to run from −1 to 1.
        grid = torch.stack([2 * (columns + dx) / width - 1, 2 * (rows + dy) / height - 1], -1)
        grouped = x.float().reshape(batch * self.groups, -1, height, width)
        y = F.grid_sample(grouped, grid, padding_mode="border", align_corners=False)
        return y.reshape(batch, channels, 2 * height, 2 * width).to(x.dtype)
