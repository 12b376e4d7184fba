import torch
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
        self.mlp = nn.Sequential(
            nn.Conv2d(channels, hidden, 1, bias=False), nn.ReLU(), nn.Conv2d(hidden, channels, 1, bias=False)
        )
        self.spatial = nn.Conv2d(2, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x * torch.sigmoid(self.mlp(x.mean((2, 3), keepdim=True)) + self.mlp(x.amax((2, 3), keepdim=True)))
        return x * torch.sigmoid(self.spatial(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)))
