"""A block of your own. Try it with: --plugin examples/my_block.py model.backbone.p4.attention=squeeze_excite"""

from torch import Tensor, nn

from detector import register


@register("attention", "squeeze_excite")
class SqueezeExcite(nn.Module):
    """Scale each channel by a gate computed from every channel's mean (Hu et al. 2018)."""

    def __init__(self, channels: int, reduction: int = 4) -> None:  # `channels` is given; `reduction` is an option
        super().__init__()
        hidden = max(channels // reduction, 1)
        self.gate = nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.SiLU(), nn.Conv2d(hidden, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
