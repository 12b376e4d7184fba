from typing import Any

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from detector.blocks.activations import SiLU
from detector.blocks.exact import is_exactly, runs_as
from detector.registry import register


class Conv(nn.Module):
    """SiLU(BatchNorm(convolution(x))), padded so that only the stride changes the size."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> None:
        super().__init__()
        if min(out_channels, kernel) < 1:
            raise ValueError("a convolution's width and kernel must be at least 1")
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, groups=groups, bias=bias)
        self.norm: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.nonlinearity: nn.Module = SiLU()  # `model.activation` replaces it.

    def forward(self, x: Tensor) -> Tensor:
        return self.nonlinearity(self.norm(self.convolve(x)))

    def convolve(self, x: Tensor) -> Tensor:
        return self.conv(x)

    def is_unchanged(self) -> bool:
        """Whether it computes what this file says. A subclass or a plugin may have made it something else."""
        return runs_as(self, Conv, ("forward", "convolve")) and is_exactly(self.conv, nn.Conv2d)

    def is_foldable(self) -> bool:
        """Whether the input of its norm is known to be linear in the kernel."""
        return self.is_unchanged()

    def fold_norm(self) -> None:
        """Fold the batch norm into the convolution, for inference."""
        norm = self.norm
        if not self.is_foldable() or not is_exactly(norm, nn.BatchNorm2d):
            return
        if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats:
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, norm), nn.Identity()

    @property
    def fuse(self) -> Any:
        """`fold_norm`, unless a subclass has a layer of this name, which a plain method would hide."""
        return self._modules.get("fuse", self.fold_norm)


def linear_conv(in_channels: int, out_channels: int, kernel: int = 1, groups: int = 1) -> Conv:
    """BatchNorm(convolution(x)), with no activation."""
    layer = Conv(in_channels, out_channels, kernel, groups=groups)
    layer.nonlinearity = nn.Identity()
    return layer


@register("down", "conv")
def strided_conv(in_channels: int, out_channels: int, kernel: int = 3) -> Conv:
    """A convolution of stride 2, with batch norm and SiLU."""
    return Conv(in_channels, out_channels, kernel, stride=2)
