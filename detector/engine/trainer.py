"""The training loop: epochs, validation, checkpoints and when to stop."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from tqdm import tqdm

from detector.data.loader import Request
from detector.engine.checkpoint import Checkpoint
from detector.engine.distributed import World
from detector.engine.ema import float_tensors
from detector.engine.run_folder import Row, RunFolder
from detector.engine.schedule import Schedule, TimedSchedule
from detector.engine.step import Step
from detector.engine.validate import Validator
from detector.errors import UserError
from detector.structures import Batch

log = logging.getLogger("detector")

TRAINED_PER_VALIDATED = 10  # images; the default keeps validation to a few per cent of a run
DIVERGED_RATIO = 100  # of an epoch's loss to the first epoch's
_CLOSING_SECONDS = 2.5  # for the last checkpoint, the plots and the interpreter's exit


class Diverged(UserError):
    """Resuming would only diverge again."""


@dataclass
class Progress:
    """What the loop itself must remember to resume."""

    data: str  # the dataset's path
    fingerprint: str
    history: list[Row] = field(default_factory=list)
    done: float = 0.0  # share of the schedule
    finished: bool = False

    @property
    def best(self) -> Row | None:
        return max((row for row in self.history if "val/map" in row), key=lambda row: row["val/map"], default=None)

    @property
    def seconds(self) -> float:
        return self.history[-1]["seconds"] if self.history else 0.0


@dataclass
class Trainer:
    step: Step
    schedule: Schedule
    validator: Validator
    world: World
    progress: Progress
    template: Checkpoint  # the parts of a checkpoint that never change
    started: float  # by time.monotonic, as if the run had never been interrupted
    _validation_seconds: float = 0.0
    _reserves: deque[float] = field(default_factory=lambda: deque([_CLOSING_SECONDS], maxlen=8))

    def checkpoint(self, resumable: bool) -> Checkpoint:
        training = {"step": self.step.state_dict(), "progress": asdict(self.progress)} if resumable else None
        weights, epoch = self.step.ema.model.state_dict(), len(self.progress.history)
        return replace(self.template, weights=weights, epoch=epoch, training=training)

    def fit(
        self, batches: Iterator[tuple[Request, Batch]], folder: RunFolder | None, on_epoch: Callable[[Row], Any] | None
    ) -> None:
        """Only the leading process has a `folder`."""
        progress = self.progress
        while not progress.finished:
            row = self.train_one_epoch(len(progress.history), batches)
            self._refuse_divergence(row)
            progress.finished = progress.done >= 1
            if progress.finished or self._validation_due(row):
                began = time.monotonic()
                row |= self.validator(self.step.ema.model)  # type: ignore[arg-type]
                self._validation_seconds = time.monotonic() - began
            row["seconds"] = round(time.monotonic() - self.started, 2)
            progress.history.append(row)
            progress.finished |= self._out_of_patience(row)
            if folder:
                best = self.checkpoint(resumable=False) if progress.best is row else None
                folder.save(self.checkpoint(resumable=True), best, progress.history)
                folder.log(row)
                log.info(self._describe(row))
                if on_epoch:
                    on_epoch(dict(row))

    def train_one_epoch(self, epoch: int, batches: Iterator[tuple[Request, Batch]]) -> Row:
        step, schedule, steps = self.step, self.schedule, self.schedule.steps_per_epoch
        seed = hash((self.template.config.train.seed, epoch, self.world.rank))
        torch.manual_seed(seed)  # for blocks that draw random numbers, such as dropout
        total = torch.zeros(len(step.criterion.names), device=step.device)
        with tqdm(range(steps), f"epoch {epoch + 1}", leave=False, disable=None if self.world.leads else True) as bar:
            for index in bar:
                began = time.monotonic()
                request, batch = next(batches)
                lr_factor = schedule.lr_factor(schedule.position(epoch, index))
                total += step(batch, lr_factor, (index + 1) % step.steps_per_update == 0 or index + 1 == steps)
                if isinstance(schedule, TimedSchedule):
                    reserve = self._closing_seconds(time.monotonic() - began, request.size)
                    schedule.advance(epoch + (index + 1) / steps, reserve)
                    schedule.now = self.world.gather(schedule.now)[0]  # the leader's clock
                self.progress.done = schedule.position(epoch, index + 1).progress
                if self.progress.done >= 1:
                    break
        buffers = [own for model in (step.model, step.ema.model) for own in model.buffers() if own.is_floating_point()]
        self.world.average([total, *buffers])
        losses = zip(step.criterion.names, (total / (index + 1)).tolist(), strict=True)
        row: Row = {"epoch": epoch + 1, "imgsz": request.size, "lr": step.peak_rates[0] * lr_factor}
        return row | {f"train/{name}": value for name, value in losses}

    def _closing_seconds(self, step_seconds: float, size: int) -> float:
        """The time to keep for the last step and all that follows it."""
        # Until it has been measured, validating an image is taken to cost as much as training on one.
        per_image = step_seconds / self.step.batch * (self.template.config.train.imgsz / size) ** 2
        validation = 1.2 * self._validation_seconds or per_image * len(self.validator.split)
        self._reserves.append(validation + step_seconds + _CLOSING_SECONDS)
        return min(self._reserves)  # one slow step must not end the run

    def _validation_due(self, row: Row) -> bool:
        images_per_epoch = self.schedule.steps_per_epoch * self.step.batch
        automatic = math.ceil(TRAINED_PER_VALIDATED * len(self.validator.split) / images_per_epoch)
        schedule = self.template.config.schedule
        return row["epoch"] % (schedule.validate_every or min(automatic, schedule.patience or automatic)) == 0

    def _out_of_patience(self, row: Row) -> bool:
        patience, best = self.template.config.schedule.patience, self.progress.best
        stop = bool(patience and best and "val/map" in row and row["epoch"] - best["epoch"] >= patience)
        if stop and self.world.leads and not self.progress.finished:
            log.info("Stopping early: mAP has not improved for %d epochs.", patience)
        return stop

    def _refuse_divergence(self, row: Row) -> None:
        first, loss = (
            sum(v for k, v in own.items() if k.startswith("train/")) for own in ([*self.progress.history, row][0], row)
        )
        weights = torch.stack(torch._foreach_norm(float_tensors(self.step.model)))
        if not (weights.isfinite().all() and math.isfinite(loss) and loss <= DIVERGED_RATIO * max(first, 1)):
            raise Diverged(
                f"Training diverged in epoch {row['epoch']}, with a loss of {loss:.4g}. last.pt still holds the end of "
                f"epoch {row['epoch'] - 1}. Try a lower optimizer.lr, or train.precision=float32."
            )

    def _describe(self, row: Row) -> str:
        settings = self.template.config.train
        place = f"({self.progress.done:.0%})" if settings.minutes else f"of {settings.epochs}"
        losses = "  ".join(f"{key[6:]} {value:.3f}" for key, value in row.items() if key.startswith("train/"))
        scores = f"  mAP50 {row['val/map50']:.3f}  mAP {row['val/map']:.3f}" if "val/map" in row else ""
        return f"epoch {row['epoch']} {place}  {row['imgsz']} px  {losses}  {row['seconds']:.0f} s{scores}"
