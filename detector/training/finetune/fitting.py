"""Teaching a new stage or head to give what the trained one in its place gave. Shapes: N pictures, A anchor points."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from detector.boxes import BoxPair
from detector.model import Detector, to_input
from detector.schema import FinetuneConfig
from detector.structures import Features, Predictions
from detector.training.finetune.restraint import plan_restraint, restrain
from detector.training.optimisers import muon

BATCH = 8
_WARMUP_STEPS = 10
_BOX_WEIGHT = 5
_MOST_BYTES = 1 << 29
_TRAINED_RATE = 0.2  # of a stage's trained layers, beside its new ones


class Effort(NamedTuple):
    """The most that one fit may take."""

    steps: int
    seconds: float


class Call(NamedTuple):
    """What a module was given and gave, for all the pictures."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class _Answers(NamedTuple):
    """What the old head says at each point."""

    boxes: Tensor  # (N, A, 4)
    bins: Tensor | None  # (N, A, 4, R) probabilities, if it has YOLOv8's kind of boxes
    scores: Tensor  # (N, A, known classes)
    weights: Tensor  # (N, A): a box matters where anything is seen.


def joined(batches: Sequence[Any]) -> Any:
    """Nests of tensors that are alike, as one that holds the pictures of them all."""
    return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *batches)


def as_many_as_fit(pictures: Tensor, maps_of_one: Any) -> Tensor:
    """The first of the pictures, so that such maps of them all take a bounded amount of memory."""
    size = sum(own.nbytes for own in tree_leaves(maps_of_one) if isinstance(own, Tensor))
    return pictures[: max(_MOST_BYTES // size, BATCH)]


def factors(new: Tensor, old: Tensor) -> Tensor:
    """(C, 1, 1): what each channel of (B, C, H, W) `new` is best multiplied by, to give `old`."""
    return (((new * old).sum((0, 2, 3)) + 1e-6) / (new.square().sum((0, 2, 3)) + 1e-6))[:, None, None]


def missed(new: Tensor, old: Tensor) -> float:
    """The share of the energy of `old` that no factors can give."""
    return float((new * factors(new, old) - old).square().sum() / old.square().sum().clamp(min=1e-12))


def fit_stage(stage: nn.Module, taken: Collection[str], lesson: Call, effort: Effort) -> None:
    """Teach the stage to give the lesson's output for its arguments. `taken` names its trained tensors, within it."""
    energy = lesson.output.square().mean().clamp(min=1e-12)

    def loss(chosen: Tensor) -> Tensor:
        args, kwargs, wanted = _of_pictures(lesson, chosen)
        output = stage(*args, **kwargs)
        return (output * factors(output, wanted).detach().abs() - wanted).square().mean() / energy

    _fit(stage, taken, _TRAINED_RATE, loss, len(lesson.output), effort)


def fit_head(
    model: Detector, old: Detector, taken: Collection[str], pictures: Tensor, rows: Mapping[int, int], effort: Effort
) -> None:
    """Levels that the old model lacks are the finest, so their points come first. They are taught to find nothing."""
    with torch.no_grad():
        pictures = as_many_as_fit(pictures, model.features(to_input(pictures[:1])))
        pictures = as_many_as_fit(pictures, _answers(old, pictures[:1], rows))
        features = joined([model.features(to_input(part)) for part in pictures.split(BATCH)])
        answers = joined([_answers(old, part, rows) for part in pictures.split(BATCH)])

    # A new level has most of the points and little to learn, so most steps leave it out if the head allows that.
    fewer = {level: features[level] for level in old.levels}
    turns = cycle([features, fewer, fewer, fewer] if _takes(model.head, _of_pictures(fewer, slice(1))) else [features])

    known = torch.tensor(list(rows), dtype=torch.int64, device=pictures.device)

    def loss(chosen: Tensor) -> Tensor:
        predictions = model.head(_of_pictures(next(turns), chosen))
        own, own_bins = model.decode(predictions), _bins(predictions)
        wanted = _of_pictures(answers, chosen)
        new_points = own.boxes.shape[1] - wanted.boxes.shape[1]
        box_losses = _BOX_WEIGHT * (1 - BoxPair(own.boxes[:, new_points:], wanted.boxes).ciou())  # (B, A)
        if own_bins is not None and wanted.bins is not None and own_bins.shape[3] == wanted.bins.shape[3]:
            # The right mean could come from any distribution, and training would then begin by undoing it.
            box_losses = box_losses - (wanted.bins * own_bins[:, new_points:].log_softmax(3)).sum(3).mean(2)
        targets = F.pad(wanted.scores, (0, 0, new_points, 0))
        class_sum = F.binary_cross_entropy(own.scores.index_select(2, known), targets, reduction="sum")
        return ((box_losses * wanted.weights).sum() + class_sum) / wanted.weights.sum().clamp(min=1)

    # The optimiser knows a head by its name. Any branches that were taken are right already, and stay as they are.
    _fit(nn.ModuleDict({"head": model.head}), taken, 0, loss, len(pictures), effort)


def _answers(old: Detector, pictures: Tensor, rows: Mapping[int, int]) -> _Answers:
    predictions = old(to_input(pictures))
    found, logits = old.decode(predictions), _bins(predictions)
    bins = None if logits is None else logits.softmax(3).half()
    return _Answers(found.boxes, bins, found.scores[..., list(rows.values())], found.scores.amax(2))


def _bins(predictions: Any) -> Tensor | None:
    """The (B, A, 4, R) box logits of a head that has YOLOv8's kind."""
    return predictions.box_logits if isinstance(predictions, Predictions) else None


@torch.no_grad()
def _takes(head: nn.Module, features: Features) -> bool:
    try:
        head(features)
    except (LookupError, RuntimeError, ValueError):
        return False
    return True


def _of_pictures(maps: Any, chosen: Tensor | slice) -> Any:
    return tree_map(lambda own: own[chosen] if isinstance(own, Tensor) else own, maps)


def _fit(
    module: nn.Module,
    taken: Collection[str],
    rate: float,
    loss: Callable[[Tensor], Tensor],
    pictures: int,
    effort: Effort,
) -> None:
    """The tensors that were `taken` move at `rate`."""
    optimizer = muon(module, torch.float32, weight_decay=0)
    peaks = [group["lr"] for group in optimizer.param_groups]
    module.train()
    settings = FinetuneConfig(rate, keep_statistics=True, memory=0, classes={}, fit_steps=0)
    restrain(module, optimizer, plan_restraint(module, dict.fromkeys(taken, rate), {}, settings), pull=0)
    started = time.monotonic()
    # The batches are drawn beforehand, so that no step waits for the device.
    batches = torch.rand(effort.steps, pictures).argsort(1)[:, :BATCH].to(next(module.parameters()).device)
    for step, chosen in enumerate(batches):
        left = 1 - max(step / effort.steps, (time.monotonic() - started) / effort.seconds)
        if left <= 0:
            break
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min((step + 1) / _WARMUP_STEPS, left)
        loss(chosen).backward()
        optimizer.step()
        optimizer.zero_grad()
    module.eval()
