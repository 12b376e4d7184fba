"""Running a study: each variant on the same seeds, each run in a process of its own."""

import re
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import product, zip_longest
from pathlib import Path
from subprocess import Popen
from typing import Any, NamedTuple

import torch

from detector import log, registry
from detector.config import config_to_yaml, load_config
from detector.data.clean import refuse_errors
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.splits import HOLDOUT, choose_splits, scoring_split, training_data
from detector.engine.detect_split import latency_ms
from detector.engine.predictor import load
from detector.engine.run_folder import claim
from detector.engine.study import Study
from detector.errors import BadFile, UserError, abridge
from detector.files import read_json, write_json, write_text
from detector.hardware import choose_device
from detector.metrics import score
from detector.records import Detections
from detector.report.study import write_study
from detector.schema import Config

# Runs the command line of this very package, whether it is installed or a checkout.
_MAIN = "import sys; sys.path[0] = sys.argv[1]; from detector.cli import main; sys.exit(main(sys.argv[2:]))"
_DETECTOR = [sys.executable, "-c", _MAIN, str(Path(__file__).resolve().parents[2])]


class _Run(NamedTuple):
    dataset: str
    variant: str
    seed: int
    data: Path
    protocol: str
    split: str
    folder: Path  # holds plan.yaml, log.txt, scores.json, latency.json and the run itself

    def scores(self) -> dict[str, Any] | None:
        """None until it has been scored as the study now asks."""
        found = read_json(path) if (path := self.folder / "scores.json").exists() else {}
        return found if (found.get("protocol"), found.get("split")) == (self.protocol, self.split) else None


def ablate(study: Study, data: Path, out: Path, seeds: int, overrides: Sequence[str], device: str | None) -> None:
    """Train and score what `out` doesn't hold yet, then write the tables."""
    every_gpu = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [str(choose_device(device))] if device else every_gpu or ["cpu"]
    main = Dataset(data)
    if main.path.stem in study.datasets:
        raise UserError(f"The study has a further dataset called '{main.path.stem}', as --data is. Rename it.")
    datasets = {main.path.stem: main} | {name: Dataset(path) for name, path in study.datasets.items()}
    plans = [plan for name, own in datasets.items() for plan in _plan(study, name, own, out, seeds, overrides)]
    runs, results = [run for run, _ in plans], defaultdict[str, Any](dict)
    with claim(out), ExitStack() as stack:
        for run, files in plans:
            _record(run, files)
        waiting = (run for run in runs if not run.scores())
        for _ in zip_longest(*(stack.enter_context(closing(_work(own, waiting))) for own in devices)):
            time.sleep(0.1)
        for run in runs:
            by_seed = results[run.dataset].setdefault(run.variant, {})
            if scores := run.scores():
                by_seed[run.seed] = scores | {"latency_ms": _latency(run, datasets[run.dataset], devices[0])}
        log.info("%s\nWrote the tables and the plot to %s", write_study(out, asdict(study), results), out)
    if logs := [str(run.folder / "log.txt") for run in runs if not run.scores()]:
        raise UserError(f"{len(logs)} of {len(runs)} runs failed; the same command retries. See {abridge(logs, 3)}")


def _plan(
    study: Study, name: str, dataset: Dataset, out: Path, seeds: int, overrides: Sequence[str]
) -> Iterator[tuple[_Run, dict[str, str]]]:
    """Each run, with the files that say how it is trained. Seed by seed, so that a stopped study has whole pairs."""
    fingerprint = _check_data(study, dataset, load_config(study.recipe, overrides), out)
    for seed, (title, variant) in product(range(seeds), study.variants.items()):
        config = load_config([*study.recipe, *variant.config], [*overrides, *variant.overrides, f"train.seed={seed}"])
        split, folder = study.split or choose_splits(dataset, config.data)[1], out / _slug(name) / _slug(title)
        files = {"plan.yaml": f"# for {str(dataset.path)!a}\n{config_to_yaml(config)}", "data.sha256": fingerprint}
        yield _Run(name, title, seed, dataset.path, study.protocol, split, folder / f"seed{seed}"), files


def _check_data(study: Study, dataset: Dataset, config: Config, out: Path) -> str:
    """A fault here would fail every run, some only after their training. Returns the data's fingerprint."""
    data = training_data(dataset, config.data, 0)
    refuse_writing_into(out, [data.train, data.val])
    name = study.split or data.val_name
    scored = data.val if name == HOLDOUT else dataset.split(name)
    refuse_errors(scored.errors)
    if not len(scored.boxes.image):
        raise BadFile(dataset.path, f"the split '{name}' has no labels to score")
    score(scored, Detections.of(), study.protocol)
    if absent := [name for name in study.classes if name not in data.train.classes]:
        log.warning("%s has no class called %s, so those columns stay empty.", dataset.path, abridge(absent))
    return data.fingerprint()


def _slug(name: str) -> str:
    """A folder's name. Names that had to change get a checksum, which keeps them apart."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
    return name if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"


def _record(run: _Run, files: dict[str, str]) -> None:
    """Runs that were trained differently must never share a table. The number of workers changes nothing."""
    for name, text in files.items():
        if (path := run.folder / name).exists() and (run.folder / "run/last.pt").exists():
            before, now = (re.sub(r"(?m)^  workers: .*$", "", own) for own in (path.read_text("utf-8"), text))
            if before != now:
                raise BadFile(run.folder, "was trained with other settings or data. Remove it, or change --out.")
        write_text(path, text)


def _work(device: str, waiting: Iterator[_Run]) -> Generator[None, None, None]:
    """Take runs for one device until none are left. It yields while it waits, so that the devices take turns."""
    common = ["--device", device, *(f"--plugin={file}" for file in registry.LOADED_PLUGINS)]
    for run in waiting:
        log.info("%s, %s, seed %d: training on %s", run.dataset, run.variant, run.seed, device)
        last = run.folder / "run/last.pt"  # is scored, since best.pt was chosen on the very images that are scored
        start = ["--resume", last] if last.exists() else ["--config", run.folder / "plan.yaml", "--out", last.parent]
        scoring = ["--protocol", run.protocol, f"--split={run.split}", "--json", run.folder / "scores.json"]
        for words in (["train", *start], ["evaluate", "--weights", last, *scoring]):
            command = [*_DETECTOR, *map(str, words), "--data", str(run.data), *common]
            with open(run.folder / "log.txt", "ab") as file, Popen(command, stdout=file, stderr=file) as child:
                try:
                    while child.poll() is None:
                        yield
                finally:
                    child.terminate()
            if child.returncode:
                break


def _latency(run: _Run, dataset: Dataset, device: str) -> float:
    """Measured once, after all training, when the device is idle."""
    if not (path := run.folder / "latency.json").exists():
        predictor = load(run.folder / "run/last.pt", device=device)
        _, split = scoring_split(dataset, run.split, predictor.info.val_split, predictor.info.held_out)
        write_json(path, latency_ms(predictor, split))
    return read_json(path)
