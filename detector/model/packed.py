"""Faster inference on x86: each fused `Conv` as one oneDNN call, with its weights laid out beforehand."""

import copy
import platform
from typing import Any

import torch
from torch import Tensor, nn

from detector.blocks import Conv
from detector.model.network import Detector


class PackedConv(Conv):
    """Plain `conv2d` rearranges its weights on every call, and SiLU is a second pass over the output."""

    def __init__(self, fused: Any, precision: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.conv, self.norm = fused.conv, fused.norm
        self.geometry = self.conv.padding, self.conv.stride, self.conv.dilation, self.conv.groups
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight.to(precision), *self.geometry)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.packed.dtype).contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, self.packed, self.conv.bias, *self.geometry, "swish", [], "")


def for_inference(model: Detector, device: torch.device, precision: torch.dtype = torch.float32) -> Detector:
    """A fused copy, with packed layers where the CPU allows. It cannot be copied, saved or moved."""
    fused = copy.deepcopy(model).fuse().channels_last(device)
    x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    if device.type != "cpu" or not x86:
        return fused
    if precision == torch.float32 or (precision == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        for path in [path for path, module in fused.named_modules(remove_duplicate=False) if type(module) is Conv]:
            fused.set_submodule(path, PackedConv(fused.get_submodule(path), precision))
    return fused
