"""One training step: forward, named losses, backward, update. Nothing in it waits on the device.

Compilation, CUDA graphs and several processes are put around it from outside, in `wrappers.py`. A run from
trained weights also hooks `finetune/restraint.py` onto the optimiser, which takes back a part of each update.
"""

import copy
from typing import Any

import torch
from torch import nn

from detector.hardware import autocast, choose_precision
from detector.loss import Criterion
from detector.loss.branch import Normaliser, one_process_normaliser
from detector.model import Detector, to_input
from detector.schema import Config, LossConfig
from detector.structures import Batch, Terms
from detector.training.average import Averager, set_norm_momentum, stop_counting_batches
from detector.training.freezing import freeze
from detector.training.optimisers import build_optimizer
from detector.training.processes import World


class Learner(nn.Module):
    """A model with its criterion: everything that has parameters to train."""

    def __init__(
        self,
        model: Detector,
        config: LossConfig,
        precision: torch.dtype = torch.float32,
        normaliser: Normaliser = one_process_normaliser,
    ) -> None:
        super().__init__()
        self.model = model
        self.criterion = Criterion(config, model.loss_name, model.neck_channels, normaliser)
        self.precision = precision

    def forward(self, batch: Batch) -> Terms:
        images = to_input(batch.images)
        with autocast(images.device, self.precision):
            features, predictions = self.model.features_and_predictions(images)
        return self.criterion(predictions, batch.targets, images, features)


class Step:
    """Owns all that a step changes: the learner, its moving average, the optimiser and the loss scaler.

    The step itself comes first, and `__init__`, which puts its parts together, further down.
    """

    def __call__(self, batch: Batch, update: bool = True) -> Terms:
        """Add the gradients of a batch that is on the device. With `update`, apply all that have been gathered.

        The loop calls `prepare_update` before each update.
        """
        terms = self.learner(batch)

        # Each term is a mean over the assigned points. YOLOv8's rates are meant for their sum times the batch size.
        loss = torch.stack(list(terms.values())).sum() * (len(batch.images) * self.processes)
        self.scaler.scale(loss).backward()  # The scaler does nothing unless the precision is float16.

        if update:
            self.update()
        return {name: value.detach() for name, value in terms.items()}

    def update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        # MPS refuses to take the gradients as one list.
        nn.utils.clip_grad_norm_(self.trainable, self.clip_norm, foreach=self.device.type != "mps")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.averager.update()

    def prepare_update(self, lr_factor: float) -> None:
        """Set the numbers that change from one update to the next: the learning rates and the average's decay."""
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * lr_factor
        self.averager.advance()

    def __init__(self, model: Detector, config: Config, world: World, batch_size: int) -> None:
        """`batch_size` is the number of images in a step, over all processes."""
        settings = config.train
        self.device = world.device
        self.precision = choose_precision(settings.precision, self.device)
        self.batch_size, self.processes = batch_size, world.size
        self.steps_per_update = max(round(settings.accumulate_to / batch_size), 1)
        self.clip_norm = settings.clip_norm

        self.model = model.channels_last(self.device).train()
        set_norm_momentum(model, settings)
        freeze(model, settings.freeze)
        learner = Learner(model, config.loss, self.precision, world.normaliser).to(self.device)
        self.learner: nn.Module = learner
        self.criterion = learner.criterion
        self.trainable = [parameter for parameter in learner.parameters() if parameter.requires_grad]

        # Validation runs the averaged learner in float32, and in each process by itself.
        self.averaged = Learner(copy.deepcopy(model), config.loss).to(self.device)
        self.averager = Averager(learner, self.averaged, settings)
        stop_counting_batches(model)

        self.optimizer = build_optimizer(config.optimizer, model, self.criterion, self.precision)
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == torch.float16)

    def state_dict(self) -> dict[str, Any]:
        """All but the averaged model's weights, which are the checkpoint's own."""
        return {
            "model": self.model.state_dict(),
            "criterion": self.criterion.state_dict(),
            "averaged_criterion": self.averaged.criterion.state_dict(),
            "ema_updates": self.averager.updates,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], averaged_weights: dict[str, torch.Tensor]) -> None:
        self.model.load_state_dict(state["model"], strict=False)  # It may hold batch norm's counts.
        self.criterion.load_state_dict(state["criterion"])
        self.averaged.model.load_state_dict(averaged_weights)
        self.averaged.criterion.load_state_dict(state["averaged_criterion"])
        self.averager.updates = state["ema_updates"]
        for saved, group in zip(state["optimizer"]["param_groups"], self.optimizer.param_groups, strict=True):
            if "capturable" in group:  # This goes by the device, which need not be the one that the run began on.
                saved["capturable"] = group["capturable"]
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # It is empty if the run began in another precision.
            self.scaler.load_state_dict(state["scaler"])
