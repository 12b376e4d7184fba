"""Casting all of a model's kernels to half precision in one operation, where autocast takes two for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detector.blocks.exact import runs_as


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, precision: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)  # A layer that was left out has no gradient, rather than zeros.
        return tuple(_copies(tensors, precision))

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(_copies([gradient for gradient in gradients if gradient is not None], torch.float32))
        return None, *(None if gradient is None else next(copies) for gradient in gradients)


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


def cast_together(model: nn.Module, learner: nn.Module, precision: torch.dtype) -> None:
    """Make each call of `learner` cast the weights of the model's plain convolutions beforehand, for those to use."""
    layers = [layer for layer in model.modules() if _is_plain(layer)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    cast: dict[Tensor | None, Tensor] = {}

    def before(*_: Any) -> None:
        cast.update(zip(parameters, _Cast.apply(precision, *parameters), strict=True))

    def use_cast(layer: Any) -> None:
        def forward(x: Tensor) -> Tensor:
            if not cast or not torch.is_autocast_enabled(x.device.type):  # A block may ask for full precision.
                return nn.Conv2d.forward(layer, x)
            return layer._conv_forward(x, cast[layer.weight], cast.get(layer.bias))

        layer.forward = forward

    if parameters:
        learner.register_forward_pre_hook(before)
        learner.register_forward_hook(lambda *_: cast.clear(), always_call=True)
        for layer in layers:
            use_cast(layer)


def _is_plain(layer: nn.Module) -> bool:
    """Whether it is PyTorch's own convolution, on its own float32 weights, all of which are being trained."""
    if not runs_as(layer, nn.Conv2d, ("forward", "_conv_forward")) or next(layer.children(), None) is not None:
        return False
    return all(own.requires_grad and own.dtype == torch.float32 for own in layer.parameters())
