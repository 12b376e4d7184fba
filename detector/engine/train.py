"""Starting and resuming a run: all is read and checked before the run's folder is touched."""

import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from detector import log, registry
from detector.config import load_config, train_overrides
from detector.data.clean import summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.splits import TrainingData, training_data
from detector.engine.checkpoint import Checkpoint, load_checkpoint
from detector.engine.distributed import join_world
from detector.engine.run_folder import Row, RunFolder, claim, refuse_used
from detector.engine.trainer import Diverged, Progress, Trainer
from detector.errors import BadFile, UserError, abridge
from detector.files import PathLike
from detector.hardware import choose_device, keep_freed_memory
from detector.model import Detector
from detector.model.transfer import transfer
from detector.report.plots import plot_training
from detector.schema import Config

OnEpoch = Callable[[Row], Any] | None


def train(
    data: PathLike,
    out: PathLike,
    config: PathLike | Sequence[PathLike] = (),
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
    start = replace(load_checkpoint(weights), training=None) if weights else None
    own_model = {"model": asdict(start.config.model), "loss": {"iou": start.config.loss.iou}} if start else None
    names = [config] if isinstance(config, str | os.PathLike) else config
    resolved = load_config(names, [*train_overrides(settings), *overrides], own_model)
    return _run(resolved, data, Path(out), start, on_epoch, started)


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
    return _run(last.config, data or progress.data, out, last, on_epoch, started - spent)


def _run(config: Config, path: PathLike, out: Path, start: Checkpoint | None, on_epoch: OnEpoch, started: float) -> Row:
    """`start` gives the first weights. If it has a training state too, the run is resumed."""
    resumed = start.training if start else None
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    with join_world(choose_device(config.train.device)) as world, ExitStack() as stack:
        with world.failing_together():
            data, progress = _open_data(Dataset(path), config, resumed, out)
            model = _model(config, data.train.names, start)
        trainer = Trainer(config, data, model, world, progress, started)
        log.info("Device %s, %s.", world.device, trainer.step.precision)
        if start and resumed:
            trainer.step.load_state_dict(resumed["step"], start.weights)
        with world.failing_together():
            if world.leads:
                stack.enter_context(claim(out, fresh=not resumed))
                facts = {"data": progress.data, "train": data.train_name, "val": data.val_name, "processes": world.size}
                facts |= {"device": str(world.device), "precision": str(trainer.step.precision)}
                folder = RunFolder(out, trainer.checkpoint(resumable=True), progress.history, facts)
                stack.callback(folder.close)
        with _offering_resume(out), closing(trainer.epochs()) as epochs:
            for row in epochs:
                if world.leads:
                    best = trainer.checkpoint(resumable=False) if progress.best is row else None
                    folder.save(trainer.checkpoint(resumable=True), best, progress.history)
                    if on_epoch:
                        on_epoch(dict(row))
        if world.leads:
            plot_training(progress.history, out / "curves.png")
    assert progress.best is not None
    log.info("Best mAP %.4f (mAP50 %.4f), in %s", progress.best["val/map"], progress.best["val/map50"], out / "best.pt")
    return progress.best


@contextmanager
def _offering_resume(out: Path) -> Iterator[None]:
    quote = shlex.quote if os.name == "posix" else '"{}"'.format
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError("The device ran out of memory. Start again with a smaller --batch or --imgsz.") from error
    except (KeyboardInterrupt, UserError, OSError) as error:
        if not isinstance(error, Diverged):
            error.add_note(f"last.pt is whole. To go on from it: detector train --resume {quote(str(out))}")
        raise


def _open_data(dataset: Dataset, config: Config, resumed: Any, out: Path) -> tuple[TrainingData, Progress]:
    data = training_data(dataset, config.data, config.train.seed)
    refuse_writing_into(out, [data.train, data.val])
    progress = Progress(**resumed["progress"]) if resumed else Progress("", data.fingerprint())
    if progress.fingerprint != data.fingerprint():
        advice = f"Put them back, or start a new run with --weights {out / 'last.pt'}."
        raise BadFile(dataset.path, f"its images or labels have changed since the run began. {advice}")
    for verb, name, split in (("Training", data.train_name, data.train), ("Validating", data.val_name, data.val)):
        log.info(f"{verb} on '{name}': {len(split):,} images, {len(split.boxes.image):,} boxes.")
    if notes := summarise(data.problems):
        log.info("\n  ".join(["Repaired or left out (`detector check-data` lists each):", *notes]))
    return data, replace(progress, data=str(dataset.path))


def _model(config: Config, classes: list[str], start: Checkpoint | None) -> Detector:
    torch.manual_seed(config.train.seed)
    model = Detector(config.model, len(classes), initialise=not (start and start.training))
    log.info("Model of %d classes: %s.", len(classes), abridge(classes))
    if start and not start.training:
        report = transfer(model, classes, start.weights, start.classes)
        if not any(name.endswith("weight") for name in report.taken):
            raise UserError("None of the tensors in --weights fits this model.")
        log.info("%s", report)
    return model
