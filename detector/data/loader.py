"""Training batches. Each is a function of (seed, epoch, sample), so the number of workers changes nothing."""

import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from detector import registry
from detector.data import mixup  # noqa: F401 (registers itself)
from detector.data.mosaic import Plan, Planner
from detector.data.paint import paint
from detector.data.store import ImageStore
from detector.errors import UserError
from detector.records import Split
from detector.schema import AugmentConfig
from detector.structures import Batch, Labels, Sample, Targets

Pack = Callable[[Sequence[Labels], tuple[int, int]], Targets]  # labels, and the images' height and width

_ORDER, _SAMPLE = 0, 1  # separate streams of random numbers


class Request(NamedTuple):
    epoch: int
    step: int  # within the epoch
    size: int
    mosaic: bool


class Batches(Dataset[Any]):
    """`batches[request]` is this process's share of one step's batch.

    Every batch is full, so that shapes stay the same: an epoch's last wraps round to its first images.
    """

    def __init__(
        self,
        split: Split,
        store: ImageStore,
        config: AugmentConfig,
        pack: Pack,
        batch: int,
        seed: int,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        self.store, self.planner, self.pack, self.seed = store, Planner(split, store.sizes, config), pack, seed
        self.batch, self.own_slots = batch, range(rank, batch, world)
        self.steps = -(-len(store) // batch)
        self._order: tuple[int, np.ndarray] = (-1, np.empty(0))
        self._build_augmentations()

    def __getitem__(self, request: Request) -> Batch:
        images, labels = self.samples(request)
        return Batch(images, self.pack(labels, (request.size, request.size)))

    def samples(self, request: Request) -> tuple[torch.Tensor, list[Labels]]:
        images = np.empty((len(self.own_slots), request.size, request.size, 3), np.uint8)
        labels = [self._sample(*draw, request, out) for draw, out in zip(self.draws(request), images, strict=True)]
        return torch.from_numpy(images), labels

    def draws(self, request: Request) -> Iterator[tuple[Plan, np.random.Generator]]:
        """Each sample's plan, with the generator that it came from."""
        if self._order[0] != request.epoch:
            rng = np.random.default_rng([self.seed, request.epoch, _ORDER])
            self._order = request.epoch, rng.permutation(len(self.store))
        for slot in self.own_slots:
            position = request.step * self.batch + slot
            rng = np.random.default_rng([self.seed, request.epoch, _SAMPLE, position])
            yield (
                self.planner.plan(self._order[1][position % len(self.store)], request.size, request.mosaic, rng),
                rng,
            )

    def _sample(self, plan: Plan, rng: np.random.Generator, request: Request, out: np.ndarray) -> Labels:
        def painted(plan: Plan, image: np.ndarray) -> Sample:
            paint(plan, self.store, image)
            return Sample(image, plan.labels)

        def another() -> Sample:
            return painted(
                self.planner.plan(int(rng.integers(len(self.store))), request.size, True, rng), np.empty_like(out)
            )

        sample = painted(plan, out)
        for augmentation in self.augmentations if request.mosaic else ():
            sample = augmentation(sample, another, rng)
        if sample.image is not out:
            out[:] = sample.image
        return sample.labels

    def _build_augmentations(self) -> None:
        self.augmentations = [
            registry.build("augmentation", spec, "augment.extra") for spec in self.planner.config.extra
        ]

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker can only make a plugin's objects after it has run the plugin's file.
        return self.__dict__ | {"augmentations": list(registry.LOADED_PLUGINS)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        registry.load_plugins(state["augmentations"])
        self._build_augmentations()


class _Answers(Dataset[Any]):
    """Pairs each result with its request, and hands a user's error back whole rather than as a traceback."""

    def __init__(self, answer: Callable[[Request], Any]) -> None:
        self.answer = answer

    def __getitem__(self, request: Request) -> tuple[Request, Any]:
        try:
            return request, self.answer(request)
        except UserError as error:
            return request, UserError(str(error))


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process decides how to stop


def load(
    answer: Callable[[Request], Any],
    requests: Iterable[Request],
    workers: int,
    pin: bool = False,
    start: str | None = None,
) -> Generator[tuple[Request, Any], None, None]:
    """Answer requests in order, ahead of time in `workers` processes, started by the method `start`."""
    loader = DataLoader(
        _Answers(answer),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_start_worker,
        multiprocessing_context=start,
        generator=torch.Generator(),  # leaves the global stream alone
    )
    for request, result in loader:
        if isinstance(result, UserError):
            raise result
        yield request, result
