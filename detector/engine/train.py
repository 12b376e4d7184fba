"""Starting and resuming a run: all is read and checked before the run's folder is touched."""

import hashlib
import logging
import os
import shlex
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from detector import registry
from detector.config import load_config
from detector.data.clean import summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.device_paint import DevicePainter
from detector.data.loader import Batches, Request, load
from detector.data.splits import HOLDOUT, TrainingData, image_keys, training_data
from detector.data.store import ImageStore, free_shared_memory, machine_memory
from detector.engine.checkpoint import Checkpoint, load_checkpoint
from detector.engine.distributed import World, join_world
from detector.engine.run_folder import Row, RunFolder, claim, refuse_used
from detector.engine.schedule import Position, Schedule, TimedSchedule
from detector.engine.step import Step
from detector.engine.trainer import Diverged, Progress, Trainer
from detector.engine.validate import Validator
from detector.errors import UserError
from detector.files import BadFile, PathLike
from detector.hardware import choose_device, cores, keep_freed_memory
from detector.loss import pack_targets
from detector.model import Detector
from detector.model.transfer import transfer
from detector.report.plots import plot_training
from detector.schema import Config, TrainConfig
from detector.structures import Batch

log = logging.getLogger("detector")

OnEpoch = Callable[[Row], Any]
STEPS_THAT_REPAY_COMPILING = 10_000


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
        trainer, batches = _assemble(config, data, model, progress, device, world, started, say)
        if resumed and start and start.training:
            trainer.step.load_state_dict(start.training["step"], start.weights)
        folder = None
        with world.failing_together():
            if world.leads:
                stack.enter_context(claim(out))
                folder = stack.enter_context(closing(RunFolder(out, fresh=not resumed)))
                facts = {
                    "data": progress.data,
                    "train": data.train_name,
                    "val": data.val_name,
                    "processes": world.size,
                }
                facts |= {
                    "classes": data.train.names,
                    "device": str(device),
                    "precision": str(trainer.step.precision),
                }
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
        if "DataLoader worker" not in str(error):  # PyTorch has no type for it
            raise
        raise UserError(
            f"A loader process died, perhaps for lack of memory; fewer --workers need less.\n{advice}"
        ) from error


def _progress(dataset: Dataset, data: TrainingData, resumed: Progress | None, out: Path) -> Progress:
    digest = hashlib.sha256()
    for split in (data.train, data.val):
        digest.update(ascii((split.names, image_keys(split))).encode())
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


def _assemble(
    config: Config,
    data: TrainingData,
    model: Detector,
    progress: Progress,
    device: torch.device,
    world: World,
    started: float,
    say: Callable[[str], None],
) -> tuple[Trainer, Generator[tuple[Request, Batch], None, None]]:
    settings = config.train
    if settings.batch % world.size:
        raise UserError(f"The batch of {settings.batch} must divide evenly among the {world.size} processes.")
    batch = min(settings.batch, -(-len(data.train) // world.size) * world.size)
    if batch == world.size and settings.imgsz == 32:
        raise UserError("Batch norm cannot train on one image of 32 px. Raise the batch or imgsz.")
    step = Step(model, config, device, world, batch)
    workers = _workers(settings, device, world)
    budget = (
        machine_memory() / 2 if config.data.store_gb is None else config.data.store_gb * 2**30
    ) / world.on_this_machine
    pack = partial(pack_targets, strides=model.strides, tiny_boxes=config.loss.tiny_boxes)
    with world.failing_together():
        store = ImageStore(data.train.images, settings.imgsz, budget, shared=workers > 0)
        validator = Validator(data.val, config, pack, device, world, budget - store.bytes * (store.pixels is not None))
    source = Batches(data.train, store, config.augment, pack, batch, settings.seed, world.rank, world.size)

    epoch, schedule = len(progress.history), Schedule(config, source.steps)
    if settings.minutes:
        schedule = TimedSchedule(config, source.steps, started + 60 * settings.minutes, Position(epoch, progress.done))
    long_run = (
        settings.minutes >= 20 if settings.minutes else source.steps * settings.epochs >= STEPS_THAT_REPAY_COMPILING
    )
    painter = DevicePainter.if_possible(source, device) if settings.paint_on_device else None
    if settings.compile.lower() == "true" or (settings.compile == "auto" and long_run):
        step.compile()
        if painter:
            painter.compile()
    batches = load(
        painter.plan if painter else source.__getitem__, schedule.requests(epoch), workers, device.type == "cuda"
    )
    if painter:
        batches = ((request, painter.paint(plans, request.size)) for request, plans in batches)
    where = "decoded as they are read" if store.pixels is None else f"kept in {store.bytes / 2**20:,.0f} MB"
    say(f"Device {device}, {step.precision}, batch {batch}, {workers} workers; images {where}.")
    held_out = image_keys(data.val) if data.val_name == HOLDOUT else []
    template = Checkpoint(config, data.train.names, {}, val_split=data.val_name, held_out=held_out)
    return Trainer(step, schedule, validator, world, progress, template, started), batches


def _workers(settings: TrainConfig, device: torch.device, world: World) -> int:
    """On a CPU the model needs every core, and painting is a few per cent of a step."""
    spare = cores() // world.on_this_machine - 1
    automatic = min(spare, 14) if device.type == "cuda" else 0
    batch_bytes = settings.batch // world.size * settings.imgsz**2 * 3
    room = free_shared_memory() // (8 * batch_bytes * world.on_this_machine)  # workers hand batches over there
    return max(min(automatic if settings.workers is None else settings.workers, room), 0)
