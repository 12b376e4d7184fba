"""A run's folder: claimed by one process, never overwritten, and written off the training thread."""

import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch.utils.tensorboard import SummaryWriter

from detector import __version__, log
from detector.config import config_to_yaml
from detector.engine.checkpoint import Checkpoint
from detector.errors import BadFile, UserError
from detector.files import PathLike, is_used, read_json, write_bytes, write_json, write_text
from detector.formats import FORMAT
from detector.report.tables import columns, to_csv
from detector.text import one_line
from detector.training.history import CsvRow

_WAITS = (0.1, 0.4, 1.5, 8)  # seconds


def recorded_data(path: Path) -> PathLike | list[PathLike]:
    """Where the run's dataset was last seen. Checkpoints are passed around, so they hold no paths."""
    if not (path / "run.json").exists():
        raise BadFile(path, "has no run.json to say where its dataset is; add --data PATH")
    return read_json(path / "run.json")["data"]


def refuse_used(path: PathLike) -> None:
    path = Path(path)
    if is_used(path):
        resume = f", or go on with that run by --resume {path}" if (path / "last.pt").exists() else ""
        raise BadFile(path, f"is not empty, and a run never overwrites anything. Choose another --out{resume}.")


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold a folder against other processes. The lock goes with the process, however that ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except OSError as error:
        cause = "another run is using this folder" if isinstance(error, Timeout) else f"cannot be written: {error}"
        raise BadFile(path, cause) from error
    with lock:
        yield


class RunFolder:
    def __init__(
        self,
        path: Path,
        last: Checkpoint,
        best: Checkpoint | None,
        history: list[CsvRow],
        facts: dict[str, Any],
        held_out: list[str],
    ) -> None:
        """Write the files that describe the run into `path`, which the caller must have claimed."""
        for leftover in path.glob(".*.partial.*"):
            leftover.unlink()
        self.path, self._writer = path, ThreadPoolExecutor(1)
        write_bytes(path / "last.pt", last.to_bytes())  # first, because with it the run can be resumed
        if best:
            write_bytes(path / "best.pt", best.to_bytes())
        write_text(path / "config.yaml", config_to_yaml(last.config))
        if (path / "run.json").exists():
            write_json(path / "run.json", read_json(path / "run.json") | {"data": facts["data"]})
        else:
            write_json(path / "run.json", {"format": FORMAT, "classes": last.classes, **facts, **_provenance()})
        if held_out:
            write_text(path / "holdout.txt", "".join(f"{one_line(Path(file).name)}\n" for file in held_out))
        # Events from the last saved epoch on are hidden, since a killed run may have logged further than it saved.
        self._board = SummaryWriter(str(path), purge_step=last.epoch or None)
        self._pending = self._writer.submit(self._write, {}, list(history))

    def save(self, last: Checkpoint, best: Checkpoint | None, history: list[CsvRow]) -> None:
        """Begin writing an epoch's files. What went wrong with the last epoch's is raised here."""
        # best.pt goes first: a run killed in between repeats the epoch, and writes both again.
        files = {name: saved.to_bytes() for name, saved in (("best.pt", best), ("last.pt", last)) if saved}
        self.wait()
        self._pending = self._writer.submit(self._write, files, list(history))

    def wait(self) -> None:
        self._pending.result()

    def _write(self, files: dict[str, bytes], history: list[CsvRow]) -> None:
        for name, data in files.items():
            _write_patiently(self.path / name, data)
        if history:
            trained = [row for row in history if row["epoch"]]  # epoch 0 lacks columns, and must not reorder them
            self._write_metrics(to_csv(history, first=columns(trained)))
            for key in history[-1].keys() - {"epoch"}:
                self._board.add_scalar(key, history[-1][key], history[-1]["epoch"])

    def _write_metrics(self, table: str) -> None:
        """On Windows, a file that is open in a spreadsheet cannot be replaced. That must not end the run."""
        stand_in = self.path / "metrics-latest.csv"
        try:
            write_text(self.path / "metrics.csv", table)
        except BadFile as error:
            if not _is_held(error):
                raise
            if not stand_in.exists():
                log.warning("Another program holds metrics.csv. Until it lets go, the rows are in %s.", stand_in.name)
            with suppress(BadFile):  # last.pt has the rows too.
                write_text(stand_in, table)
        else:
            with suppress(PermissionError):
                stand_in.unlink(missing_ok=True)

    def close(self) -> None:
        self._writer.shutdown()
        with suppress(OSError):  # on a full disk, the checkpoint's error is the one to report
            self._board.close()
        if not isinstance(sys.exception(), UserError):  # or it is being reported already
            self.wait()


def _write_patiently(path: Path, data: bytes) -> None:
    """On Windows, a checkpoint cannot be replaced while a prediction or a virus scanner reads it."""
    for seconds in _WAITS:
        try:
            return write_bytes(path, data)
        except BadFile as error:
            if not _is_held(error):
                raise
        time.sleep(seconds)
    write_bytes(path, data)


def _is_held(error: BadFile) -> bool:
    return isinstance(error.__cause__, PermissionError)


def _provenance() -> dict[str, Any]:
    versions = {"detector": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "torchvision", "numpy")}
    checkout, commit = Path(__file__).resolve().parents[2], None
    if (checkout / ".git").exists():
        with suppress(OSError):
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    return {"versions": versions, "git_commit": commit}
