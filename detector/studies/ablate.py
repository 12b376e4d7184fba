"""Running a study: each run in a process of its own."""

import hashlib
import json
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from subprocess import Popen

import torch

from detector import log
from detector.config import config_from_dict, config_to_yaml, migrate_config
from detector.data.dataset import Dataset
from detector.engine.checkpoint import load_checkpoint
from detector.errors import BadFile, UserError, abridge
from detector.files import Paths, one_or_many, read_bytes, read_json, read_yaml, write_json, write_text
from detector.hardware import choose_device
from detector.registry import LOADED_PLUGINS, PLUGIN_CODE
from detector.report.study import write_study
from detector.schema import Config
from detector.studies.results import gather_results, outside_results
from detector.studies.study import FORMAT_FILE, Run, Study, plan_runs, slug, study_format
from detector.training.run_folder import claim

# Runs commands of this very package, whether it is installed or a checkout, until one fails.
_CHILD = """
import json, sys
sys.path.insert(0, sys.argv[1])
from detector.cli import main
sys.exit(any(map(main, json.loads(sys.argv[2]))))
"""


def ablate(
    study: Study,
    data: Paths,
    out: Path,
    seeds: int,
    overrides: Sequence[str],
    device: str | None,
    overwrite: bool = False,
    weights: Path | None = None,
    jobs: int = 1,
) -> None:
    """Train and score what `out` doesn't hold yet, then write the tables. `overwrite` trains outdated runs again.

    Each device takes `jobs` runs at once.
    """
    name = Path(os.path.abspath(one_or_many(data)[0])).stem
    if name in study.datasets:
        raise UserError(f"The study has a further dataset called '{name}', as --data is. Rename it.")
    begun_on = read_json(out / FORMAT_FILE).get("data") if (out / FORMAT_FILE).exists() else None
    is_own = begun_on == name or any((out / slug(name)).glob("*/seed*/plan.yaml"))
    if any(out.glob("results.*")) and not is_own:
        raise BadFile(out, f"holds results that are not of a study on '{name}'. Choose another --out.")
    datasets = {title: Dataset(path) for title, path in {name: data, **study.datasets}.items()}
    planned = {title: plan_runs(study, title, own, out, seeds, overrides, weights) for title, own in datasets.items()}
    runs = [run for own in planned.values() for run in own]
    devices = _devices(device or (runs[0].config.train.device if runs else "cpu"))
    outside = outside_results(study, datasets[name], planned[name], out)  # first, so that a bad file shows early
    with claim(out):
        format = study_format(out)
        write_json(out / FORMAT_FILE, {"format": format, "data": name})
        for run in runs:
            _record_plan(run, format, overwrite)
        _complete(deque(run for run in runs if not run.scores.exists()), devices * jobs, study.protocol)
        results = {
            title: gather_results(study, own, outside if title == name else {}, devices[0])
            for title, own in planned.items()
            if own or title == name
        }
        log.info("%s\nWrote the tables and the plot to %s", write_study(out, asdict(study), results), out)
    if logs := [str(run.folder / "log.txt") for run in runs if not run.scores.exists()]:
        raise UserError(f"{len(logs)} of {len(runs)} runs failed; the same command retries. See {abridge(logs, 3)}")


def _devices(name: str) -> list[str]:
    every_gpu = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return every_gpu if name == "auto" and every_gpu else [str(choose_device(name))]


def _record_plan(run: Run, format: int, overwrite: bool) -> None:
    """Runs that were trained differently must never share a table."""
    plan, plugins = run.folder / "plan.yaml", run.folder / "plugins.txt"
    code = "".join(f"{digest}\n" for digest in sorted(PLUGIN_CODE))
    start = run.folder / "weights.txt"
    digest = f"{hashlib.sha256(read_bytes(run.weights)).hexdigest()}\n" if run.weights else ""
    if plan.exists():
        difference = _difference(run, config_from_dict(migrate_config(read_yaml(plan), format)))
        if plugins.exists() and plugins.read_text() != code:
            difference = "code in its plugins"
        if (start.read_text() if start.exists() else "") != digest:
            difference = "starting weights"
        # A run that never finished an epoch, as when a batch was too large, is worth nothing.
        has_results = any(run.folder.glob("*.json")) or (run.folder / "run/metrics.csv").exists()
        if difference and has_results and not overwrite:
            advice = "Go back to that, change --out, or add --overwrite to train such runs again."
            raise BadFile(run.folder, f"was trained with other {difference}. {advice}")
        if difference:
            shutil.rmtree(run.folder)
    if digest:
        write_text(start, digest)
    write_text(plugins, code)
    write_text(plan, config_to_yaml(run.config))


def _difference(run: Run, before: Config) -> str | None:
    before.train.workers, before.train.device = run.config.train.workers, run.config.train.device
    before.data.val = run.config.data.val  # The fingerprint tells whether the images are the same.
    if groups := [group for group, settings in vars(before).items() if settings != getattr(run.config, group)]:
        return f"settings (in {abridge(groups)})"
    last = run.folder / "run/last.pt"
    training = load_checkpoint(last).training if last.exists() and not run.scores.exists() else None
    return "images or labels" if training and training["progress"]["fingerprint"] != run.fingerprint else None


def _complete(waiting: deque[Run], devices: list[str], protocol: str) -> None:
    running: dict[int, tuple[Run, Popen[bytes]]] = {}  # by the place in `devices`, which may repeat one
    threads = max(torch.get_num_threads() // len(devices), 1)  # Threads that wait for a shared core are very slow.
    try:
        while waiting or running:
            for place, device in enumerate(devices):
                if waiting and place not in running:
                    running[place] = waiting[0], _start(waiting.popleft(), device, protocol, threads)
            time.sleep(0.1)
            for place, (run, child) in list(running.items()):
                if child.poll() is not None:
                    del running[place]
                if child.returncode:
                    log.error("Failed; see %s", run.folder / "log.txt")
    finally:
        for _, child in running.values():
            child.terminate()
        for _, child in running.values():
            child.wait()


def _start(run: Run, device: str, protocol: str, threads: int) -> Popen[bytes]:
    log.info("%s, %s, seed %d: training on %s", run.dataset, run.variant, run.config.train.seed, device)
    last = run.folder / "run/last.pt"  # is scored, since best.pt was chosen on the very images that are scored
    if last.exists():
        train = [f"--resume={last}"]
    elif run.weights:  # The plan sets every key, and so would leave fine-tuning no defaults to choose.
        train = [f"--out={last.parent}", f"--weights={run.weights}", *run.words]
    else:
        train = [f"--out={last.parent}", f"--config={run.folder / 'plan.yaml'}"]
    if run.config.train.workers is not None:
        train.append(f"--workers={run.config.train.workers}")
    evaluate = [f"--weights={last}", f"--protocol={protocol}", f"--split={run.split}", f"--json={run.scores}"]
    common = [f"--device={device}", *(f"--data={path}" for path in run.data.paths)]
    common += [f"--plugin={file}" for file in LOADED_PLUGINS]
    commands = [["train", *train, *common], ["evaluate", *evaluate, *common]]
    with open(run.folder / "log.txt", "ab") as file:
        package_home = Path(__file__).resolve().parents[2]
        child = [sys.executable, "-c", _CHILD, str(package_home), json.dumps(commands)]
        return Popen(child, stdout=file, stderr=file, env=os.environ | {"OMP_NUM_THREADS": str(threads)})
