"""The moving average of the weights and batch-norm statistics. It is what is validated and shipped."""

import math

import torch
from torch import Tensor, nn

from detector.schema import TrainConfig


class Averager:
    """Keeps the module `averaged` at an exponential moving average of `live`, which has the same structure."""

    def __init__(self, live: nn.Module, averaged: nn.Module, settings: TrainConfig) -> None:
        averaged.load_state_dict(live.state_dict())
        averaged.eval().requires_grad_(False)
        self.settings = settings
        self.updates = 0
        self._parameters = list(zip(live.parameters(), averaged.parameters(), strict=True))
        # A module may replace a buffer with a new tensor, so buffers are looked up again at each update.
        self._buffers = [
            (module, twin, name)
            for module, twin in zip(live.modules(), averaged.modules(), strict=True)
            for name, _ in module.named_buffers(recurse=False)
            if name != "num_batches_tracked"
        ]
        self._share = next(live.parameters()).new_zeros(())  # This is 1 − decay, as a tensor for a CUDA graph to see.

    def advance(self) -> None:
        """Count an update, and set its decay.

        The average reaches back `ema_span` of the updates so far, so that it neither lags in a short run nor is noisy
        in a long one. YOLOv8's own ramp takes over wherever that gives the slower decay.
        """
        settings = self.settings
        horizon = 1 + settings.ema_span * self.updates
        by_span = min(1 - 1 / horizon, settings.ema_decay)
        self.updates += 1
        by_ramp = settings.ema_decay * (1 - math.exp(-self.updates / settings.ema_ramp))
        self._share.fill_(1 - max(by_span, by_ramp))

    @torch.no_grad()
    def update(self) -> None:
        """averaged += share × (live − averaged), for all tensors at once."""
        pairs: list[tuple[Tensor, Tensor]] = list(self._parameters)
        for module, twin, name in self._buffers:
            buffer = getattr(module, name)
            if buffer.is_floating_point() and buffer.shape == getattr(twin, name).shape:
                pairs.append((buffer, getattr(twin, name)))
            else:  # A count cannot be averaged, and nor can a cache that has changed its shape.
                setattr(twin, name, buffer.clone())
        live, averaged = zip(*pairs, strict=True)
        change = torch._foreach_sub(live, averaged)
        torch._foreach_mul_(change, self._share)
        torch._foreach_add_(averaged, change)


def set_norm_momentum(model: nn.Module, settings: TrainConfig) -> None:
    """Statistics that are smoothed twice lag behind the weights, so batch norm smooths only where the average won't."""
    momentum = settings.norm_momentum
    if momentum is None:
        momentum = 1.0 if settings.ema_span and settings.ema_decay >= 0.9 else 0.1
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = momentum


def stop_counting_batches(model: nn.Module) -> None:
    """Batch norm spends an operation in each step on a count, which it reads only if it has no momentum."""
    for module in model.modules():
        if type(module) is nn.BatchNorm2d:
            module.num_batches_tracked = None
