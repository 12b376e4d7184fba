"""Starting and resuming a run: all is read and checked before the run's folder is touched."""

import hashlib
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from detector import registry
from detector.config import load_config
from detector.data.clean import summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.splits import TrainingData, training_data
from detector.engine.assemble import assemble
from detector.engine.checkpoint import Checkpoint, load_checkpoint
from detector.engine.distributed import join_world
from detector.engine.run_folder import Row, RunFolder, claim, refuse_used
from detector.engine.trainer import Diverged, Progress
from detector.errors import UserError
from detector.files import BadFile, PathLike
from detector.hardware import choose_device, keep_freed_memory
from detector.model import Detector
from detector.model.transfer import transfer
from detector.report.plots import plot_training
from detector.schema import Config

log = logging.getLogger("detector")

OnEpoch = Callable[[Row], Any]


def train(
    data: PathLike,
    out: PathLike,
    config: PathLike | Sequence[PathLike] = (),
    *,
    overrides: Iterable[str] = (),
    weights: PathLike | None = None,
    plugins: Iterable[PathLike] = (),
    on_epoch: OnEpoch | None = None,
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
    own_model = {"model": asdict(start.config.model), "loss": {"iou": start.config.loss.iou}} if start else None
    flags = [f"train.{key}={value}" for key, value in settings.items() if value is not None]
    flags += ["train.minutes=null"] * (settings.get("epochs") is not None and settings.get("minutes") is None)
    names = [config] if isinstance(config, str | os.PathLike) else config
    return _run(load_config(names, [*flags, *overrides], own_model), data, Path(out), start, None, on_epoch, started)


def resume(
    run: PathLike,
    *,
    data: PathLike | None = None,
    device: str | None = None,
    workers: int | None = None,
    plugins: Iterable[PathLike] = (),
    on_epoch: OnEpoch | None = None,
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
    return _run(last.config, data or progress.data, out, last, progress, on_epoch, started - progress.seconds)


def _run(
    config: Config,
    path: PathLike,
    out: Path,
    start: Checkpoint | None,
    resumed: Progress | None,
    on_epoch: OnEpoch | None,
    started: float,
) -> Row:
    device = choose_device(config.train.device)
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    with join_world(device) as world, ExitStack() as stack:
        say = log.info if world.leads else log.debug
        with world.failing_together():
            dataset = Dataset(path)
            data = training_data(dataset, config.data, config.train.seed)
            refuse_writing_into(out, [data.train, data.val])
            progress = _progress(dataset, data, resumed, out)
            say(_describe(data))
            model = _model(config, data.train.names, start, resumed is not None, say)
        trainer, batches = assemble(config, data, model, progress, device, world, started)
        if resumed and start and start.training:
            trainer.step.load_state_dict(start.training["step"], start.weights)
        folder = None
        with world.failing_together():
            if world.leads:
                stack.enter_context(claim(out))
                folder = stack.enter_context(closing(RunFolder(out, fresh=not resumed)))
                facts = {"data": progress.data, "train": data.train_name, "val": data.val_name, "processes": world.size}
                facts |= {"classes": data.train.names, "device": str(device), "precision": str(trainer.step.precision)}
                folder.begin(trainer.checkpoint(resumable=True), progress.history, facts)
        with _offering_resume(out), closing(batches):
            trainer.fit(batches, folder, on_epoch)
        if folder:
            plot_training(progress.history, out / "curves.png")
    assert progress.best is not None
    say(f"Best mAP {progress.best['val/map']:.4f} (mAP50 {progress.best['val/map50']:.4f}), in {out / 'best.pt'}")
    return progress.best


@contextmanager
def _offering_resume(out: Path) -> Iterator[None]:
    advice = f"{out / 'last.pt'} is whole. To go on from it: detector train --resume {shlex.quote(str(out))}"
    try:
        yield
    except Diverged:
        raise
    except (KeyboardInterrupt, UserError, OSError) as error:
        error.add_note(advice)
        raise
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise UserError("The device ran out of memory. Start again with a smaller --batch or --imgsz.") from error
        if "DataLoader worker (pid" not in str(error):  # PyTorch has no type for it
            raise
        raise UserError(
            f"A loader process died, perhaps for lack of memory; fewer --workers need less.\n{advice}"
        ) from error


def _progress(dataset: Dataset, data: TrainingData, resumed: Progress | None, out: Path) -> Progress:
    digest = hashlib.sha256(ascii((data.train.names, data.train_keys, data.val_keys)).encode())
    for split in (data.train, data.val):
        for column in (split.boxes.image, split.boxes.xyxy, split.boxes.classes, split.boxes.kind):
            digest.update(column.tobytes())
    if resumed and resumed.fingerprint != digest.hexdigest():
        raise BadFile(
            dataset.path,
            "its images or labels have changed since the run began, so the run cannot be resumed. "
            f"Put them back, or start a new run with --weights {out / 'last.pt'}.",
        )
    progress = resumed or Progress("", digest.hexdigest())
    progress.data = str(dataset.path)
    return progress


def _describe(data: TrainingData) -> str:
    parts = (("Training", data.train_name, data.train), ("validating", data.val_name, data.val))
    sizes = "; ".join(
        f"{verb} on '{name}' ({len(own):,} images, {len(own.boxes.image):,} boxes)" for verb, name, own in parts
    )
    notes = summarise(data.problems)
    header = ["Repaired or left out (`detector check-data` lists each):"] * bool(notes)
    return "\n".join([f"{sizes}; {len(data.train.classes)} classes.", *header, *(f"  {note}" for note in notes)])


def _model(
    config: Config, classes: list[str], start: Checkpoint | None, resuming: bool, say: Callable[[str], None]
) -> Detector:
    torch.manual_seed(config.train.seed)
    model = Detector(config.model, len(classes), initialise=not resuming)
    if start and not resuming:
        report = transfer(model, classes, start.weights, start.classes)
        if not any(name.endswith("weight") for name in report.taken):
            raise UserError("None of the tensors in --weights fits this model.")
        say(str(report))
    return model
