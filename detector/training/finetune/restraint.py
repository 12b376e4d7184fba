"""Moving carried-over tensors gently and fresh ones at the full rate, in one run and with any optimiser."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector.schema import FinetuneConfig
from detector.training.muon import normalised_kernels

_FRESH_ROW_LENGTH = 3**-0.5  # of a kernel as PyTorch initialises it, for which the optimisers' rates are meant


class Carried(NamedTuple):
    """What a run took from its starting weights. It is plain data, which last.pt keeps."""

    shares: dict[str, float | Tensor]  # by parameter: the share of each step that it takes, or (rows,) shares
    anchors: dict[str, Tensor]  # the starting values of the parameters that are pulled back to them
    norms: list[str]  # the batch norms whose statistics stay as they are


NOTHING_CARRIED = Carried({}, {}, [])


def plan_restraint(
    model: nn.Module, rates: Mapping[str, float], new_rows: Mapping[str, list[int]], settings: FinetuneConfig
) -> Carried:
    """`rates` gives each tensor that was carried over its share of the full rate."""
    parameters = {name: own.detach() for name, own in model.named_parameters() if rates.get(name, 1) < 1}
    normalised = normalised_kernels(model)
    shares: dict[str, float | Tensor] = {}
    for name, parameter in parameters.items():
        rate = rates[name]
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
    kept = [path for path in norms if f"{path}.running_mean" in rates] if settings.keep_statistics else []
    return Carried(shares, anchors, kept)


def restrain(model: nn.Module, optimizer: torch.optim.Optimizer, carried: Carried, pull: float) -> None:
    """Hook the restraint onto the optimiser's steps.

    `pull` is the share of the way to their anchors that parameters go in one step, at the peak learning rate.
    """
    for path in carried.norms:
        model.get_submodule(path).eval()
    moving = {name: own.detach() for name, own in model.named_parameters() if own.requires_grad}
    shares = [(moving[name], share) for name, share in carried.shares.items() if name in moving]
    if whole := [(parameter, 1 - share) for parameter, share in shares if not isinstance(share, Tensor)]:
        _take_back(optimizer, whole)
    if by_row := [(own, 1 - _as_rows(share, own)) for own, share in shares if isinstance(share, Tensor)]:
        _take_back(optimizer, by_row)
    if anchored := [(moving[name], anchor) for name, anchor in carried.anchors.items() if name in moving]:
        _pull_back(optimizer, anchored, pull)


def _as_rows(shares: Tensor, parameter: Tensor) -> Tensor:
    """(rows,) to a shape that broadcasts over the parameter."""
    return shares.to(parameter).view(-1, *[1] * (parameter.ndim - 1))


def _take_back(optimizer: torch.optim.Optimizer, parts: Sequence[tuple[Tensor, Any]]) -> None:
    """Undo a part of each parameter's step. That equals a lower rate, and it can differ from row to row."""
    parameters, undone = (list(column) for column in zip(*parts, strict=True))
    before = [torch.empty_like(parameter) for parameter in parameters]

    def remember(*_: Any) -> None:
        torch._foreach_copy_(before, parameters)

    def undo(*_: Any) -> None:
        torch._foreach_lerp_(parameters, before, undone)

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(undo)


def _pull_back(optimizer: torch.optim.Optimizer, anchored: Sequence[tuple[Tensor, Tensor]], pull: float) -> None:
    """Weight decay towards the starting values rather than zero. Like that, it follows the learning rate."""
    parameters = [parameter for parameter, _ in anchored]
    anchors = [torch.empty_like(parameter).copy_(anchor) for parameter, anchor in anchored]  # on its device
    peak = float(optimizer.param_groups[0]["lr"])

    def decay(*_: Any) -> None:
        way_back = torch._foreach_sub(anchors, parameters)
        torch._foreach_mul_(way_back, optimizer.param_groups[0]["lr"] * (pull / peak))
        torch._foreach_add_(parameters, way_back)

    if peak:
        optimizer.register_step_post_hook(decay)
