"""Bringing files of an older format up to today's, one format at a time.

A change to what a checkpoint holds, a new config key included, raises FORMAT and adds to MIGRATIONS.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from detector.config import merge
from detector.data.identity import hash_stamps
from detector.registry import named_in

FORMAT = 4

Content = dict[str, Any]


class Migration(NamedTuple):
    """From one format to the next."""

    recipe: Content  # each config key that the next format adds or changes, with the value that trains as before
    convert: Callable[[Content], Content]  # the rest of a checkpoint


def _convert_format_1(content: Content) -> Content:
    """Held-out images were recorded by name, and last.pt held the dataset's path, which run.json has too."""
    if training := content["training"]:
        progress = {key: value for key, value in training["progress"].items() if key != "data"}
        training = training | {"progress": progress, "carried": ({}, {}, []), "past": ((), ())}
    return content | {"held_out": hash_stamps(content["held_out"]), "training": training}


_RECIPE_OF_FORMAT_1 = {
    "model": {"added_classes": []},
    "augment": {"widen_thin": False, "closing": {"colour": 1.0, "scale": 1.0}},
    "schedule": {"flips_off": "0"},
    "data": {"split_rules": 1},
    "train": {"ema_span": 0.0, "norm_momentum": 0.1},
    "finetune": {"rate": 1.0, "keep_statistics": False, "memory": 0.0, "classes": {}},
}


def _convert_format_2(content: Content) -> Content:
    """The assigner and the box loss belonged to the criterion itself, and the criterion was not averaged."""
    if not content["training"]:
        return content
    step, criterion = content["training"]["step"], {}
    for name, tensor in step["criterion"].items():
        criterion[name if name.startswith("extra_modules.") else f"head_loss.{name}"] = tensor
    step = step | {"criterion": criterion, "averaged_criterion": criterion}
    return content | {"training": content["training"] | {"step": step}}


_RECIPE_OF_FORMAT_2 = {"data": {"pixel_range": "top_bits"}}


def _convert_format_3(content: Content) -> Content:
    """SPPF was no slot, and its one option belonged to the backbone. Some pieces could only come from plugins."""
    backbone = content["config"]["model"]["backbone"]
    if isinstance(backbone, dict) and backbone.get("type") == "csp" and backbone.pop("linear_sppf", False):
        backbone["sppf"] = {"type": "sppf", "linear": True}
    shipped_since = [("attention", name) for name in ("se", "eca", "coordinate", "c2psa")]
    shipped_since += [("block", "c3k2"), ("head", "distances"), ("head", "dual"), ("iou", "nwd")]
    return content | {"replaced": named_in(content["config"], shipped_since)}


_RECIPE_OF_FORMAT_3 = {
    "model": {"activation": "silu"},
    "loss": {"classes": "bce", "weight_by_class": {}, "p2_below": 0},
    "augment": {"mosaic_pool": 0},
    "finetune": {"fit_steps": 0},
}

# Each is under the format that it starts from.
MIGRATIONS = {
    1: Migration(_RECIPE_OF_FORMAT_1, _convert_format_1),
    2: Migration(_RECIPE_OF_FORMAT_2, _convert_format_2),
    3: Migration(_RECIPE_OF_FORMAT_3, _convert_format_3),
}


def recipe_of(format: int) -> Content:
    """Where the default recipe of a format differs from today's."""
    recipe: Content = {}
    for older in reversed(range(format, FORMAT)):
        recipe = merge(recipe, MIGRATIONS[older].recipe)
    return recipe


def migrate_config(config: Content, format: int) -> Content:
    """A whole config, as a checkpoint or a study's plan holds it."""
    return merge(recipe_of(format), config)


def migrate(content: Content) -> Content:
    """A checkpoint's content in today's format."""
    format = content["format"]
    for older in range(format, FORMAT):
        content = MIGRATIONS[older].convert(content)
    return content | {"format": FORMAT, "config": migrate_config(content["config"], format)}
