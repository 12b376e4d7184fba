"""Starting and resuming a run: all is read and checked before the run's folder is touched."""

import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detector import log, registry
from detector.config import Names, load_config, train_overrides
from detector.data.clean import summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.splits import TrainingData, training_data
from detector.engine.checkpoint import Checkpoint, load_checkpoint
from detector.engine.distributed import join_world
from detector.engine.run_folder import Row, RunFolder, claim, refuse_used
from detector.engine.trainer import Diverged, Progress, Trainer
from detector.errors import BadFile, UserError, abridge
from detector.files import PathLike, one_or_many
from detector.hardware import choose_device, keep_freed_memory
from detector.model import Detector
from detector.model.transfer import transfer
from detector.report.plots import plot_training
from detector.schema import Config

OnEpoch = Callable[[Row], Any] | None


class _Job(NamedTuple):
    config: Config
    data: PathLike
    out: Path
    on_epoch: OnEpoch
    started: float
    start: Checkpoint | None = None  # a new run takes the weights of this one that fit
    last: Checkpoint | None = None  # a resumed run goes on from this one


def train(
    data: PathLike,
    out: PathLike,
    config: Names = (),
    *,
    overrides: Iterable[str] = (),
    weights: PathLike | None = None,
    plugins: Iterable[PathLike] = (),
    on_epoch: OnEpoch = None,
    started: float | None = None,
    **settings: Any,
) -> Row:
    """Train a model into the folder `out`, and return the best epoch's row of metrics.csv.

    `settings` are keys of the config's `train` group, such as `epochs=30`. `on_epoch` is given each epoch's
    row. `started` is the `time.monotonic()` from which `minutes` counts, if that is earlier than the call.
    """
    started = started or time.monotonic()
    registry.load_plugins(plugins)
    refuse_used(out)
    start = load_checkpoint(weights) if weights else None
    its_model = {"model": asdict(start.config.model), "loss": {"iou": start.config.loss.iou}} if start else None
    resolved = load_config(config, [*train_overrides(settings), *one_or_many(overrides)], its_model)
    return _run(_Job(resolved, data, Path(out), on_epoch, started, start=start))


def resume(
    run: PathLike,
    *,
    data: PathLike | None = None,
    device: str | None = None,
    workers: int | None = None,
    plugins: Iterable[PathLike] = (),
    on_epoch: OnEpoch = None,
    started: float | None = None,
) -> Row:
    """Go on from a run's last.pt. Give `data` only if the dataset has moved."""
    started = started or time.monotonic()
    registry.load_plugins(plugins)
    out = Path(run).parent if Path(run).is_file() else Path(run)
    if not (out / "last.pt").exists():
        raise BadFile(out, "holds no last.pt, so there is no run to resume")
    last = load_checkpoint(out / "last.pt")
    if last.training is None:
        raise BadFile(out / "last.pt", "holds weights only, so it cannot be resumed; start from it with --weights")
    progress, settings = Progress(**last.training["progress"]), last.config.train
    settings.device, settings.workers = device or settings.device, settings.workers if workers is None else workers
    spent = progress.history[-1]["seconds"] if progress.history else 0
    return _run(_Job(last.config, data or progress.data, out, on_epoch, started - spent, last=last))


def _run(job: _Job) -> Row:
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    with join_world(choose_device(job.config.train.device)) as world, ExitStack() as stack:
        with world.failing_together():
            data, progress = _open_data(job)
            model = _model(job, data.train.names)
        trainer = Trainer(job.config, data, model, world, progress, job.started)
        log.info("Device %s, %s.", world.device, trainer.step.precision)
        if job.last and job.last.training:
            trainer.step.load_state_dict(job.last.training["step"], job.last.weights)
        with world.failing_together():
            folder = stack.enter_context(_open_folder(job, trainer, data)) if world.leads else None
        with _offering_resume(job.out):
            for row in stack.enter_context(closing(trainer.epochs())):
                if folder:
                    best = trainer.checkpoint(resumable=False) if progress.best is row else None
                    folder.save(trainer.checkpoint(resumable=True), best, progress.history)
                if folder and (job.on_epoch or progress.finished):
                    folder.wait()
                if folder and job.on_epoch:
                    job.on_epoch(dict(row))
        if folder:
            plot_training(progress.history, job.out / "curves.png")
    assert progress.best is not None
    scores = progress.best["val/map"], progress.best["val/map50"]
    log.info("Best mAP %.4f (mAP50 %.4f), in %s", *scores, job.out / "best.pt")
    return progress.best


@contextmanager
def _open_folder(job: _Job, trainer: Trainer, data: TrainingData) -> Iterator[RunFolder]:
    world, progress = trainer.world, trainer.progress
    facts = {"data": progress.data, "train": data.train_name, "val": data.val_name, "processes": world.size}
    facts |= {"device": str(world.device), "precision": str(trainer.step.precision)}
    with claim(job.out):
        # Another process may have used the folder while this one read its data.
        if not job.last:
            refuse_used(job.out)
        elif load_checkpoint(job.out / "last.pt").epoch != job.last.epoch:
            raise BadFile(job.out, "another run went on in this folder just now; resume it again")
        with closing(RunFolder(job.out, trainer.checkpoint(resumable=True), progress.history, facts)) as folder:
            yield folder


@contextmanager
def _offering_resume(out: Path) -> Iterator[None]:
    quote = shlex.quote if os.name == "posix" else '"{}"'.format
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError("The device ran out of memory. Use a smaller --batch or --imgsz, and a new --out.") from error
    except (KeyboardInterrupt, UserError, OSError) as error:
        if not isinstance(error, Diverged):
            error.add_note(f"last.pt is whole. To go on from it: detector train --resume {quote(str(out))}")
        raise


def _open_data(job: _Job) -> tuple[TrainingData, Progress]:
    dataset, resumed = Dataset(job.data), job.last and job.last.training
    data = training_data(dataset, job.config.data, job.config.train.seed)
    refuse_writing_into(job.out, [data.train, data.val])
    progress = Progress(**resumed["progress"]) if resumed else Progress("", data.fingerprint())
    if resumed and progress.fingerprint != data.fingerprint():
        advice = f"Put them back, or start a new run with --weights {job.out / 'last.pt'}."
        raise BadFile(dataset.path, f"its images or labels have changed since the run began. {advice}")
    for verb, name, split in (("Training", data.train_name, data.train), ("Validating", data.val_name, data.val)):
        log.info(f"{verb} on '{name}': {len(split):,} images, {len(split.boxes.image):,} boxes.")
    if notes := summarise(data.problems):
        log.info("\n  ".join(["Repaired or left out (`detector check-data` lists each):", *notes]))
    return data, replace(progress, data=str(dataset.path))


def _model(job: _Job, classes: list[str]) -> Detector:
    torch.manual_seed(job.config.train.seed)
    model = Detector(job.config.model, len(classes), initialise=not job.last)
    log.info("Model of %d classes: %s.", len(classes), abridge(classes))
    if job.start:
        report = transfer(model, classes, job.start.weights, job.start.classes)
        if not any(name.endswith("weight") for name in report.taken):
            raise UserError("None of the tensors in --weights fits this model.")
        log.info("%s", report)
    return model
