"""The plain ways to double a map's size."""

from torch import nn

from detector.registry import register


@register("up", "nearest")
def nearest() -> nn.Module:
    """Each cell is repeated."""
    return nn.Upsample(scale_factor=2.0)


@register("up", "bilinear", replaceable=True)
def bilinear() -> nn.Module:
    """Each new cell is a blend of its four nearest."""
    return nn.Upsample(scale_factor=2.0, mode="bilinear")
