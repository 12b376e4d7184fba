"""Changing parts of a trained model without undoing it.

1. A new layer that has a `start_neutral()` method calls it. A gate then lets a fixed share of every value through.
2. A stage that still gives something else is fitted to the old model's outputs, on the user's pictures. It need
   only match them up to a factor for each channel.
3. Each trained convolution makes up for such factors in its input.
4. A new head is fitted to the old one's boxes and scores.

A new level has nothing to match. The node that brings its map to the next level is fitted to pass that level's own on.
"""

import copy
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detector import log
from detector.model import Detector, to_input
from detector.model.cost import stages_of
from detector.model.heads import ClassOutput
from detector.training.finetune.fitting import (
    BATCH,
    Call,
    Effort,
    as_many_as_fit,
    factors,
    fit_head,
    fit_stage,
    joined,
    missed,
)

# Both are shares of a map's energy that are missed.
_NEAR_ENOUGH = 0.01  # Up to this, a stage needs no fit.
_UNRELATED = 0.1  # Beyond this, an input comes from a layer that has not been fitted yet.
_FEW = 2 * BATCH  # pictures, for what is only measured


def graft(
    model: Detector, old: Detector, taken: Collection[str], pictures: Tensor, rows: Mapping[int, int], effort: Effort
) -> list[str]:
    """Make `model` compute about what `old` does. Returns the names of the tensors that have been set or fitted.

    `taken` are those that were copied from `old`, `pictures` are (N, H, W, 3) bytes on the models' device, and `rows`
    gives each known class its place among the old ones.
    """
    model.eval()
    neutral = _start_neutral(model, taken)
    fitted: list[str] = []
    for path, stage in stages_of(model):
        if path == "head":
            continue
        _compensate(model, old, set(taken) - set(fitted), pictures[:_FEW], unfitted=path)
        if _graft_stage(model, old, path, taken, pictures, effort):
            fitted += list(stage.state_dict(prefix=f"{path}."))
    _compensate(model, old, set(taken) - set(fitted), pictures[:_FEW])
    fitted += _graft_head(model, old, taken, pictures, rows, effort)
    model.train()
    return [*neutral, *fitted]


@torch.no_grad()
def _start_neutral(model: Detector, taken: Collection[str]) -> list[str]:
    neutral = []
    for path, layer in model.named_modules():
        if hasattr(layer, "start_neutral"):
            new = [name for name in layer.state_dict(prefix=f"{path}.") if name not in taken]
            if new:
                layer.start_neutral()  # type: ignore[operator]
                neutral += new
    return neutral


def _graft_stage(
    model: Detector, old: Detector, path: str, taken: Collection[str], pictures: Tensor, effort: Effort
) -> bool:
    """Returns whether the stage at `path` has been fitted."""
    stage, few = model.get_submodule(path), pictures[:_FEW]
    trained_within = [name.removeprefix(f"{path}.") for name in taken if name.startswith(f"{path}.")]
    _measure_new_statistics(model, path, taken, few)
    counterpart = _counterpart(old, path)
    if not counterpart or not any(parameter.requires_grad for parameter in stage.parameters()):
        return False
    output, wanted = _record(model, path, few).output, _record(old, counterpart, few).output
    if not (isinstance(output, Tensor) and isinstance(wanted, Tensor) and output.shape == wanted.shape):
        return False
    missed_before = missed(output, wanted)
    if missed_before <= _NEAR_ENOUGH:
        return False

    unfitted = copy.deepcopy(stage.state_dict())
    some = as_many_as_fit(pictures, _record(model, path, pictures[:1]))
    lesson = _record(model, path, some)._replace(output=_record(old, counterpart, some).output)
    fit_stage(stage, trained_within, lesson, effort)
    missed_after = missed(_record(model, path, few).output, wanted)
    if not missed_after < missed_before:  # A short fit can leave a stage worse than it found it.
        stage.load_state_dict(unfitted)
        return False
    log.info("  Fitted %s to the weights' own, to within %.1f%%.", path, 100 * missed_after)
    return True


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
def _record(model: Detector, path: str, pictures: Tensor) -> Call:
    calls = []

    def keep(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls.append(Call(args, kwargs, output))
        raise _Recorded

    with model.get_submodule(path).register_forward_hook(keep, with_kwargs=True):
        for part in pictures.split(BATCH):
            with suppress(_Recorded):
                model.features(to_input(part))
    if not calls:  # It is a part that only its owner calls, or none does.
        return Call((), {}, None)
    return joined(calls)


@torch.no_grad()
def _measure_new_statistics(model: Detector, path: str, taken: Collection[str], pictures: Tensor) -> None:
    """New batch norms then give what they will in training, which is what the later stages must be fitted to."""
    stage = model.get_submodule(path)
    layers = stage.named_modules(prefix=path)
    norms = [layer for name, layer in layers if isinstance(layer, nn.BatchNorm2d) and f"{name}.weight" not in taken]
    if not norms or (call := _record(model, path, pictures)).output is None:
        return
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train()
        norm.momentum = 1
    stage(*call.args, **call.kwargs)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval()
        norm.momentum = momentum


@torch.no_grad()
def _compensate(
    model: Detector, old: Detector, names: Collection[str], pictures: Tensor, unfitted: str | None = None
) -> None:
    """Scale the kernels among `names` to their inputs. That is done as the pictures go through, layer by layer.

    `unfitted` is a stage whose new layers may still give noise, which no kernel in it should be scaled to.
    """
    old_inputs: dict[str, Tensor] = {}

    def remember(path: str, old_layer: nn.Module, inputs: tuple[Tensor]) -> None:
        old_inputs.setdefault(path, inputs[0])  # A layer that is called twice goes by its first call.

    def rescale(path: str, layer: Any, inputs: tuple[Tensor]) -> None:
        wanted = old_inputs.pop(path, None)
        if wanted is None or wanted.shape != inputs[0].shape:
            return
        kernel = old.get_parameter(f"{path}.weight")
        if unfitted and path.startswith(f"{unfitted}.") and missed(inputs[0], wanted) > _UNRELATED:
            layer.weight.copy_(kernel)
            return
        by_channel = factors(inputs[0], wanted).view(layer.groups, 1, -1, 1, 1)
        layer.weight.copy_((kernel.unflatten(0, (layer.groups, -1)) * by_channel).flatten(0, 1))

    with ExitStack() as hooks:
        for path, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d) and not isinstance(layer, ClassOutput) and f"{path}.weight" in names:
                hooks.enter_context(old.get_submodule(path).register_forward_pre_hook(partial(remember, path)))
                hooks.enter_context(layer.register_forward_pre_hook(partial(rescale, path)))
        old(to_input(pictures))
        model(to_input(pictures))
