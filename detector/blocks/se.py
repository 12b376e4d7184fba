from torch import Tensor, nn

from detector.registry import register


@register("attention", "se", replaceable=True)
class SE(nn.Module):
    """Squeeze and excitation: x × σ(W₂ ReLU(W₁ mean x)), with the mean over positions (Hu et al. 2018)."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        if reduction < 1:
            raise ValueError("reduction must be at least 1")
        hidden = max(channels // reduction, 1)
        self.squeeze = nn.Linear(channels, hidden)
        self.excite = nn.Linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.excite(self.squeeze(x.mean((2, 3))).relu()).sigmoid()  # (B, C)
        return x * gate[:, :, None, None]

    def start_neutral(self) -> None:
        """The gate no longer depends on the input."""
        nn.init.zeros_(self.excite.weight)
