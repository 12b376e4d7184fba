"""Replaying a function of tensors as CUDA graphs, one for each set of input shapes."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detector import log
from detector.engine.traces import Trace, why_not_replayable
from detector.files import paused_collection

_EAGER_CALLS = 3  # for each shape, so that compilation, cuDNN's search and lazy state are done before capture
_MAX_GRAPHS = 64
_ROOM = 2.5  # times the memory used so far. The graphs keep theirs, and plain calls need as much beside it.
_CAPTURING = threading.Lock()  # A capture begins by waiting for the whole device, which would end another's.

Shapes = tuple[torch.Size, ...]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class Graphed:
    """What a call returns is overwritten by the next call."""

    def __init__(self, function: Callable[..., Any], trusted: bool) -> None:
        """Unless it is `trusted`, the function is watched first, and runs as written if a graph could differ."""
        self.function = function
        self.is_replayable = True if trusted else None
        self.stream = torch.cuda.Stream()
        self.forget()

    def forget(self) -> None:
        """Give back the memory of the graphs so far."""
        self.calls = Counter[Shapes]()
        self.graphs: dict[Shapes, _Graph] = {}
        self.traces: dict[Shapes, Trace] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, *tensors: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in tensors)
        if self.is_replayable is False:
            return self.function(*tensors)
        if shapes not in self.graphs:
            self.calls[shapes] += 1
            if self.is_replayable is None and self.calls[shapes] > 1:
                return self._watched(tensors, shapes)
            if self.calls[shapes] <= _EAGER_CALLS or len(self.graphs) == _MAX_GRAPHS or not _has_room():
                return self._eager(tensors)
            self.graphs[shapes] = self._captured(tensors)
        graph, inputs, outputs = self.graphs[shapes]
        for fixed, tensor in zip(inputs, tensors, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return outputs

    def _watched(self, tensors: tuple[Tensor, ...], shapes: Shapes) -> Any:
        with Trace(tensors) as trace:
            outputs = self._eager(tensors)
        if shapes not in self.traces:
            self.traces[shapes] = trace
            return outputs
        obstacle = why_not_replayable(self.traces[shapes], trace)
        self.is_replayable, self.traces = not obstacle, {}
        if obstacle:
            log.info("The model runs without CUDA graphs, since %s.", obstacle)
        return outputs

    def _eager(self, tensors: tuple[Tensor, ...]) -> Any:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.function(*tensors)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def _captured(self, tensors: tuple[Tensor, ...]) -> _Graph:
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
        # Collecting garbage could free an earlier run's graphs, which CUDA forbids during a capture. The mode is
        # thread_local, because the loader's pinning thread calls into CUDA meanwhile.
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        with _CAPTURING, paused_collection(), capture:
            return _Graph(graph, inputs, self.function(*inputs))


def _has_room() -> bool:
    free, total = torch.cuda.mem_get_info()
    allowed = min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
    return _ROOM * torch.cuda.max_memory_allocated() < allowed
