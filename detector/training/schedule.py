"""Where a run stands, and what its learning rate, image size and augmentation are there."""

import time
from collections.abc import Iterator
from itertools import count

from detector.loader.batches import Request
from detector.schema import SIZE_STEP, Config, Span, parse_span

_EPS = 1e-9


class Schedule:
    """A run of a number of epochs. Everything about it follows from the step."""

    def __init__(self, config: Config, steps_per_epoch: int) -> None:
        self.config, self.steps_per_epoch = config, steps_per_epoch

    def progress(self, epoch: int, step: int) -> float:
        """From 0 to 1."""
        return (epoch + step / self.steps_per_epoch) / self.config.train.epochs

    def share(self, span: Span) -> float:
        """The span as a share of the run."""
        return max(amount if is_share else amount * self.share_per_epoch() for amount, is_share in parse_span(span))

    def share_per_epoch(self) -> float:
        return 1 / self.config.train.epochs

    def lr_factor(self, progress: float) -> float:
        """The share of the peak rate. It rises from zero, holds, and then falls in a straight line to `final_lr`."""
        schedule = self.config.schedule
        warmup, hold = self.share(schedule.warmup), self.share(schedule.hold)
        one_step = self.share_per_epoch() / self.steps_per_epoch
        risen = min((progress + one_step) / warmup, 1) if warmup else 1
        fallen = min(max(progress - hold, 0) / max(1 - hold, _EPS), 1)
        return risen * (1 - fallen * (1 - schedule.final_lr))

    def request(self, epoch: int, step: int) -> Request:
        progress, schedule = self.progress(epoch, step), self.config.schedule
        mosaic = progress + _EPS < 1 - self.share(schedule.mosaic_off)
        flips = progress + _EPS < 1 - self.share(schedule.flips_off)
        return Request(epoch, step, self.image_size(progress), mosaic, flips)

    def image_size(self, progress: float) -> int:
        """Each of `schedule.sizes` lasts for an equal part of the run."""
        sizes, imgsz = self.config.schedule.sizes, self.config.train.imgsz
        part = min(int(progress * len(sizes) + _EPS), len(sizes) - 1)
        size = round(sizes[part] * imgsz / SIZE_STEP) * SIZE_STEP
        # A 32 px image is one cell at P5, and batch norm needs more than that from a batch of one.
        return max(size, min(2 * SIZE_STEP, imgsz))

    def seconds_left(self, since: float, now: float, seconds: float) -> float:
        """Given the `seconds` that it took from one progress to another. A step's time goes by its pixels."""
        parts = len(self.config.schedule.sizes)

        def pixels(start: float, stop: float) -> float:
            shares = (min(stop, (part + 1) / parts) - max(start, part / parts) for part in range(parts))
            return sum(max(share, 0) * self.image_size(part / parts) ** 2 for part, share in enumerate(shares))

        return seconds * pixels(now, 1) / max(pixels(since, now), _EPS)

    def requests(self, first_epoch: int) -> Iterator[Request]:
        """Without end: the loader reads ahead, and the trainer decides when to stop."""
        return (self.request(epoch, step) for epoch in count(first_epoch) for step in range(self.steps_per_epoch))


class TimedSchedule(Schedule):
    """A run that ends by a deadline. Its progress is the share of its time that has gone."""

    def __init__(self, config: Config, steps_per_epoch: int, deadline: float, epochs: float, done: float) -> None:
        """`epochs` and `done` are how far a resumed run had come."""
        super().__init__(config, steps_per_epoch)
        self.deadline, self.epochs, self.done, self._ticked = deadline, epochs, done, time.monotonic()

    def start_clock(self) -> None:
        """The time that went on starting up is not part of the schedule."""
        self._ticked = time.monotonic()

    def advance(self, epochs: float, reserve: float) -> None:
        """Spread what is left of the schedule over the time left, less `reserve` seconds to finish in."""
        clock = time.monotonic()
        gone = (clock - self._ticked) / max(self.deadline - reserve - self._ticked, _EPS)
        self.epochs, self.done, self._ticked = epochs, min(self.done + (1 - self.done) * gone, 1), clock

    def progress(self, epoch: int, step: int) -> float:
        return self.done

    def seconds_left(self, since: float, now: float, seconds: float) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def share_per_epoch(self) -> float:
        return self.done / self.epochs if self.epochs else _EPS * 1e3
