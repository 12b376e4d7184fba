"""Trying a config's pieces on a few random pictures, so that a fault shows before hours of training."""

import copy
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import detector
from detector.engine.checkpoint import Checkpoint
from detector.engine.fast.fusing import agree, folded
from detector.errors import UserError, abridge
from detector.loss import packer
from detector.model import Detector, build_model
from detector.schema import Config
from detector.structures import Batch, Labels
from detector.training.processes import World
from detector.training.step import Step
from detector.traps import first_line, naming_view_errors, place_of

_SIZE = (64, 96)
_CPU = torch.device("cpu")


class Outcome(NamedTuple):
    check: str
    problem: str  # empty if it passed
    stops_training: bool


def check_contract(config: Config, classes: int) -> Iterator[Outcome]:
    """The checks end at the first problem that would stop training."""
    trial = _Trial(config, classes)
    checks: list[tuple[str, Callable[[], None], bool]] = [
        ("takes a training step", trial.trains, True),
        ("takes other sizes", trial.takes_other_sizes, True),
        ("gives every parameter a gradient", trial.reaches_every_parameter, False),
        ("trains in bfloat16", trial.trains_in_bfloat16, False),
        ("keeps a batch's images apart", trial.keeps_images_apart, False),
        ("makes its tensors on the input's device", trial.stays_on_the_device, False),
        ("computes the same when fused", trial.fuses, False),
        ("exports", trial.exports, False),
    ]
    for name, check, is_needed in checks:
        problem = _problem_of(check)
        yield Outcome(name, problem, is_needed and bool(problem))
        if problem and is_needed:
            return


def _problem_of(check: Callable[[], None]) -> str:
    try:
        with naming_view_errors():
            check()
    except UserError as error:
        return str(error)
    except Exception as error:  # A piece may fail in any way.
        return place_of(error) + first_line(error)
    return ""


class _Trial:
    """Each check raises an error if it fails."""

    def __init__(self, config: Config, classes: int) -> None:
        self.config, self.classes = copy.deepcopy(config), classes
        self.config.loss.weight_by_class = {}  # There are no names here.
        self.config.train.imgsz = max(_SIZE)
        torch.manual_seed(0)
        self.model = build_model(config.model, classes, initialise=False).channels_last(_CPU)
        with torch.no_grad():  # A layer that starts at zero could hide a fault.
            for parameter in self.model.parameters():
                parameter.add_(0.02 * torch.randn_like(parameter))

    def trains(self) -> None:
        self._step("float32", update=True)

    def trains_in_bfloat16(self) -> None:
        self._step("bfloat16", update=False)

    def reaches_every_parameter(self) -> None:
        parameters = self._step("float32", update=False).model.named_parameters()
        if unused := [name for name, own in parameters if own.requires_grad and own.grad is None]:
            raise UserError(f"These are never used, which stops training on several GPUs: {abridge(unused, 4)}")

    @torch.no_grad()
    def takes_other_sizes(self) -> None:
        for shape in ((1, 3, 32, 32), (3, 3, 160, 64)):
            self.model.eval().detect(_pictures(*shape))

    @torch.no_grad()
    def keeps_images_apart(self) -> None:
        model, images = self._with_real_statistics(), _pictures(2, 3, *_SIZE)
        together, alone = model.detect(images).boxes[1], model.detect(images[1:]).boxes[0]
        if not torch.allclose(together, alone, atol=0.05):
            raise UserError("An image's boxes depend on the rest of its batch. Look for a mean or reshape over it.")

    @torch.no_grad()
    def stays_on_the_device(self) -> None:
        """PyTorch's `meta` device holds no values, but refuses the CPU's tensors as a GPU does."""
        try:
            copy.deepcopy(self.model).to("meta").eval().detect(torch.zeros(2, 3, *_SIZE, device="meta"))
        except (RuntimeError, TypeError) as error:
            # Any other error is that of a block which reads values, as it may on a real device.
            if re.search("not on the expected device|Expected all tensors to be on", str(error)):
                cure = "A tensor is on the CPU. Make it with `device=x.device`, or keep it with `register_buffer`."
                raise UserError(place_of(error) + cure) from error

    def fuses(self) -> None:
        model = self._with_real_statistics()
        if not agree(model, folded(model)):
            raise UserError("A block reaches inside a `Conv`, or its `fuse()` is wrong. The model will run unfused.")

    def exports(self) -> None:
        names = [str(index) for index in range(self.classes)]
        format = "onnx" if find_spec("onnxscript") and find_spec("onnxruntime") else "pt2"
        with tempfile.TemporaryDirectory() as folder:
            weights = Path(folder, "model.pt")
            weights.write_bytes(Checkpoint(self.config, names, self.model.state_dict()).to_bytes())
            detector.export(weights, Path(folder, f"model.{format}"), format)

    def _step(self, precision: str, update: bool) -> Step:
        config = replace(self.config, train=replace(self.config.train, precision=precision))
        step = Step(copy.deepcopy(self.model), config, World(_CPU), batch_size=2)
        labels = Labels(np.array([[8, 8, 60, 50], [70, 20, 76, 25]], np.float32), np.zeros(2, int), np.zeros(2, bool))
        targets = packer(self.model.strides, self.model.needs_nms, config.loss)([labels, labels], _SIZE)
        step.prepare_update(0.1)
        terms = step(Batch(torch.randint(256, (2, *_SIZE, 3), dtype=torch.uint8), targets), update)
        results = {**terms, **dict(step.model.named_parameters())}
        if broken := [name for name, tensor in results.items() if not tensor.isfinite().all()]:
            raise UserError(f"These are no longer finite: {abridge(broken, 4)}")
        return step

    @torch.no_grad()
    def _with_real_statistics(self) -> Detector:
        """With the statistics that batch norm starts from, the pictures would fade away before the head."""
        model = copy.deepcopy(self.model).train()
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model(_pictures(8, 3, *_SIZE))
        return model.eval()


def _pictures(*shape: int) -> torch.Tensor:
    return torch.rand(shape).contiguous(memory_format=torch.channels_last)
