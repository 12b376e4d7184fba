"""Parameters and arithmetic, stage by stage."""

import copy
from collections import Counter
from math import prod
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from detector.model.network import Detector
from detector.model.stage import Stage

# Bilinear sampling takes four multiply-adds for each value.
_FORMULAS = {**flop_registry, torch.ops.aten.grid_sampler_2d: lambda *_, out_val, **__: 8 * prod(out_val.shape)}


@torch.inference_mode(False)  # In that mode, a convolution would pass by under another name.
def stage_costs(model: Detector, height: int, width: int) -> dict[str, dict[str, Any]]:
    """Each stage's `parameters` and `gflops` on one image, with `total` last. A multiply-add is two operations.

    Convolutions, matrix products and deformable sampling count. Batch norm, which fuses away, does not, and nor does
    the arithmetic of a branch that only training needs.
    """
    model = copy.deepcopy(model).cpu().eval()
    counter, stages = _Counter(), stages_of(model)
    for name, stage in stages:
        counter.watch(name, stage)
    with counter, torch.no_grad():
        model.detect(torch.zeros(1, 3, height, width))
    costs = {name: _cost(stage, counter.flops[name]) for name, stage in stages}
    return costs | {"total": _cost(model, counter.flops.total())}


class _Counter(TorchDispatchMode):
    """Gives each operation to the stage that was entered last."""

    def __init__(self) -> None:
        super().__init__()
        self.stage, self.flops = "", Counter[str]()

    def watch(self, name: str, stage: nn.Module) -> None:
        for module in stage.modules():
            module.register_forward_pre_hook(lambda *_: setattr(self, "stage", name))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(function.overloadpacket):
            self.flops[self.stage] += formula(*args, **(kwargs or {}), out_val=output)
        return output

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To keep its compiler out, PyTorch would import it, which takes seconds.


def _cost(module: nn.Module, flops: int) -> dict[str, Any]:
    return {"parameters": sum(parameter.numel() for parameter in module.parameters()), "gflops": flops / 1e9}


def stages_of(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    found = []
    for name, child in module.named_children():
        holds_stages = any(isinstance(inner, Stage) for inner in list(child.modules())[1:])
        is_container = type(child) is nn.ModuleDict
        found += stages_of(child, f"{prefix}{name}.") if holds_stages or is_container else [(prefix + name, child)]
    return found
