"""Parameters and arithmetic, stage by stage."""

import copy
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detector.model.stage import Stage


class Cost(NamedTuple):
    parameters: int
    gflops: float


def _bilinear_flops(*_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 8 * prod(out_shape)  # four multiply-adds for each sampled value


def stage_costs(model: nn.Module, height: int, width: int) -> dict[str, Cost]:
    """Each stage's cost on one image, with `total` last. A multiply-add counts as two operations.

    Convolutions, matrix products and deformable sampling count. Batch norm, which fuses away, does not.
    """
    model, flops = copy.deepcopy(model).cpu().eval(), Counter[str]()
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.grid_sampler_2d: _bilinear_flops})
    stages = dict(_stages(model))
    for name, stage in stages.items():
        stage.register_forward_pre_hook(lambda *_, name=name: flops.subtract({name: counter.get_total_flops()}))
        stage.register_forward_hook(lambda *_, name=name: flops.update({name: counter.get_total_flops()}))
    with counter, torch.no_grad():
        model(torch.zeros(1, 3, height, width))
    flops["total"] = counter.get_total_flops()
    return {
        name: Cost(sum(parameter.numel() for parameter in stage.parameters()), flops[name] / 1e9)
        for name, stage in (stages | {"total": model}).items()
    }


def _stages(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    found = []
    for name, child in module.named_children():
        holds_stages = any(isinstance(inner, Stage) for inner in list(child.modules())[1:])
        found += _stages(child, f"{prefix}{name}.") if holds_stages else [(prefix + name, child)]
    return found
