"""What the machine offers: a device, a precision, cores and memory."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from detector.errors import UserError, check_name

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_SHARED_MEMORY, _CONTAINER_LIMIT = Path("/dev/shm"), Path("/sys/fs/cgroup/memory.max")


def choose_device(name: str = "auto") -> torch.device:
    """`auto`, `cpu`, `cuda`, `cuda:N` or a GPU's number. Under torchrun, `cuda` is the process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    number = os.environ.get("LOCAL_RANK", "0") if name == "cuda" else name.removeprefix("cuda:")
    if not number.isdecimal():
        raise UserError(f"Unknown device '{name}'. Use cpu, cuda or cuda:N; for several GPUs, start with torchrun.")
    if int(number) >= torch.cuda.device_count():
        raise UserError(f"The device '{name}' is not available: PyTorch sees {torch.cuda.device_count()} GPUs.")
    if name != "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError("Under torchrun each process takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
    return torch.device("cuda", int(number))


def using(device: torch.device) -> AbstractContextManager[object]:
    """Streams, graphs and NCCL all go to the current GPU. The caller's own choice of it comes back afterwards."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """For `auto`: bfloat16 where the hardware computes in it, else float16 on a GPU and float32 on a CPU."""
    check_name("precision", name, ["auto", *PRECISIONS])
    if name != "auto":
        return PRECISIONS[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    mixed = precision != torch.float32
    # Cached casts don't survive capture in a CUDA graph, and few weights are used twice.
    return torch.autocast(device.type, precision if mixed else None, enabled=mixed, cache_enabled=False)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_memory() -> int:
    """Bytes of memory, within any container's limit. Windows, which has no `sysconf`, is taken to have 8 GB."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 << 30
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(total, int(limit)) if limit.isdigit() else total


def free_shared_memory() -> int:
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else machine_memory()
