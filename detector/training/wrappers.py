"""Faster or wider ways to run a `Step`. Each takes something that runs a step, and is called in the same way.

`Compiled` and `InProcesses` also change the step's learner in place, as `cast_together` does.
"""

import inspect
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from detector import log, registry
from detector.engine.cuda_graphs import Graphed
from detector.errors import UserError
from detector.hardware import AtOnce, is_out_of_memory
from detector.schema import Config
from detector.structures import Batch, Targets, Terms
from detector.training.casting import cast_together
from detector.training.processes import World
from detector.training.step import Step

RunStep = Callable[[Batch, bool], Terms]

# Each process keeps its own batch-norm statistics within an epoch. Newer versions of torch rename that option.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_OWN_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


def wrap(step: Step, world: World, config: Config, compiled: bool) -> RunStep:
    run: RunStep = step
    if compiled:
        run = Compiled(run, step)
    elif step.precision != torch.float32 and world.device.type != "cpu":
        cast_together(step.model, step.learner, step.precision)
    # One process cannot take a step again while the others wait for its gradients.
    run = InProcesses(run, step) if world.size > 1 else InParts(run, step)
    if _replays(step, world, config, compiled):
        run = Replayed(run, step, trusted=bool(config.train.cuda_graph))
    return run


def _replays(step: Step, world: World, config: Config, compiled: bool) -> bool:
    asked = config.train.cuda_graph  # None leaves it to us: graphs are used where they are known to change nothing.
    if world.device.type != "cuda":
        if asked:
            log.warning("train.cuda_graph is left off, since the device is %s.", world.device)
        return False
    if world.size > 1 or step.steps_per_update > 1:
        if asked:
            raise UserError("train.cuda_graph needs one GPU, and train.accumulate_to no larger than the batch.")
        return False
    # A compiled step cannot be watched, and a few steps cannot show what a plugin will do later in the run.
    has_plugins = config.loss.extra or registry.named_in(asdict(config), registry.from_outside())
    if asked is None and (compiled or has_plugins):
        log.info("If your model and loss do the same in every step, train.cuda_graph=true can replay them.")
        return False
    return asked is not False


class Compiled:
    """Compiles the model for each image size, and the loss once for all its shapes. PyTorch caches both."""

    def __init__(self, run: RunStep, step: Step, **options: Any) -> None:
        self.run, self.model, self.criterion = run, step.model, step.criterion
        # An attribute of the instance hides the method of its class, until it is deleted.
        forward = torch.compile(self.model.features_and_predictions, dynamic=False, **options)
        vars(self.model)["features_and_predictions"] = forward
        vars(self.criterion)["forward"] = torch.compile(self.criterion.forward, **options)

    def __call__(self, batch: Batch, update: bool) -> Terms:
        try:
            return self.run(batch, update)
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning("Compilation failed, so training goes on without it: %s", str(error).strip().splitlines()[0])
            vars(self.model).pop("features_and_predictions", None)
            vars(self.criterion).pop("forward", None)
            return self.run(batch, update)


class InParts:
    """Adds up the gradients of smaller batches, once a whole one has not fitted the device's memory."""

    def __init__(self, run: RunStep, step: Step) -> None:
        self.run, self.step = run, step
        self.at_once = AtOnce("Training, which adds up the gradients of a batch's parts,")

    def __call__(self, batch: Batch, update: bool) -> Terms:
        terms = self.at_once.attempt(len(batch.images), partial(self._add_gradients, batch))
        if update:  # Half an update cannot be taken again, and nor would a smaller batch help it.
            self.step.update()
        return terms

    def _add_gradients(self, batch: Batch, parts: list[slice]) -> Terms:
        try:
            if len(parts) == 1:
                return self.run(batch, False)
            means: Terms = {}
            for part in parts:
                for name, value in self.run(batch.part(part), False).items():
                    means[name] = means.get(name, 0) + value * (part.stop - part.start) / len(batch.images)
            return means
        except RuntimeError as error:
            if is_out_of_memory(error):
                self.step.optimizer.zero_grad()  # The next attempt must not add to a half-finished one.
            raise


class InProcesses:
    """Averages the gradients over the processes that `torchrun` started, once for each update."""

    def __init__(self, run: RunStep, step: Step) -> None:
        self.run = run
        # A loss term may leave its parameters out of some steps. Looking for such parameters costs a little time.
        may_skip = any(parameter.requires_grad for parameter in step.criterion.parameters())
        self.parallel = DistributedDataParallel(step.learner, find_unused_parameters=may_skip, **_OWN_BUFFERS)
        step.learner = self.parallel

    def __call__(self, batch: Batch, update: bool) -> Terms:
        if update:
            return self.run(batch, update)
        with self.parallel.no_sync():
            return self.run(batch, update)


class Replayed:
    """Replays the whole step as a CUDA graph. Every step is an update."""

    def __init__(self, run: RunStep, step: Step, trusted: bool = False) -> None:
        self.run, self.optimizer = run, step.optimizer
        self.graphed = Graphed(self._run_on_tensors, trusted)
        self.shape = torch.Size()
        self.rates = [torch.zeros((), device=step.device) for _ in step.optimizer.param_groups]

    def __call__(self, batch: Batch, update: bool) -> Terms:
        if batch.images.shape != self.shape:  # A run seldom comes back to a size.
            self.shape = batch.images.shape
            self.graphed.forget()
        # A graph sees a learning rate change only if it is a tensor on the device.
        groups = self.optimizer.param_groups
        plain_rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate.fill_(group["lr"])
        terms = self.graphed(batch.images, *batch.targets)
        for group, plain in zip(groups, plain_rates, strict=True):
            group["lr"] = plain
        return terms

    def _run_on_tensors(self, images: Tensor, *targets: Tensor) -> Terms:
        return self.run(Batch(images, Targets(*targets)), True)
