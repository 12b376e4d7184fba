"""Starting and resuming a run: all is read and checked before the run's folder is touched."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from detector import log, registry
from detector.config import load_config, train_overrides
from detector.data.clean import summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.splits import HOLDOUT, NO_PAST, Past, TrainingData, training_data
from detector.engine.checkpoint import Checkpoint, load_checkpoint
from detector.engine.checkpoint.download import local_file
from detector.errors import BadFile, UserError, abridge
from detector.files import PathLike, Paths, numbered_folder, one_or_many
from detector.hardware import choose_device, is_out_of_memory, using
from detector.model import build_model
from detector.records import Kind
from detector.report.plots import plot_training
from detector.schema import Config
from detector.training import advice
from detector.training.finetune.keeping import for_added_classes
from detector.training.finetune.restraint import Carried, restrain
from detector.training.finetune.start import Beginning, Resolve, begin, begin_keeping, inherited
from detector.training.history import CsvRow, Epoch, Progress
from detector.training.loop import Diverged, Trainer
from detector.training.pictures import draw_first_batch, draw_validation
from detector.training.processes import World, join_world
from detector.training.run_folder import RunFolder, claim, recorded_data, refuse_used
from detector.traps import naming_view_errors

OnEpoch = Callable[[CsvRow], Any] | None


class _New(NamedTuple):
    resolve: Resolve
    weights: Checkpoint | None
    keep_classes: bool


class _Job(NamedTuple):
    config: Config  # a new run's is completed once the data and the weights have been looked at
    data: Paths
    out: Path | None
    on_epoch: OnEpoch
    started: float
    origin: _New | Checkpoint  # a resumed run goes on from its last.pt


def train(
    data: Paths,
    out: PathLike | None = None,
    config: Paths = (),
    *,
    overrides: Iterable[str] = (),
    weights: PathLike | None = None,
    keep_classes: bool = False,
    plugins: Iterable[PathLike] = (),
    on_epoch: OnEpoch = None,
    started: float | None = None,
    **settings: Any,
) -> CsvRow:
    """Train a model into the folder `out`, and return the best epoch's row of metrics.csv.

    `weights` is a file or a URL. `settings` are keys of the config's `train` group, such as `epochs=30`. `on_epoch`
    is given each epoch's row. `started` is the `time.monotonic()` from which `minutes` counts, if that is earlier
    than the call.
    """
    started = started or time.monotonic()
    registry.load_plugins(plugins)
    if out:
        refuse_used(out)
    if keep_classes and not weights:
        raise UserError("--keep-classes keeps the classes of --weights; give that too.")
    start = load_checkpoint(local_file(weights)) if weights else None
    resolve = partial(load_config, one_or_many(config), [*train_overrides(settings), *one_or_many(overrides)])
    origin = _New(resolve, start, keep_classes)
    return _run(_Job(resolve(inherited(start)), data, Path(out) if out else None, on_epoch, started, origin))


def resume(
    run: PathLike,
    *,
    data: Paths | None = None,
    device: str | None = None,
    workers: int | None = None,
    plugins: Iterable[PathLike] = (),
    on_epoch: OnEpoch = None,
    started: float | None = None,
) -> CsvRow:
    """Go on from a run's last.pt. Give `data` only if the dataset has moved."""
    started = started or time.monotonic()
    registry.load_plugins(plugins)
    out = Path(run).parent if Path(run).is_file() else Path(run)
    if not (out / "last.pt").exists():
        raise BadFile(out, "holds no last.pt, so there is no run to resume")
    last = load_checkpoint(out / "last.pt")
    if last.training is None:
        raise BadFile(out / "last.pt", "holds weights only, so it cannot be resumed; start from it with --weights")
    progress = Progress.from_state_dict(last.training["progress"])
    data = data or recorded_data(out)
    if progress.finished:
        log.info(
            "This run has finished. To train further, in a new folder: %s",
            advice.to_train_further(out, last.config, data),
        )
        if (out / "curves.png").exists() and progress.best:
            return progress.best.to_row()
    if device:
        last.config.train.device = device
    if workers is not None:
        last.config.train.workers = workers
    spent = progress.epochs[-1].seconds if progress.epochs else 0
    return _run(_Job(last.config, data, out, on_epoch, started - spent, last))


