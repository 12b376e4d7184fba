"""Folding batch norms away for inference, and checking that the model still computes the same."""

import copy
import inspect

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from detector import log
from detector.model.network import Detector

_TOLERANCE = 1e-3  # of the largest logit; rounding stays a hundred times below it


def fused(model: Detector) -> Detector:
    """A copy on the CPU, for inference only, in which every module with a `fuse()` method has run it."""
    plain = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    fast = folded(plain)
    # A block may reach inside one of its layers, or bring a `fuse` of its own that is wrong.
    if not agree(plain, fast):
        log.warning("Fusing would change this model's output, so it runs unfused.")
        return plain
    return fast


def folded(model: Detector) -> Detector:
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        if _can_fuse(module):
            module.fuse()  # type: ignore[operator]
    return model.eval().requires_grad_(False)


def _can_fuse(module: nn.Module) -> bool:
    """`fuse` is also a natural name for a layer, or for a method that joins feature maps."""
    method = getattr(module, "fuse", None)
    if not inspect.ismethod(method):
        return False
    return all(argument.default is not argument.empty for argument in inspect.signature(method).parameters.values())


@torch.no_grad()
def agree(plain: Detector, fast: Detector) -> bool:
    images = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    wanted = _float_outputs(plain, images)
    try:
        pairs = zip(wanted, _float_outputs(fast, images), strict=True)
    except (AttributeError, RuntimeError, TypeError):  # A block may read the scales of a norm that is gone.
        return False
    return not any((found - expected).abs().max() > _TOLERANCE * expected.abs().max() for expected, found in pairs)


def _float_outputs(model: Detector, images: torch.Tensor) -> list[torch.Tensor]:
    tensors = [leaf for leaf in tree_leaves(model(images)) if isinstance(leaf, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
