"""Replaying a function of tensors as CUDA graphs, one for each set of input shapes."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from detector.files import paused_collection

_EAGER_CALLS = 3  # for each shape, so that compilation, cuDNN's search and lazy state are done before capture
_MAX_GRAPHS = 64


class Graphed:
    """`function` must not wait on the device. What a call returns is overwritten by the next call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.calls = Counter[tuple[torch.Size, ...]]()
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, *tensors: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self.graphs:
            self.calls[shapes] += 1
            if self.calls[shapes] <= _EAGER_CALLS or len(self.graphs) == _MAX_GRAPHS:
                return self._eager(tensors)
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            # Collecting garbage could free an earlier run's graphs, which CUDA forbids during a capture. The mode is
            # thread_local, because the loader's pinning thread calls into CUDA meanwhile.
            capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
            with paused_collection(), capture:
                self.graphs[shapes] = graph, inputs, self.function(*inputs)
        graph, inputs, outputs = self.graphs[shapes]
        for fixed, tensor in zip(inputs, tensors, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return outputs

    def _eager(self, tensors: tuple[Tensor, ...]) -> Any:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.function(*tensors)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs
