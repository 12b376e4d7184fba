import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.registry import register


@register("attention", "cbam")
class CBAM(nn.Module):
    """Channel attention, then spatial attention (Enhanced YOLOv8n, equations 4 to 7).

    F' = F × σ(MLP(mean F) + MLP(max F)) over positions, and F'' = F' × σ(conv [mean F'; max F']) over channels.
    """

    def __init__(self, channels: int, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__()
        if reduction < 1 or kernel % 2 == 0:
            raise ValueError("reduction must be at least 1, and kernel odd")
        hidden = max(channels // reduction, 1)
        squeeze, expand = nn.Linear(channels, hidden, bias=False), nn.Linear(hidden, channels, bias=False)
        self.mlp = nn.Sequential(squeeze, nn.ReLU(), expand)
        self.spatial = nn.Conv2d(2, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # The same maximum either way: the pool has the faster gradient, and amax exports at any size.
        strongest = F.adaptive_max_pool2d(x, 1).flatten(1) if self.training else x.amax((2, 3))
        x = x.permute(0, 2, 3, 1)  # channels last, as they lie in memory
        x = x * torch.sigmoid(self.mlp(x.mean((1, 2))) + self.mlp(strongest))[:, None, None]
        summary = torch.stack([x.mean(3), x.max(3).values], 1)
        return (x * torch.sigmoid(self.spatial(summary))[:, 0, :, :, None]).permute(0, 3, 1, 2)
