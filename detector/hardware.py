"""The device that computes, its precision, and how many images it takes at once."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeVar

import torch

from detector import log
from detector.errors import UserError, check_name

T = TypeVar("T")

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str = "auto") -> torch.device:
    """`auto`, a GPU's number, or any device that PyTorch has. Under torchrun, `cuda` is the process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    try:
        device = torch.device(f"cuda:{name}" if name.isdecimal() else name)
        backend = torch.get_device_module(device)
    except RuntimeError:
        advice = "Use cpu, cuda, cuda:N or mps; for several GPUs, start with torchrun."
        raise UserError(f"Unknown device '{name}'. {advice}") from None
    if device.index is not None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError("Under torchrun each process takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
    number = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if number >= backend.device_count():
        raise UserError(f"The device '{name}' is not available: PyTorch sees {backend.device_count()} GPUs.")
    device = torch.device(device.type, number)
    if device.type == "cuda":
        _check_kernels(device)
    return device


@cache
def _check_kernels(device: torch.device) -> None:
    """PyTorch counts a GPU that is too old or too new for its build, and fails only when it computes there."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise UserError(f"The device {device} cannot be used: {str(error).splitlines()[0]}") from error
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f"This PyTorch was built for {', '.join(torch.cuda.get_arch_list())}, and the "
            f"{torch.cuda.get_device_name(device)} is sm_{major}{minor}. Install a build for it, or add --device cpu."
        ) from error


def using(device: torch.device) -> AbstractContextManager[object]:
    """Streams, graphs and NCCL all go to the current GPU. The caller's own choice of it comes back afterwards."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """For `auto`: bfloat16 where the hardware computes in it, else float16 on CUDA and float32 anywhere else."""
    check_name("precision", name, ["auto", *PRECISIONS])
    if name != "auto":
        return PRECISIONS[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native and device.type == "cpu" else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    mixed = precision != torch.float32
    # Cached casts don't survive capture in a CUDA graph, and few weights are used twice.
    return torch.autocast(device.type, precision if mixed else None, enabled=mixed, cache_enabled=False)


def is_out_of_memory(error: BaseException) -> bool:
    """MPS has no type for it, and nor have cuBLAS and cuDNN when they find no room to work in."""
    signs = ("out of memory", "ALLOC_FAILED", "unable to find an engine")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, torch.OutOfMemoryError)


class AtOnce:
    """How many images the device is given at once. That is halved for good each time that it runs out of memory."""

    def __init__(self, task: str, most: int | None = None) -> None:
        """`task` begins a sentence, such as "Validation"."""
        self.task, self.most = task, most

    def attempt(self, count: int, work: Callable[[list[slice]], T]) -> T:
        """Call `work` with the parts of `count` images. It must be safe to call again after it has failed."""
        while True:
            parts = math.ceil(count / (self.most or count))
            size = math.ceil(count / parts)
            try:
                return work([slice(start, min(start + size, count)) for start in range(0, count, size)])
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise UserError("The device has too little memory for one image. Use a smaller --imgsz.") from error
            self.most = math.ceil(size / 2)
            log.warning("%s ran out of memory on %d images, and goes on with %d at a time.", self.task, size, self.most)
