"""Faster inference with AVX-512: each fused `Conv` as one oneDNN call, with its weights laid out beforehand."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.blocks import Conv
from detector.blocks.activations import SiLU
from detector.blocks.exact import is_exactly
from detector.engine.fast.fusing import fused
from detector.model.network import Detector


class PackedConv(Conv):
    """Plain `conv2d` rearranges its weights on every call, and SiLU is a second pass over the output."""

    def __init__(self, layer: Any, precision: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.conv, self.norm = layer.conv, layer.norm
        self.geometry = self.conv.padding, self.conv.stride, self.conv.dilation, self.conv.groups
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight.to(precision), *self.geometry)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.packed.dtype).contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, self.packed, self.conv.bias, *self.geometry, "swish", [], "")


def is_convolution_and_silu(layer: nn.Module) -> bool:
    """Whether all that is left of a layer is a zero-padded convolution and SiLU."""
    if not isinstance(layer, Conv) or not layer.is_unchanged() or not is_exactly(layer.norm, nn.Identity):
        return False
    if not is_exactly(layer.nonlinearity, SiLU):
        return False
    zero_padded = layer.conv.padding_mode == "zeros" and not isinstance(layer.conv.padding, str)
    return zero_padded and _conv_ends_in_silu(Conv.forward, Conv.convolve, SiLU.forward)


@cache
@torch.no_grad()
def _conv_ends_in_silu(*_methods: Any) -> bool:
    """A fork may edit `Conv` itself, and a plugin may replace its methods. The answer is kept for each set of them."""
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        layer, x = Conv(8, 8, 3).eval(), 10 * torch.randn(1, 8, 4, 4)
        layer.norm = nn.Identity()
        return torch.allclose(layer(x), F.silu(layer.conv(x)), atol=1e-5)


def packing_pays() -> bool:
    """With AVX2, the best layout changes with the input's size, and converting to it costs many times the gain."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def for_inference(model: Detector, device: torch.device, precision: torch.dtype = torch.float32) -> Detector:
    """A fused copy, with packed layers where the CPU allows. It cannot be copied, saved or moved."""
    fast = fused(model).channels_last(device)
    if device.type != "cpu" or not packing_pays():
        return fast
    if precision == torch.float32 or (precision == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        for path, layer in list(fast.named_modules(remove_duplicate=False)):
            if type(layer) is Conv and is_convolution_and_silu(layer):
                fast.set_submodule(path, PackedConv(layer, precision))
    return fast
