"""Checkpoints: names, plain data and tensors. Loading one never runs code from it."""

import dataclasses
import io
import os
import pickle
import zipfile
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from detector import __version__, registry
from detector.config import config_from_dict
from detector.engine.checkpoint import ultralytics
from detector.engine.checkpoint.migrations import migrate
from detector.engine.info import ModelInfo
from detector.errors import BadFile, UserError, abridge, blaming
from detector.files import PathLike, read_bytes
from detector.formats import FORMAT
from detector.model import Detector, build_model
from detector.schema import Config


@dataclass
class Checkpoint:
    """A model's config, class names and weights, and what its run recorded."""

    config: Config
    classes: list[str]
    weights: dict[str, Tensor]  # the moving average
    epoch: int = 0
    val_split: str = ""
    held_out: list[int] = field(default_factory=list)  # content keys of the images set aside for validation
    trained_on: list[int] = field(default_factory=list)  # and of those trained on, in this run or the ones before it
    training: dict[str, Any] | None = None  # what resuming needs; only last.pt has it
    replaced: list[tuple[str, str]] = field(default_factory=list)  # the shipped pieces that plugins stood in for

    def to_bytes(self) -> bytes:
        """The content of a .pt file, in today's format."""
        config = dataclasses.asdict(self.config)
        replaced = registry.named_in(config, {*self.replaced, *registry.REPLACED})
        content = {"format": FORMAT, "version": __version__, **vars(self), "config": config, "replaced": replaced}
        torch.save(content, buffer := io.BytesIO())
        return buffer.getvalue()

    def check_plugins(self, *groups: Any) -> None:
        """Refuse to build these groups of a config with a shipped piece, where the run had its own of that name."""
        for group in groups:
            for kind, name in registry.named_in(dataclasses.asdict(group), set(self.replaced) - registry.REPLACED):
                raise UserError(
                    f"This was trained with a plugin's {kind} '{name}', not the shipped one. Add --plugin FILE."
                )

    def info(self, model: Detector) -> ModelInfo:
        """What a runtime or an export needs to know. `model` is the one that `build_model` gave."""
        return ModelInfo(
            classes=self.classes,
            imgsz=[self.config.train.imgsz] * 2,
            needs_nms=model.needs_nms,
            pixel_range=self.config.data.pixel_range,
            multi_label=self.config.scoring.multi_label,
            val_split=self.val_split,
            held_out=self.held_out,
            trained_on=self.trained_on,
        )

    def build_model(self) -> Detector:
        """The network with its weights, in evaluation mode on the CPU."""
        self.check_plugins(self.config.model)
        with torch.random.fork_rng([]):
            model = build_model(self.config.model, len(self.classes), initialise=False)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split()[5:])[:300]
            raise UserError(f"The weights don't fit the model that their config describes: {cause}") from error
        return model.eval()


def load_checkpoint(path: PathLike) -> Checkpoint:
    """Open one of ours, or an Ultralytics YOLOv8, YOLO11 or YOLO26 file."""
    if not os.path.exists(path):
        raise BadFile(path, f"no such file{ultralytics.where_to_get(path)}")
    data = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if archive.testzip():  # torch.load would hand back damaged tensors without a word
                raise zipfile.BadZipFile
        named = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))  # type: ignore[arg-type]
        ultralytics.refuse_relatives(path, named)
        if any(name.startswith("ultralytics.") for name in named):
            return Checkpoint(*ultralytics.convert(path, data, named))
        if named:
            raise BadFile(path, f"refused, because loading it would run code: {abridge(sorted(named))}")
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError) as error:
        raise BadFile(path, "not a checkpoint, or a truncated or damaged one") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int) or content["format"] < 1:
        raise BadFile(path, "not a checkpoint of detector or of Ultralytics")
    if content["format"] > FORMAT:
        raise BadFile(path, f"has format {content['format']}, and this version reads up to {FORMAT}; upgrade detector")
    try:
        content = migrate(content)
        values = {field.name: content[field.name] for field in dataclasses.fields(Checkpoint)}
    except KeyError as error:
        raise BadFile(path, f"the checkpoint has no {error}") from error
    with blaming(path):
        values["config"] = config_from_dict(values["config"])
    return Checkpoint(**values)
