import random

import numpy as np
import pytest
import torch

from detector.engine.traces import Trace, why_not_replayable


class Pieces:
    """Ways in which people write a running mean and a random branch."""

    def __init__(self):
        self.mean, self.steps = torch.ones(()), 0

    def in_place(self, x):
        return x / self.mean.lerp_(x.mean(), 0.1)

    def by_indices(self, x):
        return x[x.argsort()] + torch.rand_like(x)

    def rebound(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean()

    def counted(self, x):
        self.steps += 1
        return x * self.steps

    def read(self, x):
        return x / x.mean().item()

    def masked(self, x):
        return x[x > 0.5]

    def drawn(self, x):
        return x if random.random() < 2 else -x

    def drawn_by_numpy(self, x):
        return x if np.random.rand() < 2 else -x


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[("in_place", None), ("by_indices", None), ("rebound", "changes"), ("counted", "changes")],
        *[("read", "host"), ("masked", "host"), ("drawn", "random"), ("drawn_by_numpy", "random")],
    ],
)
def test_only_a_function_that_repeats_itself_is_replayable(name, cause):
    function, traces = getattr(Pieces(), name), []
    for x in (torch.rand(5), torch.rand(5)):
        with Trace([x]) as trace:
            function(x)
        traces.append(trace)
    obstacle = why_not_replayable(*traces)
    assert cause in obstacle if cause else obstacle is None
