"""A run's folder: claimed by one process, never overwritten, and written off the training thread."""

import platform
import subprocess
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch.utils.tensorboard import SummaryWriter

from detector import __version__
from detector.config import config_to_yaml
from detector.engine.checkpoint import FORMAT, Checkpoint
from detector.files import BadFile, PathLike, write_bytes, write_json, write_text
from detector.report.tables import to_csv

Row = dict[str, float]  # one line of metrics.csv


def refuse_used(path: PathLike) -> None:
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(not entry.name.startswith(".") for entry in path.iterdir())):
        resume = f", or go on with that run by --resume {path}" if (path / "last.pt").exists() else ""
        raise BadFile(path, f"is not empty, and a run never overwrites anything. Choose another --out{resume}.")


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold a folder against other processes. The lock goes with the process, however that ends."""
    lock = FileLock(path / ".lock")
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise BadFile(path, "another run is using this folder") from error
    except OSError as error:
        raise BadFile(path, f"cannot be written: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path, fresh: bool) -> None:
        """The caller must have claimed `path`."""
        self.path = path
        if fresh:
            refuse_used(path)
        for leftover in self.path.glob(".*.partial.*"):
            leftover.unlink()
        self._writer = ThreadPoolExecutor(1)
        self._board: SummaryWriter | None = None
        self._pending: Future[None] | None = None

    def begin(self, last: Checkpoint, history: list[Row], facts: dict[str, Any]) -> None:
        """Write the files that describe the run. last.pt comes first: with it, the run can be resumed."""
        self.save(last, None, history)
        self.wait()
        write_text(self.path / "config.yaml", config_to_yaml(last.config))
        if not (self.path / "run.json").exists():
            write_json(self.path / "run.json", {"format": FORMAT, **facts, **_provenance()})
        if last.held_out:
            write_text(self.path / "holdout.txt", "".join(f"{key.rpartition(' ')[0]}\n" for key in last.held_out))
        # Events from the last saved epoch on are hidden, since a killed run may have logged further than it saved.
        self._board = SummaryWriter(str(self.path), purge_step=last.epoch or None)
        for row in history[-1:]:
            self.log(row)

    def save(self, last: Checkpoint, best: Checkpoint | None, history: list[Row]) -> None:
        # best.pt goes first: a run killed in between repeats the epoch, and writes both again.
        files = {"best.pt": best.to_bytes()} if best else {}
        files["last.pt"] = last.to_bytes()
        if history:
            files["metrics.csv"] = memoryview(to_csv(history).encode())

        def write() -> None:
            for name, data in files.items():
                write_bytes(self.path / name, data)

        self.wait()
        self._pending = self._writer.submit(write)

    def log(self, row: Row) -> None:
        assert self._board is not None
        for key, value in row.items():
            if key != "epoch":
                self._board.add_scalar(key, value, row["epoch"])

    def wait(self) -> None:
        """Finish writing, and raise what went wrong with it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._writer.shutdown()
            if self._board:
                with suppress(OSError):  # on a full disk, the checkpoint's error is the one to report
                    self._board.close()


def _provenance() -> dict[str, Any]:
    versions = {"detector": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "torchvision", "numpy")}
    checkout, commit = Path(__file__).resolve().parents[2], None
    if (checkout / ".git").exists():
        with suppress(OSError):
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    return {"versions": versions, "git_commit": commit}
