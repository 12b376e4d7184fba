import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.registry import register


@register("attention", "cbam")
class CBAM(nn.Module):
    """Channel attention, then spatial attention (Enhanced YOLOv8n, equations 4 to 7).

    F'  = F  × σ(MLP(mean F) + MLP(max F))    with the mean and max taken over positions
    F'' = F' × σ(conv [mean F'; max F'])      with the mean and max taken over channels
    """

    def __init__(self, channels: int, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__()
        if reduction < 1 or kernel % 2 == 0:
            raise ValueError("reduction must be at least 1, and kernel odd")
        hidden = max(channels // reduction, 1)
        squeeze = nn.Linear(channels, hidden, bias=False)
        expand = nn.Linear(hidden, channels, bias=False)
        self.mlp = nn.Sequential(squeeze, nn.ReLU(), expand)
        self.spatial = nn.Conv2d(2, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # Both give the same maximum. The pool has the faster gradient, and amax exports at any size.
        channel_max = F.adaptive_max_pool2d(x, 1).flatten(1) if self.training else x.amax((2, 3))  # (B, C)
        x = x.permute(0, 2, 3, 1)  # (B, H, W, C), which is how the map lies in memory
        channel_mean = x.mean((1, 2))  # (B, C)
        channel_gate = torch.sigmoid(self.mlp(channel_mean) + self.mlp(channel_max))  # (B, C)
        x = x * channel_gate[:, None, None, :]  # F'

        position_mean = x.mean(3)  # (B, H, W)
        position_max = x.max(3).values  # (B, H, W)
        summary = torch.stack([position_mean, position_max], 1)  # (B, 2, H, W)
        position_gate = torch.sigmoid(self.spatial(summary))[:, 0]  # (B, H, W)
        x = x * position_gate[:, :, :, None]  # F''
        return x.permute(0, 3, 1, 2)  # (B, C, H, W)

    def start_neutral(self) -> None:
        """Both gates become one half everywhere."""
        squeeze, expand = self.mlp.parameters()
        nn.init.zeros_(expand)
        nn.init.zeros_(self.spatial.weight)
        # Means and maxima are positive, and alike for all images. A unit that began below zero would never learn.
        nn.init.uniform_(squeeze, 0, 2 / squeeze.shape[1])
