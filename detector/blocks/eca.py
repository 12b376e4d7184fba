import math

from torch import Tensor, nn

from detector.registry import register


@register("attention", "eca", replaceable=True)
class ECA(nn.Module):
    """Efficient channel attention: each gate sees the means of its k neighbouring channels (Wang et al. 2020)."""

    def __init__(self, channels: int, kernel: int = 0) -> None:
        """A `kernel` of 0 follows the paper's rule: (log₂ C + 1) / 2, rounded down, and then up to an odd number."""
        super().__init__()
        kernel = kernel or int((math.log2(channels) + 1) / 2) | 1
        if kernel < 1 or kernel % 2 == 0:
            raise ValueError("kernel must be odd")
        self.across = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3))[:, None]  # (B, 1, C)
        gate = self.across(means)[:, 0].sigmoid()  # (B, C)
        return x * gate[:, :, None, None]

    def start_neutral(self) -> None:
        """The gate becomes one half everywhere."""
        nn.init.zeros_(self.across.weight)
