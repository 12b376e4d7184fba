"""Running whole commands side by side, one on each core, and keeping each result so that a long table can resume."""

import hashlib
import json
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT
from detector.files import write_json

Job = Callable[[], Any]


def on_one_core_each(jobs: Sequence[Job]) -> list[Any]:
    """The jobs' results. Each runs in a thread that is bound to one core, as every process that it starts then is."""
    cores = os.sched_getaffinity(0)
    free: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in cores:
        free.put(core)

    def run(job: Job) -> Any:
        core = free.get()
        try:
            os.sched_setaffinity(0, {core})
            return job()
        finally:
            free.put(core)

    with ThreadPoolExecutor(len(cores)) as pool:
        return list(pool.map(run, jobs))


def remembered(file: Path, job: Job) -> Any:
    """The job's result, from `file` if an earlier call got that far."""
    if not file.exists():
        write_json(file, job())
        print(file.stem, json.dumps(json.loads(file.read_text())), flush=True)
    return json.loads(file.read_text())


@cache
def code_digest() -> str:
    """Changes with the package and its configs, so that a result of other code is never shown."""
    files = sorted([*ROOT.glob("detector/**/*.py"), *ROOT.glob("configs/**/*.yaml")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
