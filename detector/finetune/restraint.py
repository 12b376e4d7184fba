"""Moving carried-over tensors gently and fresh ones at the full rate, in one run and with any optimiser."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector.schema import FinetuneConfig

_FRESH_ROW_LENGTH = 3**-0.5  # of a kernel as PyTorch initialises it, for which the optimisers' rates are meant


class Carried(NamedTuple):
    """What a run took from its starting weights. It is plain data, which last.pt keeps."""

    shares: dict[str, float | Tensor]  # by parameter: the share of each step that it takes, or (rows,) shares
    anchors: dict[str, Tensor]  # the starting values of the parameters that are pulled back to them
    norms: list[str]  # the batch norms whose statistics stay as they are


def plan_restraint(
    model: nn.Module, taken: Collection[str], new_rows: Mapping[str, list[int]], settings: FinetuneConfig
) -> Carried:
    rate = 1.0 if settings.rate is None else settings.rate
    parameters = {name: own.detach() for name, own in model.named_parameters() if name in taken and rate < 1}
    normalised = _normalised_kernels(model)
    shares: dict[str, float | Tensor] = {}
    for name, parameter in parameters.items():
        if new_rows.get(name):
            shares[name] = torch.full([len(parameter)], rate).index_fill(0, torch.tensor(new_rows[name]), 1)
        elif name in normalised:
            # Batch norm makes a kernel's length arbitrary, and a step turns a short kernel further than a long one.
            length = float(parameter.flatten(1).norm(dim=1).mean())
            shares[name] = min(rate * length / _FRESH_ROW_LENGTH, 1)
        else:
            shares[name] = rate
    whole = {name: own for name, own in parameters.items() if not new_rows.get(name)}
    anchors = {name: own.clone() for name, own in whole.items()} if settings.memory else {}
    norms = [path for path, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]
    return Carried(
        shares, anchors, [path for path in norms if settings.keep_statistics and f"{path}.running_mean" in taken]
    )


def _normalised_kernels(model: nn.Module) -> set[str]:
    return {
        f"{path}.weight"
        for (path, module), (_, following) in pairwise(model.named_modules())
        if isinstance(module, nn.Conv2d) and isinstance(following, nn.BatchNorm2d)
    }


class Restraint:
    """Takes back part of each optimiser step. That equals a lower rate, and it can differ from row to row."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, carried: Carried, pull: float) -> None:
        """`pull` is the share of the way to their anchors that parameters go in one step, at the peak rate."""
        for path in carried.norms:
            model.get_submodule(path).eval()
        moving = {name: own.detach() for name, own in model.named_parameters() if own.requires_grad}
        self.whole, self.taken_back, self.by_row = list[Tensor](), list[float](), list[tuple[Tensor, Tensor]]()
        for name, share in ((name, share) for name, share in carried.shares.items() if name in moving):
            if isinstance(share, Tensor):
                self.by_row.append((moving[name], 1 - share.to(moving[name]).view(-1, *[1] * (moving[name].ndim - 1))))
            else:
                self.whole.append(moving[name])
                self.taken_back.append(1 - share)
        self.parameters = [*self.whole, *(parameter for parameter, _ in self.by_row)]
        self.before = [torch.empty_like(parameter) for parameter in self.parameters]
        self.pulled = [moving[name] for name in carried.anchors if name in moving]
        self.anchors = [
            torch.empty_like(moving[name]).copy_(own) for name, own in carried.anchors.items() if name in moving
        ]
        peak = float(optimizer.param_groups[0]["lr"])
        self.pull_per_rate = pull / peak if peak else 0.0
        if self.parameters:
            optimizer.register_step_pre_hook(self._remember)
            optimizer.register_step_post_hook(self._take_back)

    def _remember(self, *_: Any) -> None:
        torch._foreach_copy_(self.before, self.parameters)

    def _take_back(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self.whole:
            torch._foreach_lerp_(self.whole, self.before[: len(self.whole)], self.taken_back)
        for (parameter, taken_back), before in zip(self.by_row, self.before[len(self.whole) :], strict=True):
            parameter.lerp_(before, taken_back)
        if self.pulled:
            way_back = torch._foreach_sub(self.anchors, self.pulled)
            torch._foreach_mul_(way_back, self.pull_per_rate * optimizer.param_groups[0]["lr"])
            torch._foreach_add_(self.pulled, way_back)
