"""What `model.activation` can put after each `Conv`'s norm."""

import torch.nn.functional as F
from torch import Tensor, nn

from detector.registry import register


@register("activation", "silu")
class SiLU(nn.Module):
    """x × σ(x), which all the YOLO models here use."""

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x, inplace=not self.training)  # Only the gradient needs x.


@register("activation", "relu", replaceable=True)
def relu() -> nn.Module:
    """max(x, 0), which every accelerator has."""
    return nn.ReLU()


@register("activation", "leaky_relu", replaceable=True)
def leaky_relu(slope: float = 0.1) -> nn.Module:
    """max(x, slope × x)."""
    return nn.LeakyReLU(slope)


@register("activation", "hardswish", replaceable=True)
def hardswish() -> nn.Module:
    """x × clamp(x + 3, 0, 6) / 6 (MobileNetV3, Howard et al. 2019)."""
    return nn.Hardswish()


@register("activation", "mish", replaceable=True)
def mish() -> nn.Module:
    """x × tanh(softplus(x)) (Misra 2019)."""
    return nn.Mish()
