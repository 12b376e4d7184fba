"""The cores and memory that this process may use: the machine's, within a container's or a job's limits."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_SHARED_MEMORY = Path("/dev/shm")
_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for numbers in (*_group_limits("cpu", "cpu.max"), *_group_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
        quota, period = numbers
        limits.append(math.ceil(quota / period))
    # A cluster need not enforce what it has granted.
    limits += _job_limit("SLURM_CPUS_ON_NODE")
    return max(min(limits), 1)


def memory() -> int:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    for numbers in (*_group_limits("memory", "memory.max"), *_group_limits("memory", "memory.limit_in_bytes")):
        limits += numbers
    limits += [megabytes << 20 for megabytes in _job_limit("SLURM_MEM_PER_NODE")]
    limits += [cores() * megabytes << 20 for megabytes in _job_limit("SLURM_MEM_PER_CPU")]
    return min(limits)


def free_shared_memory() -> int:
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else memory()


def _job_limit(variable: str) -> list[int]:
    """Its value, if it is set. SLURM writes 0 for no limit."""
    text = os.environ.get(variable, "")
    return [int(text)] if text.isdecimal() and int(text) else []


def _group_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each of Linux's control groups around this process that sets them."""
    for folder in _group_folders(controller):
        with suppress(OSError):
            words = [word for file in files for word in (folder / file).read_text().split()]
            if words and all(word.isdecimal() for word in words):  # No limit is written as `max` or −1.
                yield list(map(int, words))


def _group_folders(controller: str) -> Iterator[Path]:
    """Each line is `id:controllers:path`. Version 2 names no controllers, and version 1 has a tree for each."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_ALL_GROUPS / controllers / group for group in (own, *own.parents))
