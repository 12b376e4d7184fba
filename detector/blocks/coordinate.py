import torch
from torch import Tensor, nn

from detector.blocks.conv import Conv
from detector.registry import register


@register("attention", "coordinate", replaceable=True)
class CoordinateAttention(nn.Module):
    """A gate for each row and one for each column of every channel (Hou et al. 2021).

    y(i, j) = x(i, j) × gʰ(i) × gʷ(j). The gates come from the rows' and the columns' means, through one shared layer.
    """

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        if reduction < 1:
            raise ValueError("reduction must be at least 1")
        hidden = max(channels // reduction, 8)
        self.shared = Conv(channels, hidden)
        self.shared.nonlinearity = nn.Hardswish()
        self.rows = nn.Conv2d(hidden, channels, 1)
        self.columns = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        means = torch.cat([x.mean(3), x.mean(2)], 2)[..., None]  # (B, C, H + W, 1)
        of_rows, of_columns = self.shared(means).split([height, width], 2)
        row_gate = self.rows(of_rows).sigmoid()  # (B, C, H, 1)
        column_gate = self.columns(of_columns).sigmoid().transpose(2, 3)  # (B, C, 1, W)
        return x * row_gate * column_gate

    def start_neutral(self) -> None:
        """Both gates become the same everywhere."""
        nn.init.zeros_(self.rows.weight)
        nn.init.zeros_(self.columns.weight)
