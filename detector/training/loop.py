"""The training loop: epochs of steps, validation, and when to stop."""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

import torch
from tqdm import tqdm

from detector import log
from detector.data.splits import TrainingData
from detector.engine.checkpoint import Checkpoint
from detector.errors import UserError
from detector.loader.batches import Request
from detector.loss import packer
from detector.model import Detector
from detector.structures import Batch, Terms
from detector.training.feed import Feed
from detector.training.history import Epoch, Progress, Validation
from detector.training.processes import World
from detector.training.schedule import Schedule, TimedSchedule
from detector.training.step import Step
from detector.training.validation import Validator
from detector.training.wrappers import wrap

TRAINED_PER_VALIDATED = 10  # images. This keeps validation to a few per cent of a run.
DIVERGED_RATIO = 100  # of an epoch's loss to the first epoch's
_LONG_STEPS, _LONG_MINUTES = 10_000, 20  # A run of this length repays compiling.
_CLOSING_SECONDS = 2.5  # for the last checkpoint, the plots and the interpreter's exit


class Diverged(UserError):
    """Resuming would only diverge again."""


class Trainer:
    def __init__(
        self, blank: Checkpoint, data: TrainingData, model: Detector, world: World, progress: Progress, started: float
    ) -> None:
        """`blank` holds the config, and all else that is the same in each of the run's checkpoints.

        `started` is by `time.monotonic`, as if the run had never been interrupted.
        """
        self.config = config = blank.config
        self._blank, self.world, self.progress, self.started = blank, world, progress, started

        pack = packer(model.strides, model.needs_nms, config.loss)
        with world.failing_together():
            self.feed = Feed(data.train, config, pack, world)
            self.validator = Validator(data.val, config, pack, world, self.feed.spare_bytes)
        self.steps_per_epoch = self.feed.source.steps

        self.step = Step(model, config, world, self.feed.batch)
        self.run_step = wrap(self.step, world, config, self._should_compile())

        self.schedule = Schedule(config, self.steps_per_epoch)
        if config.train.minutes:
            deadline = started + 60 * config.train.minutes
            self.schedule = TimedSchedule(config, self.steps_per_epoch, deadline, len(progress.history), progress.done)
        self._validation_seconds = 0.0
        self._epoch_began = progress.done, started  # the share of the run, and the time
        self._reserves = deque([_CLOSING_SECONDS], maxlen=8)

    def epochs(self) -> Generator[Epoch, None, None]:
        """Train to the end, and give each epoch as it is done."""
        progress = self.progress
        if isinstance(self.schedule, TimedSchedule):
            self.schedule.start_clock()
        requests = self.schedule.requests(first_epoch=len(progress.history))
        with closing(self.feed.stream(requests, self._should_compile())) as batches:
            while not progress.finished:
                self._epoch_began = progress.done, time.monotonic()
                epoch = self._train_one_epoch(len(progress.history), batches)
                self._refuse_divergence(epoch)
                if progress.done >= 1 or self._validation_due(epoch):
                    epoch.validation = self._validate()
                epoch.seconds = self._seconds()
                progress.history.append(epoch)
                log.info("%s", self._describe(epoch))
                progress.finished = progress.done >= 1 or self._out_of_patience(epoch)
                yield epoch

    def _train_one_epoch(self, index: int, batches: Iterator[tuple[Request, Batch]]) -> Epoch:
        """`index` is the number of epochs before this one."""
        # Blocks such as dropout draw from this, and must draw the same in a resumed run.
        torch.manual_seed(hash((self.config.train.seed, index, self.world.rank)))
        sums: Terms = {}
        hidden = None if self.world.leads else True  # None hides the bar unless there is a terminal.
        with tqdm(range(1, self.steps_per_epoch + 1), f"epoch {index + 1}", leave=False, disable=hidden) as bar:
            for count in bar:
                began = time.monotonic()
                request, batch = next(batches)
                lr_factor = self.schedule.lr_factor(self.schedule.progress(index, count - 1))
                update = count % self.step.steps_per_update == 0 or count == self.steps_per_epoch
                if update:
                    self.step.prepare_update(lr_factor)
                terms = self.run_step(batch.to(self.step.device), update)

                for name, value in terms.items():
                    sums[name] = sums.get(name, 0) + value
                self._follow_clock(index + count / self.steps_per_epoch, time.monotonic() - began, request.size)
                self.progress.done = self.schedule.progress(index, count)
                if not bar.disable:
                    bar.set_postfix_str(self._time_left(), refresh=False)
                if self.progress.done >= 1:
                    break

        # The processes have shared their gradients all along. Their losses and statistics are shared now.
        buffers = [*self.step.learner.buffers(), *self.step.averaged.buffers()]
        self.world.average([*sums.values(), *(buffer for buffer in buffers if buffer.is_floating_point())])
        losses = {name: float(value / count) for name, value in sums.items()}
        return Epoch(index + 1, request.size, self.step.peak_rates[0] * lr_factor, losses)

    def validate_start(self) -> None:
        """Score the starting weights, so that they compete for best.pt."""
        validation = self._validate()
        self.progress.start = Epoch(0, validation=validation, seconds=self._seconds())
        log.info("Before training: mAP50 %.3f  mAP %.3f", validation.map50, validation.map)

    def checkpoint(self, resumable: bool) -> Checkpoint:
        training = None
        if resumable:
            state = {"step": self.step.state_dict(), "progress": self.progress.state_dict()}
            training = (self._blank.training or {}) | state
        weights = self.step.averaged.model.state_dict()
        return replace(self._blank, weights=weights, epoch=len(self.progress.history), training=training)

    def _validate(self) -> Validation:
        began = time.monotonic()
        validation = self.validator(self.step.averaged)
        self._validation_seconds = time.monotonic() - began
        return validation

    def _validation_due(self, epoch: Epoch) -> bool:
        schedule = self.config.schedule
        trained_per_epoch = self.steps_per_epoch * self.step.batch_size
        automatic = math.ceil(TRAINED_PER_VALIDATED * len(self.validator.split) / trained_per_epoch)
        if schedule.patience:
            automatic = min(automatic, schedule.patience)
        return epoch.number % (schedule.validate_every or automatic) == 0

    def _out_of_patience(self, epoch: Epoch) -> bool:
        patience, best = self.config.schedule.patience, self.progress.best
        if not patience or not best or not epoch.validation or epoch.number - best.number < patience:
            return False
        log.info("Stopping early: mAP has not improved for %d epochs.", patience)
        return True

    def _refuse_divergence(self, epoch: Epoch) -> None:
        first = self.progress.history[0] if self.progress.history else epoch
        loss = sum(epoch.losses.values())
        limit = DIVERGED_RATIO * max(sum(first.losses.values()), 1)
        tensors = [*self.step.model.parameters(), *self.step.model.buffers()]
        lengths = torch.stack(torch._foreach_norm([tensor for tensor in tensors if tensor.is_floating_point()]))
        if not (lengths.isfinite().all() and math.isfinite(loss) and loss <= limit):
            raise Diverged(
                f"Training diverged in epoch {epoch.number}, with a loss of {loss:.4g}. last.pt still holds the end of "
                f"epoch {epoch.number - 1}. Try a lower optimizer.lr, or train.precision=float32."
            )

    def _should_compile(self) -> bool:
        settings = self.config.train
        if settings.compile.lower() != "auto":
            return settings.compile.lower() == "true"
        if settings.minutes:
            return settings.minutes >= _LONG_MINUTES
        return self.steps_per_epoch * settings.epochs >= _LONG_STEPS

    def _follow_clock(self, epochs: float, step_seconds: float, size: int) -> None:
        """Move a timed run's schedule on, keeping enough time for the last step and all that follows it."""
        if not isinstance(self.schedule, TimedSchedule):
            return
        validation_seconds = 1.2 * self._validation_seconds
        if not validation_seconds:
            # Until it has been measured, validating an image is taken to cost as much as training on one.
            per_image = step_seconds / self.step.batch_size * (self.config.train.imgsz / size) ** 2
            validation_seconds = per_image * len(self.validator.split)
        self._reserves.append(validation_seconds + step_seconds + _CLOSING_SECONDS)
        self.schedule.advance(epochs, reserve=min(self._reserves))  # One slow step must not end the run.
        self.schedule.done = self.world.gather(self.schedule.done)[0]  # Every process goes by the leader's clock.

    def _seconds(self) -> float:
        return round(time.monotonic() - self.started, 2)

    def _describe(self, epoch: Epoch) -> str:
        place = f"({self.progress.done:.0%})" if self.config.train.minutes else f"of {self.config.train.epochs}"
        parts = [f"epoch {epoch.number} {place}", f"{epoch.imgsz} px"]
        parts += [f"{name} {value:.3f}" for name, value in epoch.losses.items()]
        parts.append(f"{epoch.seconds:.0f} s")
        if epoch.validation:
            parts += [f"mAP50 {epoch.validation.map50:.3f}", f"mAP {epoch.validation.map:.3f}"]
        if self.progress.done < 1:
            parts.append(self._time_left())
        return "  ".join(parts)

    def _time_left(self) -> str:
        since, began = self._epoch_began
        seconds = self.schedule.seconds_left(since, self.progress.done, time.monotonic() - began)
        return f"{tqdm.format_interval(seconds)} left"
