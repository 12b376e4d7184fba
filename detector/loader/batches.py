"""Training batches. Each is a function of (seed, epoch, sample), so the number of workers changes nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from detector import registry
from detector.loader import mixup  # noqa: F401 (registers itself)
from detector.loader.mosaic import Plan, Planner
from detector.loader.paint import paint
from detector.loader.store import ImageStore
from detector.records import Split
from detector.schema import Config
from detector.structures import Batch, Labels, Sample, Targets

Pack = Callable[[Sequence[Labels], tuple[int, int]], Targets]  # labels, and the images' height and width

_ORDER, _SAMPLE = 0, 1  # separate streams of random numbers
_MOST_PROCESSES = 8


class Request(NamedTuple):
    """Which batch the schedule wants, and how it is to be made."""

    epoch: int
    step: int  # within the epoch
    size: int  # the side of its square images
    mosaic: bool  # false in the run's closing span
    flips: bool = True


class Draw(NamedTuple):
    """One sample's plan, with what it was drawn from."""

    plan: Plan
    partners: np.ndarray
    rng: np.random.Generator


class Batches:
    """`batches[request]` is this process's share of one step's batch.

    Every batch is full, so that shapes stay the same: an epoch's last wraps round to its first images.
    """

    def __init__(self, split: Split, store: ImageStore, config: Config, pack: Pack, slots: range) -> None:
        """`slots` are this process's places in a batch of `slots.stop` images."""
        self.store, self.pack = store, pack
        self.planner = Planner(split, store.sizes, config.augment)
        self.seed, self.slots, self.batch = config.train.seed, slots, slots.stop
        self.steps = math.ceil(len(store) / self.batch)
        self.pool = config.augment.mosaic_pool
        self._everything = np.arange(len(store))
        self._order_epoch, self._order = -1, self._everything
        self._build_augmentations()

    def __getitem__(self, request: Request) -> Batch:
        images, labels = self.samples(request)
        return Batch(images, self.pack(labels, (request.size, request.size)))

    def samples(self, request: Request) -> tuple[torch.Tensor, list[Labels]]:
        images = np.empty((len(self.slots), request.size, request.size, 3), np.uint8)
        labels = []
        for draw, image in zip(self.draws(request), images, strict=True):
            labels.append(self._sample(draw, request, out=image))
        return torch.from_numpy(images), labels

    def draws(self, request: Request) -> Iterator[Draw]:
        if self._order_epoch != request.epoch:
            rng = np.random.default_rng([self.seed, request.epoch, _ORDER])
            self._order_epoch, self._order = request.epoch, rng.permutation(len(self.store))
        for slot in self.slots:
            position = request.step * self.batch + slot
            rng = np.random.default_rng([self.seed, request.epoch, _SAMPLE, position])
            place = position % len(self.store)
            partners = self._partners(place)
            plan = self.planner.plan(self._order[place], partners, request.size, request.mosaic, rng, request.flips)
            yield Draw(plan, partners, rng)

    def _partners(self, place: int) -> np.ndarray:
        """The images that may share a sample with the one at this place in the epoch's order.

        The order is cut into pools, so that an image's uses lie close together and one decoding serves them all. Every
        eighth image of a pool falls to the same process, whether there are 1, 2, 4 or 8.
        """
        count = len(self.store)
        if not self.pool or count <= self.pool:
            return self._everything
        pools = math.ceil(count / self.pool)
        own = place * pools // count
        start, stop = math.ceil(own * count / pools), math.ceil((own + 1) * count / pools)
        return self._order[start + (place - start) % _MOST_PROCESSES : stop : _MOST_PROCESSES]

    def _sample(self, draw: Draw, request: Request, out: np.ndarray) -> Labels:
        """Paint one sample into `out`, and apply any extra augmentations to it."""
        plan, partners, rng = draw

        def another() -> Sample:
            image = partners[rng.integers(len(partners))]
            other = self.planner.plan(image, partners, request.size, True, rng, request.flips)
            return paint(other, self.store, np.empty_like(out))

        sample = paint(plan, self.store, out)
        for augmentation in self.augmentations if request.mosaic else ():
            sample = augmentation(sample, another, rng)
        if sample.image is not out:
            out[:] = sample.image
        return sample.labels

    def _build_augmentations(self) -> None:
        specs = self.planner.config.extra
        self.augmentations = [registry.build("augmentation", spec, "augment.extra") for spec in specs]

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker can only make a plugin's objects after it has run the plugin's file.
        return self.__dict__ | {"augmentations": [], "plugins": list(registry.LOADED_PLUGINS)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        registry.load_plugins(state["plugins"])
        self._build_augmentations()
