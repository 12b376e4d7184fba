"""What feeds the training step, sized to the machine: the image store, the loader's workers and the painter."""

import math
from collections.abc import Generator, Iterable
from functools import partial

from detector import log
from detector.errors import UserError
from detector.loader.batches import Batches, Pack, Request
from detector.loader.device_paint import DevicePainter, plan_batch, why_not_on_device
from detector.loader.store import ImageStore
from detector.loader.workers import load
from detector.machine import cores, free_shared_memory, memory
from detector.records import Split
from detector.schema import Config, TrainConfig
from detector.structures import Batch
from detector.training.processes import World

_MOST_WORKERS = 14


class Feed:
    def __init__(self, split: Split, config: Config, pack: Pack, world: World) -> None:
        self.settings, self.device = config.train, world.device
        self.batch = _batch_size(config.train, len(split), world)
        self.workers = _workers(config.train, world)
        # The other half of the shared memory is left for batches.
        shareable = free_shared_memory() / 2 if self.workers else math.inf
        wanted = memory() / 2 if config.data.store_gb is None else config.data.store_gb * 2**30
        budget, shared = min(wanted, shareable) / world.on_this_machine, self.workers > 0
        store = ImageStore(split.images, config.train.imgsz, budget, shared, config.data.pixel_range)
        if pool := config.augment.mosaic_pool:
            # The workers are up to two batches each ahead, and so may be in several pools at once.
            in_use = (2 * pool + (2 * self.workers + 1) * self.batch) // world.size
            store.keep_recent(in_use, min(memory() / 8, shareable) / world.on_this_machine, shared)
        self.spare_bytes = budget - store.bytes_held
        self.source = Batches(split, store, config, pack, range(world.rank, self.batch, world.size))
        where = "decoded as they are read, and the latest kept" if store.pixels is None else "kept"
        log.info(
            "Batch %d, %d workers; images %s in %s MB.", self.batch, self.workers, where, f"{store.bytes_held >> 20:,}"
        )

    def stream(self, requests: Iterable[Request], compiled: bool) -> Generator[tuple[Request, Batch], None, None]:
        loaded = partial(load, requests=requests, workers=self.workers, pin_memory=self.device.type == "cuda")
        if not self.settings.paint_on_device:
            return loaded(self.source.__getitem__)
        if obstacle := why_not_on_device(self.source, self.device):
            log.warning("Painting in the loader, not on the device: %s.", obstacle)
            return loaded(self.source.__getitem__)
        paint, planned = DevicePainter(self.source.store, self.device, compiled), partial(plan_batch, self.source)
        return ((request, paint(tensors, targets, request.size)) for request, (tensors, targets) in loaded(planned))


def _batch_size(settings: TrainConfig, images: int, world: World) -> int:
    if settings.batch % world.size:
        raise UserError(f"The batch of {settings.batch} must divide evenly among the {world.size} processes.")
    batch = min(settings.batch, math.ceil(images / world.size) * world.size)
    if batch == world.size and settings.imgsz == 32:
        raise UserError("Batch norm cannot train on one image of 32 px. Raise the batch or imgsz.")
    return batch


def _workers(settings: TrainConfig, world: World) -> int:
    """On a CPU the model needs every core, and painting is a few per cent of a step."""
    automatic = min(cores() // world.on_this_machine - 1, _MOST_WORKERS) if world.device.type == "cuda" else 0
    batch_bytes = settings.batch // world.size * settings.imgsz**2 * 3
    room = free_shared_memory() // (8 * batch_bytes * world.on_this_machine)  # Workers hand batches over there.
    wanted = max(automatic, 0) if settings.workers is None else settings.workers
    if room < wanted:
        log.warning("Shared memory has room for only %d loader workers. In Docker, raise --shm-size.", room)
    return min(wanted, room)