@naming_view_errors()
def _run(job: _Job) -> CsvRow:
    device = choose_device(job.config.train.device)
    # The run seeds PyTorch, and the caller gets its own random numbers back afterwards.
    own_randomness = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with own_randomness, using(device), join_world(device) as world, ExitStack() as stack:
        with world.failing_together():
            dataset = Dataset(job.data)
            data = _open_data(job, dataset)
        with _explaining_memory():
            if isinstance(job.origin, _New):
                trainer = _new_trainer(job, job.origin, data, world)
            else:
                trainer = _resumed_trainer(job, job.origin, data, world)
        with world.failing_together():
            # Only the leading process writes.
            folder = stack.enter_context(_open_folder(job, trainer, dataset, data)) if world.leads else None
        with _explaining_memory(), _offering_resume(folder):
            if folder and not trainer.progress.history:
                draw_first_batch(trainer, folder.path / "batch.jpg")
            for epoch in stack.enter_context(closing(trainer.epochs())):
                if folder:
                    _save_epoch(epoch, trainer, folder, job.on_epoch)
        best = trainer.progress.best
        assert best is not None
        if folder:
            draw_validation(trainer, folder.path / "validation.jpg")
            plot_training(trainer.progress.rows, folder.path / "curves.png")
            _log_best(best, folder)
            log.info("%s", "\n  ".join(["Next:", *advice.to_use(folder.path, job.data, str(data.val.images.file[0]))]))
    return best.to_row()


def _save_epoch(epoch: Epoch, trainer: Trainer, folder: RunFolder, on_epoch: OnEpoch) -> None:
    progress = trainer.progress
    best = trainer.checkpoint(resumable=False) if progress.best is epoch else None
    folder.save(trainer.checkpoint(resumable=True), best, progress.rows)
    if on_epoch or progress.finished:
        folder.wait()
    if on_epoch:
        on_epoch(epoch.to_row())


def _log_best(best: Epoch, folder: RunFolder) -> None:
    assert best.validation is not None
    log.info("Best mAP %.4f (mAP50 %.4f), in %s", best.validation.map, best.validation.map50, folder.path / "best.pt")
    if best.number == 0:
        log.info("No epoch scored higher than the starting weights, so best.pt holds those.")


def _open_data(job: _Job, dataset: Dataset) -> TrainingData:
    settings = job.config.data
    if isinstance(job.origin, Checkpoint) and job.origin.val_split == HOLDOUT:
        settings = replace(settings, val=HOLDOUT)  # A resumed run goes on validating on the images that it set aside.
    data = training_data(dataset, settings, job.config.train.seed, _past(job))
    refuse_writing_into(job.out or Path("runs"), [data.train, data.val])
    resumed = job.origin.training if isinstance(job.origin, Checkpoint) else None
    if resumed and resumed["progress"]["fingerprint"] != data.fingerprint():
        cause = "its images or labels have changed since the run began, or a newer version reads them differently"
        cure = f"Undo the change, or start a new run with --weights {Path(job.out or '', 'last.pt')}."
        raise BadFile(dataset.path, f"{cause}. {cure}")
    for verb, name, split in (("Training", data.train_name, data.train), ("Validating", data.val_name, data.val)):
        log.info("%s", f"{verb} on '{name}': {len(split):,} images, {len(split.boxes.image):,} boxes.")
    if data.val_name == HOLDOUT and (others := [name for name in dataset.names if name != data.train_name]):
        log.info("To validate on one of the dataset's other splits (%s), add data.val=NAME.", abridge(others))
    if 0 < data.held_out.sum() < len(data.val):
        log.info("%d of those are set aside from sources with no validation split.", data.held_out.sum())
    trained, validated = (split.boxes.classes[split.boxes.kind == Kind.OBJECT] for split in (data.train, data.val))
    if unscored := [data.train.names[index] for index in np.setdiff1d(trained, validated)]:
        log.warning("The validation split has no box of these classes, so they are not scored: %s.", abridge(unscored))
    if notes := summarise(data.problems):
        log.info("%s", "\n  ".join(["Repaired or left out (`detector check-data` lists each):", *notes]))
    return data


