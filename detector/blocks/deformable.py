import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.blocks.c2f import Bottleneck, C2f
from detector.blocks.conv import Conv
from detector.blocks.exact import runs_as
from detector.registry import register


def deform_conv2d(x: Tensor, offsets: Tensor, masks: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """y(p) = Σₖ wₖ · x(p + pₖ + Δpₖ) · mₖ, at stride 1, sampled bilinearly with zeros outside the map.

    x is (B, C, H, W), offsets (B, 2 × taps, H, W) as (dy, dx) pairs, masks (B, taps, H, W), and weight
    (out, C, kernel, kernel).
    """
    batch, _, height, width = x.shape
    kernel = weight.shape[-1]
    taps = kernel * kernel
    # Half precision cannot tell neighbouring cells of a large map apart.
    exact = torch.promote_types(x.dtype, torch.float32)
    rows = torch.arange(height, device=x.device)[:, None]  # (H, 1)
    columns = torch.arange(width, device=x.device)  # (W,)
    tap = torch.arange(taps, device=x.device)[:, None, None]  # (taps, 1, 1)

    # These are the places p + pₖ + Δpₖ, each (B, taps, H, W).
    dy, dx = offsets.to(exact).unflatten(1, (taps, 2)).unbind(2)
    sample_y = dy + (tap // kernel - kernel // 2) + rows
    sample_x = dx + (tap % kernel - kernel // 2) + columns

    # grid_sample wants the map to run from −1 to 1.
    grid = torch.stack([(2 * sample_x + 1) / width - 1, (2 * sample_y + 1) / height - 1], -1)
    samples = F.grid_sample(x.to(exact).contiguous(), grid.flatten(1, 2), align_corners=False)  # (B, C, taps × H, W)
    samples = samples * masks.flatten(1, 2)[:, None]

    patches = samples.reshape(batch, -1, height * width)  # (B, C × taps, H × W)
    kernels = weight.flatten(1).expand(batch, -1, -1)  # (B, out, C × taps)
    y = (kernels @ patches).unflatten(2, (height, width))
    return y if bias is None else y + bias.to(y.dtype)[:, None, None]


class DeformableConv(Conv):
    """A modulated deformable convolution, then batch norm and SiLU (Enhanced YOLOv8n, equation 3)."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int = 3) -> None:
        super().__init__(in_channels, out_channels, kernel, bias=True)
        self.taps = kernel * kernel
        self.offsets_and_masks = nn.Conv2d(in_channels, 3 * self.taps, kernel, padding=kernel // 2)
        for parameter in self.offsets_and_masks.parameters():
            nn.init.zeros_(parameter)  # It starts as a plain convolution.

    def convolve(self, x: Tensor) -> Tensor:
        offsets, masks = self.offsets_and_masks(x).split([2 * self.taps, self.taps], 1)
        y = deform_conv2d(x, offsets, masks.sigmoid(), self.conv.weight, self.conv.bias)
        return y.contiguous(memory_format=torch.channels_last)

    def start_neutral(self) -> None:
        """Compute what a plain convolution with this kernel does. The masks start at one half."""
        assert self.conv.bias is not None
        self.conv.weight.mul_(2)
        self.conv.bias.zero_()

    def is_foldable(self) -> bool:
        return runs_as(self, DeformableConv, ("forward", "convolve"))


@register("block", "c2f_dcn")
def c2f_dcn(in_channels: int, out_channels: int, depth: int, shortcut: bool) -> C2f:
    """C2f-DCNv2: both convolutions of each bottleneck are deformable."""
    half = out_channels // 2
    return C2f(in_channels, half, out_channels, depth, lambda: Bottleneck(half, shortcut, conv=DeformableConv))
