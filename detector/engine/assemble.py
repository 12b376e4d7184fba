"""Putting a run's parts together: the step, the images, the schedule and the stream of batches."""

import logging
from collections.abc import Generator
from functools import partial

import torch

from detector.data.device_paint import DevicePainter
from detector.data.loader import Batches, Request, load
from detector.data.splits import HOLDOUT, TrainingData, short_keys
from detector.data.store import ImageStore, free_shared_memory, machine_memory
from detector.engine.checkpoint import Checkpoint
from detector.engine.distributed import World
from detector.engine.schedule import Position, Schedule, TimedSchedule
from detector.engine.step import Step
from detector.engine.trainer import Progress, Trainer
from detector.engine.validate import Validator
from detector.errors import UserError
from detector.hardware import cores
from detector.loss import pack_targets
from detector.model import Detector
from detector.schema import Config, TrainConfig
from detector.structures import Batch

log = logging.getLogger("detector")

BatchStream = Generator[tuple[Request, Batch], None, None]

_REPAYS_COMPILING_STEPS, _REPAYS_COMPILING_MINUTES = 10_000, 20
_MOST_WORKERS = 14


def assemble(
    config: Config,
    data: TrainingData,
    model: Detector,
    progress: Progress,
    device: torch.device,
    world: World,
    started: float,
) -> tuple[Trainer, BatchStream]:
    settings = config.train
    step = Step(model, config, device, world, _batch_size(settings, len(data.train), world))
    workers = _workers(settings, device, world)
    budget = _store_budget(config, world, shared=workers > 0)
    pack = partial(pack_targets, strides=model.strides, tiny_boxes=config.loss.tiny_boxes)
    with world.failing_together():
        store = ImageStore(data.train.images, settings.imgsz, budget, shared=workers > 0)
        validator = Validator(
            data.val, config, pack, device, world, budget - (0 if store.pixels is None else store.bytes)
        )
    source = Batches(data.train, store, config.augment, pack, step.batch, settings.seed, world.rank, world.size)

    epoch, schedule = len(progress.history), Schedule(config, source.steps)
    if settings.minutes:
        schedule = TimedSchedule(config, source.steps, started + 60 * settings.minutes, Position(epoch, progress.done))
    painter = DevicePainter.if_possible(source, device) if settings.paint_on_device else None
    if _should_compile(settings, source.steps):
        step.compile()
        if painter:
            painter.compile()
    batches = load(
        painter.plan if painter else source.__getitem__, schedule.requests(epoch), workers, device.type == "cuda"
    )
    if painter:
        batches = ((request, painter.paint(plans, request.size)) for request, plans in batches)

    if world.leads:
        where = "decoded as they are read" if store.pixels is None else f"kept in {store.bytes / 2**20:,.0f} MB"
        log.info("Device %s, %s, batch %d, %d workers; images %s.", device, step.precision, step.batch, workers, where)
    held_out = data.val_keys if data.val_name == HOLDOUT else []
    template = Checkpoint(config, data.train.names, {}, 0, data.val_name, held_out, short_keys(data.train_keys))
    return Trainer(step, schedule, validator, world, progress, template, started), batches


def _batch_size(settings: TrainConfig, images: int, world: World) -> int:
    if settings.batch % world.size:
        raise UserError(f"The batch of {settings.batch} must divide evenly among the {world.size} processes.")
    batch = min(settings.batch, -(-images // world.size) * world.size)
    if batch == world.size and settings.imgsz == 32:
        raise UserError("Batch norm cannot train on one image of 32 px. Raise the batch or imgsz.")
    return batch


def _workers(settings: TrainConfig, device: torch.device, world: World) -> int:
    """On a CPU the model needs every core, and painting is a few per cent of a step."""
    automatic = min(cores() // world.on_this_machine - 1, _MOST_WORKERS) if device.type == "cuda" else 0
    batch_bytes = settings.batch // world.size * settings.imgsz**2 * 3
    room = free_shared_memory() // (8 * batch_bytes * world.on_this_machine)  # workers hand batches over there
    wanted = max(automatic, 0) if settings.workers is None else settings.workers
    if room < wanted:
        log.warning("Shared memory has room for only %d loader workers. In Docker, raise --shm-size.", room)
    return min(wanted, room)


def _store_budget(config: Config, world: World, shared: bool) -> float:
    """Bytes for this process's decoded images. Half of the shared memory is left for batches."""
    memory = machine_memory() / 2 if config.data.store_gb is None else config.data.store_gb * 2**30
    return min(memory, free_shared_memory() / 2 if shared else memory) / world.on_this_machine


def _should_compile(settings: TrainConfig, steps_per_epoch: int) -> bool:
    if settings.compile != "auto":
        return settings.compile.lower() == "true"
    if settings.minutes:
        return settings.minutes >= _REPAYS_COMPILING_MINUTES
    return steps_per_epoch * settings.epochs >= _REPAYS_COMPILING_STEPS
