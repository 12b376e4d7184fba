"""Bringing checkpoints of an older format up to today's, one format at a time."""

from typing import Any

from detector.config import migrate_config
from detector.data.identity import hash_stamps
from detector.formats import FORMAT
from detector.registry import named_in

Content = dict[str, Any]


def _convert_format_1(content: Content) -> Content:
    """Held-out images were recorded by name, and last.pt held the dataset's path, which run.json has too."""
    if training := content["training"]:
        progress = {key: value for key, value in training["progress"].items() if key != "data"}
        training = training | {"progress": progress, "carried": ({}, {}, []), "past": ((), ())}
    return content | {"held_out": hash_stamps(content["held_out"]), "training": training}


def _convert_format_2(content: Content) -> Content:
    """The assigner and the box loss belonged to the criterion itself, and the criterion was not averaged."""
    if not content["training"]:
        return content
    step, criterion = content["training"]["step"], {}
    for name, tensor in step["criterion"].items():
        criterion[name if name.startswith("extra_modules.") else f"head_loss.{name}"] = tensor
    step = step | {"criterion": criterion, "averaged_criterion": criterion}
    return content | {"training": content["training"] | {"step": step}}


def _convert_format_3(content: Content) -> Content:
    """SPPF was no slot, and its one option belonged to the backbone. Some pieces could only come from plugins."""
    backbone = content["config"]["model"]["backbone"]
    if isinstance(backbone, dict) and backbone.get("type") == "csp" and backbone.pop("linear_sppf", False):
        backbone["sppf"] = {"type": "sppf", "linear": True}
    shipped_since = [("attention", name) for name in ("se", "eca", "coordinate", "c2psa")]
    shipped_since += [("block", "c3k2"), ("head", "distances"), ("head", "dual"), ("iou", "nwd")]
    return content | {"replaced": named_in(content["config"], shipped_since)}


# Each is under the format that it starts from. A format that only lacks config keys needs none.
_CONVERSIONS = {1: _convert_format_1, 2: _convert_format_2, 3: _convert_format_3}


def migrate(content: Content) -> Content:
    """A checkpoint's content in today's format."""
    format = content["format"]
    for older in range(format, FORMAT):
        if older in _CONVERSIONS:
            content = _CONVERSIONS[older](content)
    return content | {"format": FORMAT, "config": migrate_config(content["config"], format)}
