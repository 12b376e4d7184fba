"""Faster inference on x86: each fused `Conv` as one oneDNN call, with its weights laid out beforehand."""

import platform

import torch
from torch import Tensor, nn

from detector.blocks import Conv


class PackedConv(Conv):
    """Plain `conv2d` rearranges its weights on every call, and SiLU is a second pass over the output."""

    def __init__(self, fused: Conv, precision: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.conv, self.norm = fused.conv, fused.norm
        self.geometry = self.conv.padding, self.conv.stride, self.conv.dilation, self.conv.groups
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight.to(precision), *self.geometry)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.packed.dtype).contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, self.packed, self.conv.bias, *self.geometry, "swish", [], "")


def pack_convolutions(fused: nn.Module, precision: torch.dtype = torch.float32) -> None:
    """Swap the layers in place, where the CPU allows. The model can no longer be copied, saved or moved."""
    if not torch.backends.mkldnn.is_available() or platform.machine().lower() not in ("x86_64", "amd64"):
        return
    if precision == torch.float32 or (precision == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        for parent in list(fused.modules()):
            for name, child in parent.named_children():
                if type(child) is Conv:
                    setattr(parent, name, PackedConv(child, precision))
