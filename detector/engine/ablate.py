"""Running a study: each variant on the same seeds, each run in a process of its own."""

import logging
import queue
import re
import subprocess
import sys
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from detector import registry
from detector.config import config_to_yaml, load_config
from detector.data.clean import refuse_errors
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.splits import HOLDOUT, scoring_split, training_data
from detector.engine.detect_split import latency_ms
from detector.engine.predictor import load
from detector.engine.run_folder import claim
from detector.engine.study import Study, load_study
from detector.errors import UserError, abridge
from detector.files import BadFile, PathLike, read_json, write_json, write_text
from detector.hardware import choose_device
from detector.metrics.protocols import score
from detector.records import Detections
from detector.report.study import write_study
from detector.schema import Config

log = logging.getLogger("detector")

# Runs the command line of this very package, whether it is installed or a checkout.
_MAIN = "import sys; sys.path[0] = sys.argv[1]; from detector.cli import main; sys.exit(main(sys.argv[2:]))"
_DETECTOR = [sys.executable, "-c", _MAIN, str(Path(__file__).resolve().parents[2])]


@dataclass
class _Run:
    dataset: str
    variant: str
    seed: int
    data: Path
    folder: Path  # holds the plan, the log, the scores and the run itself
    config: str = field(repr=False)

    @property
    def scores(self) -> Path:
        return self.folder / "scores.json"


def ablate(
    study: PathLike,
    data: PathLike,
    out: PathLike,
    seeds: int = 3,
    *,
    recipes: Sequence[str] = (),
    overrides: Sequence[str] = (),
    device: str | None = None,
    plugins: Iterable[PathLike] = (),
) -> None:
    """Train and score what `out` doesn't hold yet, then write the tables. `recipes` replace the study's own."""
    plan, out, plugins = load_study(study), Path(out), list(plugins)
    registry.load_plugins(plugins)
    every_gpu = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [str(choose_device(device))] if device else every_gpu or ["cpu"]
    runs = _plan_runs(plan, Path(data), out, seeds, recipes or [plan.recipe], overrides)
    with claim(out):
        for run in runs:
            _record_plan(run)
        with closing(_Launcher(devices, plan, plugins)) as launcher:
            done = list(launcher.pool.map(launcher.complete, runs))
        results: dict[str, dict[str, dict[int, dict[str, Any]]]] = {}
        for run, succeeded in zip(runs, done, strict=True):
            own = results.setdefault(run.dataset, {}).setdefault(run.variant, {})
            if succeeded:
                own[run.seed] = read_json(run.scores) | {"latency_ms": _latency(run, devices[0])}
        log.info("%s\nWrote the tables and the plot to %s", write_study(out, asdict(plan), results), out)
    if failed := [str(run.folder / "log.txt") for run, succeeded in zip(runs, done, strict=True) if not succeeded]:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed; the same command tries them again. See {abridge(failed, 3)}"
        )


def _plan_runs(
    study: Study, data: Path, out: Path, seeds: int, recipes: Sequence[str], overrides: Sequence[str]
) -> list[_Run]:
    """Seed by seed, so that a study that is stopped early has whole pairs."""
    runs, main = [], Dataset(data)
    if main.path.stem in study.datasets:
        raise UserError(f"The study has a further dataset called '{main.path.stem}', as --data is. Rename it.")
    for name, dataset in ({main.path.stem: main} | {key: Dataset(own) for key, own in study.datasets.items()}).items():
        for seed in range(seeds):
            for title, variant in study.variants.items():
                config = load_config(
                    [*recipes, *variant.config], [*overrides, *variant.overrides, f"train.seed={seed}"]
                )
                folder = out / _slug(name) / _slug(title) / f"seed{seed}"
                runs.append(_Run(name, title, seed, dataset.path, folder, config_to_yaml(config)))
        _check_data(study, dataset, config, out)
    return runs


def _check_data(study: Study, dataset: Dataset, config: Config, out: Path) -> None:
    """A fault here would fail every run, some only after their training."""
    data = training_data(dataset, config.data, 0)
    refuse_writing_into(out, [data.train, data.val])
    name = study.split or data.val_name
    scored = data.val if name == HOLDOUT else dataset.split(name)
    refuse_errors(scored.errors)
    if not len(scored.boxes.image):
        raise BadFile(dataset.path, f"the split '{name}' has no labels to score")
    score(scored, Detections.of([], [], [], []), study.protocol)
    if absent := [name for name in study.classes if name not in data.train.classes]:
        log.warning("%s has no class called %s, so those columns stay empty.", dataset.path, abridge(absent))


def _slug(name: str) -> str:
    """A folder's name. Names that had to change get a checksum, which keeps them apart."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
    return name if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"


def _record_plan(run: _Run) -> None:
    path, text = run.folder / "plan.yaml", f"# for {str(run.data)!a}\n{run.config}"
    if (run.folder / "run" / "last.pt").exists():
        before, now = (re.sub(r"(?m)^  workers: .*$", "", own) for own in (path.read_text(encoding="utf-8"), text))
        if before != now:
            raise BadFile(run.folder, "was trained with other settings or data. Remove it, or choose another --out.")
    write_text(path, text)


class _Launcher:
    """One process at a time on each device."""

    def __init__(self, devices: list[str], study: Study, plugins: list[PathLike]) -> None:
        self.protocol, self.split = study.protocol, ["--split", study.split] if study.split else []
        self.plugins = [f"--plugin={Path(file).resolve()}" for file in plugins]
        self.pool, self.idle = ThreadPoolExecutor(len(devices)), queue.SimpleQueue[str]()
        self.running: set[subprocess.Popen[bytes]] = set()
        self.closed = False
        for device in devices:
            self.idle.put(device)

    def complete(self, run: _Run) -> bool:
        scored = read_json(run.scores) if run.scores.exists() else {}
        if scored.get("protocol") == self.protocol and self.split[1:] in ([], [scored["split"]]):
            return True
        device, folder = self.idle.get(), run.folder / "run"
        try:
            log.info("%s, %s, seed %d: training on %s", run.dataset, run.variant, run.seed, device)
            fresh = ["--config", run.folder / "plan.yaml", "--data", run.data, "--out", folder]
            start = ["--resume", folder] if (folder / "last.pt").exists() else fresh
            # Not best.pt, which was chosen on the very images that are scored.
            scoring = ["--weights", folder / "last.pt", "--data", run.data, "--protocol", self.protocol, *self.split]
            trained = self._command(run, device, "train", *start)
            return trained and self._command(run, device, "evaluate", *scoring, "--json", run.scores)
        finally:
            self.idle.put(device)

    def _command(self, run: _Run, device: str, *words: object) -> bool:
        if self.closed:
            return False
        command = [*_DETECTOR, *map(str, words), "--device", device, *self.plugins]
        with open(run.folder / "log.txt", "ab") as file, subprocess.Popen(command, stdout=file, stderr=file) as child:
            self.running.add(child)
            child.wait()
            self.running.discard(child)
        return child.returncode == 0

    def close(self) -> None:
        self.closed = True
        for child in list(self.running):
            child.terminate()
        self.pool.shutdown(cancel_futures=True)


def _latency(run: _Run, device: str) -> float:
    """Measured once, after all training, when the device is idle."""
    path = run.folder / "latency.json"
    if not path.exists():
        predictor = load(run.folder / "run" / "best.pt", device=device)
        _, split = scoring_split(
            Dataset(run.data), None, predictor.runtime.info.val_split, predictor.runtime.info.held_out
        )
        write_json(path, latency_ms(predictor, split))
    return read_json(path)
