"""Whether a function does the same on its device in every call. Only then may a recording be replayed in its place."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Trace(TorchDispatchMode):
    """All of a call that a recording would hold fixed: its operators, their plain arguments, and where its state is."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.device = inputs[0].device
        self.steps: list[tuple[Any, list[Any]]] = []
        self.needs_host: str | None = None  # an operator that a graph cannot hold
        self.randomness = pickle.dumps((random.getstate(), np.random.get_state()))
        self._known = set(map(_place, inputs))  # The inputs and what the call makes may lie anywhere.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes longer than a thousand predictions.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = tree_leaves((args, kwargs))
        tensors = [own for own in (*given, *tree_leaves(result)) if isinstance(own, Tensor)]
        if _reads_values(operator, args) or any(own.device != self.device and own.numel() for own in tensors):
            self.needs_host = str(operator)
        if tensors:  # The profiler's marks are operators too.
            self.steps.append((operator, [self._describe(own) for own in given]))
        self._known.update(map(_place, tensors))
        return result

    def _describe(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return repr(argument)
        return None if _place(argument) in self._known else _place(argument)


def why_not_replayable(first: Trace, second: Trace) -> str | None:
    """Given two calls on inputs of the same shapes."""
    if second.needs_host:
        return f"it needs the host for {second.needs_host}"
    if first.randomness != second.randomness:
        return "it draws random numbers outside PyTorch"
    return None if first.steps == second.steps else "it changes from one call to the next"


def _place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reads_values(operator: Any, args: Any) -> bool:
    if operator.__name__.startswith(("index.", "index_put")):  # Only a mask makes their shapes depend on values.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags
