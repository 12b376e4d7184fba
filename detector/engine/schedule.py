"""Where a run stands, and what its learning rate, image size and augmentation are there."""

import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from detector.data.loader import Request
from detector.schema import SIZE_STEP, Config, Span, parse_span

_EPS = 1e-9


class Position(NamedTuple):
    epochs: float  # done so far
    progress: float  # from 0 to 1


class Schedule:
    """A run of a number of epochs. Everything about it follows from the step."""

    def __init__(self, config: Config, steps_per_epoch: int) -> None:
        self.config, self.steps_per_epoch = config, steps_per_epoch

    def position(self, epoch: int, step: int) -> Position:
        epochs = epoch + step / self.steps_per_epoch
        return Position(epochs, self.progress(epochs))

    def progress(self, epochs: float) -> float:
        return epochs / self.config.train.epochs

    def share(self, span: Span, at: Position) -> float:
        """The span as a share of the run."""
        amount, is_share = parse_span(span)
        return amount if is_share else amount * self.share_per_epoch(at)

    def share_per_epoch(self, at: Position) -> float:
        return 1 / self.config.train.epochs

    def lr_factor(self, at: Position) -> float:
        schedule = self.config.schedule
        warmup, hold = self.share(schedule.warmup, at), self.share(schedule.hold, at)
        one_step = self.share_per_epoch(at) / self.steps_per_epoch
        rise = min((at.progress + one_step) / warmup, 1) if warmup else 1
        fall = max(at.progress - hold, 0) / max(1 - hold, _EPS)
        return rise * (1 - min(fall, 1) * (1 - schedule.final_lr))

    def request(self, epoch: int, step: int) -> Request:
        at, sizes = self.position(epoch, step), self.config.schedule.sizes
        share = sizes[min(int(at.progress * len(sizes) + _EPS), len(sizes) - 1)]
        size = max(round(share * self.config.train.imgsz / SIZE_STEP), 1) * SIZE_STEP
        # A 32 px image is one cell at P5, and batch norm needs more than that from a batch of one.
        size = max(size, min(2 * SIZE_STEP, self.config.train.imgsz))
        mosaic = at.progress + _EPS < 1 - self.share(self.config.schedule.mosaic_off, at)
        return Request(epoch, step, size, mosaic)

    def requests(self, first_epoch: int) -> Iterator[Request]:
        """Without end: the loader reads ahead, and the trainer decides when to stop."""
        return (self.request(epoch, step) for epoch in count(first_epoch) for step in range(self.steps_per_epoch))


class TimedSchedule(Schedule):
    """A run that ends by a deadline. Its progress is the share of its time that has gone."""

    def __init__(self, config: Config, steps_per_epoch: int, deadline: float, start: Position) -> None:
        super().__init__(config, steps_per_epoch)
        self.deadline, self.now, self._ticked = deadline, start, time.monotonic()

    def advance(self, epochs: float, reserve: float) -> None:
        """Spread what is left of the schedule over the time left, less `reserve` seconds to finish in."""
        clock, done = time.monotonic(), self.now.progress
        gone = (clock - self._ticked) / max(self.deadline - reserve - self._ticked, _EPS)
        self.now, self._ticked = Position(epochs, min(done + (1 - done) * gone, 1)), clock

    def progress(self, epochs: float) -> float:
        return self.now.progress

    def share_per_epoch(self, at: Position) -> float:
        return self.now.progress / self.now.epochs if self.now.epochs else _EPS * 1e3