def _past(job: _Job) -> Past:
    """The starting weights' record of their images. A resumed run divides its data by the same one again."""
    if isinstance(job.origin, Checkpoint):
        return Past(*(job.origin.training or {})["past"])
    start = job.origin.weights
    return Past(start.trained_on, start.held_out) if start else NO_PAST


def _new_trainer(job: _Job, origin: _New, data: TrainingData, world: World) -> Trainer:
    if origin.weights and origin.keep_classes:
        beginning = begin_keeping(origin.resolve, origin.weights, data, world)
    else:
        beginning = begin(origin.resolve, origin.weights, data, world)
    past = _past(job)
    blank = Checkpoint(
        config=beginning.config,
        classes=beginning.classes,
        weights={},
        val_split=data.val_name,
        held_out=sorted(set(data.val_keys.content[data.held_out].tolist())),
        trained_on=sorted({*past.trained_on, *data.train_keys.content.tolist()}),
        training={"carried": tuple(beginning.carried), "past": tuple(past)},  # resuming needs these as they are now
    )
    trainer = _trainer(blank, beginning, data, world, Progress(data.fingerprint()), job.started)
    if origin.weights:
        trainer.validate_start()
    return trainer


def _resumed_trainer(job: _Job, last: Checkpoint, data: TrainingData, world: World) -> Trainer:
    assert last.training is not None
    last.check_plugins(last.config)
    model = build_model(last.config.model, len(last.classes), initialise=False)
    beginning = Beginning(last.config, last.classes, model, Carried(*last.training["carried"]))
    blank = replace(last, weights={}, training={key: last.training[key] for key in ("carried", "past")})
    progress = Progress.from_state_dict(last.training["progress"])
    trainer = _trainer(blank, beginning, data, world, progress, job.started)
    trainer.step.load_state_dict(last.training["step"], last.weights)
    return trainer


def _trainer(
    blank: Checkpoint, beginning: Beginning, data: TrainingData, world: World, progress: Progress, started: float
) -> Trainer:
    if added := blank.config.model.added_classes:
        data = for_added_classes(data, blank.classes, added[-1])
    trainer = Trainer(blank, data, beginning.model, world, progress, started)
    step, memory = trainer.step, blank.config.finetune.memory
    pull = min(step.steps_per_update / (memory * trainer.steps_per_epoch), 1) if memory else 0
    restrain(step.model, step.optimizer, beginning.carried, pull)
    log.info("Device %s, %s.", world.device, step.precision)
    return trainer


@contextmanager
def _open_folder(job: _Job, trainer: Trainer, dataset: Dataset, data: TrainingData) -> Iterator[RunFolder]:
    world, progress, out = trainer.world, trainer.progress, job.out or numbered_folder("train")
    paths = list(map(str, dataset.paths))
    facts: dict[str, Any] = {"data": paths if len(paths) > 1 else paths[0]}
    facts |= {"train": data.train_name, "val": data.val_name}
    facts |= {"processes": world.size, "device": str(world.device), "precision": str(trainer.step.precision)}
    with claim(out):
        # Another process may have used the folder while this one read its data.
        if isinstance(job.origin, _New):
            refuse_used(out)
        elif load_checkpoint(out / "last.pt").epoch != job.origin.epoch:
            raise BadFile(out, "another run went on in this folder just now; resume it again")
        log.info("Writing to %s", out)
        best = trainer.checkpoint(resumable=False) if progress.start and not progress.history else None
        held_out = data.val.images.file[data.held_out].tolist()
        folder = RunFolder(out, trainer.checkpoint(resumable=True), best, progress.rows, facts, held_out)
        with closing(folder):
            yield folder


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError("The device ran out of memory. Use a smaller --batch or --imgsz, and a new --out.") from error


@contextmanager
def _offering_resume(folder: RunFolder | None) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, UserError, OSError) as error:
        if folder and not isinstance(error, Diverged):
            error.add_note(f"last.pt is whole. To go on from it: {advice.to_resume(folder.path)}")
        raise
