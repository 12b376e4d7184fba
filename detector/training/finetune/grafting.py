"""Adding parts to a trained model without undoing it.

1. A new layer that has a `start_neutral()` method calls it. A gate then lets a fixed share of every value through.
2. A stage that still computes something else is fitted to the old model's outputs, on the user's pictures. It need
   only match them up to a factor for each channel.
3. Each trained convolution makes up for such factors in its input.
4. A new head is fitted to the old one's boxes and scores.

A new level has nothing to match. The node that brings its map to the next level is fitted to pass that level's own on.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detector import log
from detector.model import Detector, to_input
from detector.model.cost import stages_of
from detector.model.heads import ClassOutput
from detector.training.finetune.fitting import (
    BATCH,
    Effort,
    as_many_as_fit,
    factors,
    fit_head,
    fit_stage,
    joined,
    missed,
)

_NEAR_ENOUGH = 1e-4  # the share of a map's energy that may be missed with no fit
_FEW = 2 * BATCH  # pictures, for what is only measured


class _Call(NamedTuple):
    """What a module was given and gave, for all the pictures."""

    inputs: tuple[Any, ...]
    output: Any


def graft(
    model: Detector, old: Detector, taken: Collection[str], pictures: Tensor, rows: Mapping[int, int], effort: Effort
) -> list[str]:
    """Make `model` compute about what `old` does. Returns the names of the tensors that have been set or fitted.

    `taken` are those that were copied from `old`, `pictures` are (N, H, W, 3) bytes on the models' device, and `rows`
    gives each known class its place among the old ones.
    """
    model.eval()
    neutral: list[str] = []
    for path, layer in model.named_modules():
        if hasattr(layer, "start_neutral") and not _is_whole(layer, path, taken):
            with torch.no_grad():
                layer.start_neutral()  # type: ignore[operator]
            neutral += [name for name in layer.state_dict(prefix=f"{path}.") if name not in taken]

    fitted: list[str] = []
    for path, stage in stages_of(model):
        if path == "head" or _is_whole(stage, path, taken):
            continue
        _compensate(model, old, set(taken) - set(fitted), pictures[:_FEW])
        own_taken = [name.removeprefix(f"{path}.") for name in taken if name.startswith(f"{path}.")]
        _measure_new_statistics(stage, own_taken, _record(model, path, pictures[:_FEW]).inputs)
        if not (counterpart := _counterpart(old, path)):
            continue
        output, wanted = _record(model, path, pictures[:_FEW]).output, _record(old, counterpart, pictures[:_FEW]).output
        are_maps = isinstance(output, Tensor) and isinstance(wanted, Tensor) and output.shape == wanted.shape
        if are_maps and missed(output, wanted) > _NEAR_ENOUGH:
            some = as_many_as_fit(pictures, _record(model, path, pictures[:1]))
            inputs, wanted = _record(model, path, some).inputs, _record(old, counterpart, some).output
            left = fit_stage(stage, own_taken, inputs, wanted, effort)
            log.info("  Fitted %s to the weights' own, to within %.1f%%.", path, 100 * left)
            fitted += list(stage.state_dict(prefix=f"{path}."))
    _compensate(model, old, set(taken) - set(fitted), pictures[:_FEW])

    fitted += _graft_head(model, old, taken, pictures, rows, effort)
    model.train()
    return [*neutral, *fitted]


def _graft_head(
    model: Detector, old: Detector, taken: Collection[str], pictures: Tensor, rows: Mapping[int, int], effort: Effort
) -> list[str]:
    new_levels = set(model.levels) - set(old.levels)
    before = {
        name: tensor.clone()
        for name, tensor in model.head.state_dict(prefix="head.").items()
        if name not in taken and not new_levels & set(name.split("."))
    }
    # A head with no NMS must find each object once, which copying scores would not teach it.
    is_comparable = model.needs_nms and old.needs_nms and model.levels[-len(old.levels) :] == old.levels
    if not before or not is_comparable:
        return []
    fit_head(model, old, taken, pictures, rows, effort)
    log.info("  Fitted the head to the weights' own.")
    # What the fit did not reach, such as a branch for new classes alone, is still as new as it was.
    after = model.head.state_dict(prefix="head.")
    return [name for name, tensor in before.items() if not torch.equal(tensor, after[name])]


def _is_whole(module: nn.Module, path: str, taken: Collection[str]) -> bool:
    return all(name in taken for name, _ in module.named_parameters(path))


def _counterpart(old: Detector, path: str) -> str | None:
    """The old stage whose output this one must give. A node that the old neck lacks must pass its level's map on."""
    if path in dict(old.named_modules()):
        return path
    level = path.rpartition(".")[2]
    of_level = [name for name, _ in stages_of(old) if name.endswith(f".{level}")]
    return of_level[-1] if of_level and level in old.levels else None


class _Recorded(Exception):
    """The rest of the model need not run."""


@torch.no_grad()
def _record(model: Detector, path: str, pictures: Tensor) -> _Call:
    calls = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        calls.append(_Call(inputs, output))
        raise _Recorded

    with model.get_submodule(path).register_forward_hook(keep):
        for part in pictures.split(BATCH):
            with suppress(_Recorded):
                model.features(to_input(part))
    if not calls:  # It is a part that only its owner calls, or none does.
        return _Call((), None)
    return joined(calls)


@torch.no_grad()
def _measure_new_statistics(stage: nn.Module, taken: Collection[str], inputs: tuple[Any, ...]) -> None:
    """New batch norms then give what they will in training, which is what the later stages must be fitted to."""
    norms = [
        own for path, own in stage.named_modules() if isinstance(own, nn.BatchNorm2d) and f"{path}.weight" not in taken
    ]
    if not norms or not inputs:
        return
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().momentum = 1
    stage(*inputs)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum


@torch.no_grad()
def _compensate(model: Detector, old: Detector, names: Collection[str], pictures: Tensor) -> None:
    """Scale the kernels among `names` to their inputs. That is done as the pictures go through, layer by layer."""
    old_inputs: dict[nn.Module, Tensor] = {}

    def remember(old_layer: nn.Module, inputs: tuple[Tensor]) -> None:
        old_inputs[old_layer] = inputs[0]

    def rescale(old_layer: Any, layer: Any, inputs: tuple[Tensor]) -> None:
        wanted = old_inputs.pop(old_layer, None)
        if wanted is not None and wanted.shape == inputs[0].shape:
            by_channel = factors(inputs[0], wanted).view(layer.groups, 1, -1, 1, 1)
            layer.weight.copy_((old_layer.weight.unflatten(0, (layer.groups, -1)) * by_channel).flatten(0, 1))

    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d) and not isinstance(layer, ClassOutput) and f"{path}.weight" in names:
                old_layer = old.get_submodule(path)
                hooks.enter_context(old_layer.register_forward_pre_hook(remember))
                hooks.enter_context(layer.register_forward_pre_hook(partial(rescale, old_layer)))
        old(to_input(pictures))
        model(to_input(pictures))
