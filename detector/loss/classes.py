"""The class term. A registered `class_loss` maps logits and their target scores, of one shape, to a loss for each."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector import registry
from detector.errors import UserError, suggest
from detector.schema import LossConfig
from detector.structures import Assignment, Targets

ClassLoss = Callable[[Tensor, Tensor], Tensor]


def _cross_entropy(logits: Tensor, scores: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, scores, reduction="none")


@registry.register("class_loss", "bce")
def bce() -> ClassLoss:
    """Binary cross-entropy."""
    return _cross_entropy


@registry.register("class_loss", "varifocal", replaceable=True)
def varifocal(alpha: float = 0.75, gamma: float = 2.0) -> ClassLoss:
    """Cross-entropy, times the target score where there is one and alpha × p^gamma elsewhere (Zhang et al. 2021)."""
    if alpha <= 0 or gamma < 0:
        raise ValueError("alpha must be above 0, and gamma at least 0")

    def loss(logits: Tensor, scores: Tensor) -> Tensor:
        focus = alpha * torch.exp(gamma * F.logsigmoid(logits))  # The gradient of p^gamma is not finite at p = 0.
        return torch.where(scores > 0, scores, focus) * _cross_entropy(logits, scores)

    return loss


class ClassTerm(nn.Module):
    """The sum of the class loss over (B, A, K) logits, without the unassigned points in ignore regions."""

    weights: Tensor | None

    def __init__(self, config: LossConfig) -> None:
        super().__init__()
        self.loss = registry.build("class_loss", config.classes, "loss.classes")
        weights = list(config.weight_by_class.values())
        self.register_buffer("weights", torch.tensor(weights) if weights else None, persistent=False)

    def forward(self, logits: Tensor, targets: Targets, assignment: Assignment) -> Tensor:
        scores = assignment.scores.flatten()  # (G × k,)
        ignored = targets.ignored.flatten()  # (B × A,)
        assigned = scores.new_zeros(ignored.numel()).index_add(0, assignment.points.flatten(), scores) > 0
        counted = assigned | ~ignored
        entries = assignment.points * logits.shape[2] + targets.classes[:, None]  # (G, k) indices into B × A × K

        if self.loss is _cross_entropy and self.weights is None:
            # For a logit x with the target t, the loss is softplus(x) − t × x. Nearly every t is zero, so the second
            # part is taken at the assigned points alone, and the targets are never laid out.
            softplus_sum = (F.softplus(logits).sum(2).flatten() * counted).sum()
            return softplus_sum - (logits.flatten().index_select(0, entries.flatten()) * scores).sum()

        every_score = scores.new_zeros(logits.numel()).index_add(0, entries.flatten(), scores).view(logits.shape)
        losses = self.loss(logits, every_score)
        if self.weights is not None:
            losses = losses * self.weights
        return (losses.sum(2).flatten() * counted).sum()


def weights_in_order(by_name: Mapping[str, float], classes: Sequence[str]) -> dict[str, float]:
    """`loss.weight_by_class` as `ClassTerm` reads it: empty, or with every class of the model in its place."""
    for name, weight in by_name.items():
        if name not in classes:
            raise UserError(f"loss.weight_by_class: there is no class '{name}'. {suggest(name, classes)}")
        if not 0 <= weight < torch.inf:
            raise UserError(f"loss.weight_by_class.{name} must be at least 0; got {weight}.")
    return {name: by_name.get(name, 1.0) for name in classes} if by_name else {}
