"""Muon (Jordan et al. 2024): momentum whose update is made nearly orthogonal, so that no direction dominates."""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from detector.training.orthogonal import PaddedGroups, divided, end_to_end, orthogonalise_by_shape

_FULL_RATE_INPUTS = 8
# Padding triples the arithmetic. That pays only for a model of up to this many weights, which leaves a GPU waiting.
_MOST_PADDED = 5_000_000


def normalised_kernels(model: nn.Module) -> dict[str, Tensor]:
    """The weights, by name, of each convolution that batch norm directly follows. Only their direction matters."""
    kernels: dict[str, Tensor] = {}
    for (path, module), (_, following) in pairwise(model.named_modules()):
        if isinstance(module, nn.Conv2d) and isinstance(following, nn.BatchNorm2d):
            kernels[f"{path}.weight"] = module.weight
    return kernels


class Muon(torch.optim.Optimizer):
    """Muon on groups marked `orthogonal`, with each kernel read as (out, rest), and Adam on the others."""

    _step_supports_amp_scaling = True  # The scaler then hands over `found_inf`, rather than wait to read it.

    def __init__(
        self, groups: list[dict[str, Any]], adam_lr: float, precision: torch.dtype, at_full_rate: Collection[Tensor]
    ) -> None:
        """A group is Adam's unless it says otherwise. `at_full_rate` are exempt from `_adam_share`."""
        # `fused` makes PyTorch load the step counts onto the device.
        super().__init__(groups, {"orthogonal": False, "lr": adam_lr, "fused": True})
        self.precision = torch.bfloat16 if precision == torch.bfloat16 else torch.float32
        self.at_full_rate = set(at_full_rate)
        self._padded: dict[tuple[torch.Size, ...], PaddedGroups] = {}  # by the shapes of the matrices

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Gradients must be unscaled already. A step whose gradients overflowed changes nothing."""
        overflowed = getattr(self, "found_inf", None)
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters and group["orthogonal"]:
                self._muon(group, parameters, overflowed)
            elif parameters:
                self._adam(group, parameters, overflowed)

    def _muon(self, group: dict[str, Any], parameters: list[Any], overflowed: Tensor | None) -> None:
        # Each kernel is taken with its input channels last, as it lies in memory.
        weights = [parameter.movedim(1, -1) for parameter in parameters]
        gradients = [parameter.grad.movedim(1, -1) for parameter in parameters]
        momenta = [momentum.movedim(1, -1) for momentum in self._buffers(parameters, "momentum")]
        lr = group["lr"]
        if overflowed is not None:
            # A rate of zero leaves the weights alone, and a gradient equal to the momentum leaves that alone.
            lr = lr * (overflowed == 0)
            harmless = torch.where(overflowed > 0, end_to_end(momenta), end_to_end(gradients))
            gradients = divided(harmless, [weight.shape for weight in weights])
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"])  # This is Nesterov's look ahead.

        updates = self._orthogonalise([gradient.flatten(1) for gradient in gradients], group["steps"])  # (out, rest)
        if tall := [update for update in updates if update.shape[0] > update.shape[1]]:
            torch._foreach_mul_(tall, [(update.shape[0] / update.shape[1]) ** 0.5 for update in tall])
        torch._foreach_mul_(updates, lr)
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(weights, [own.view_as(weight) for own, weight in zip(updates, weights, strict=True)])

    def _orthogonalise(self, matrices: list[Tensor], steps: int) -> list[Tensor]:
        if matrices[0].is_cpu or sum(matrix.numel() for matrix in matrices) > _MOST_PADDED:
            return orthogonalise_by_shape(matrices, steps, self.precision)
        shapes = tuple(matrix.shape for matrix in matrices)
        if shapes not in self._padded:
            self._padded[shapes] = PaddedGroups(shapes, matrices[0].device)
        return self._padded[shapes].orthogonalise(matrices, steps, self.precision)

    def _adam(self, group: dict[str, Any], parameters: list[Any], overflowed: Tensor | None) -> None:
        by_share = defaultdict(list)
        for parameter in parameters:
            by_share[self._adam_share(parameter)].append(parameter)
        for share, alike in by_share.items():
            adamw(
                params=alike,
                grads=[parameter.grad for parameter in alike],
                exp_avgs=self._buffers(alike, "exp_avg"),
                exp_avg_sqs=self._buffers(alike, "exp_avg_sq"),
                max_exp_avg_sqs=[],
                state_steps=self._buffers(alike, "step"),
                lr=group["lr"] * share,
                beta1=0.9,
                beta2=0.99,
                eps=1e-8,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
                fused=True,
                found_inf=overflowed,
            )

    def _adam_share(self, parameter: Tensor) -> float:
        """The share of Adam's rate that a parameter takes.

        Adam moves every weight by about its rate, and so a layer's output by that times its number of inputs. With no
        batch norm to undo it, deformable offsets would leave the map and gates would saturate.
        """
        if parameter.ndim < 2 or parameter in self.at_full_rate:
            return 1
        inputs = parameter.numel() // len(parameter)
        return min(_FULL_RATE_INPUTS / inputs, 1)

    def _buffers(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = parameter.new_zeros(()) if key == "step" else torch.zeros_like(parameter)
        return [self.state[parameter][key] for parameter in parameters]
