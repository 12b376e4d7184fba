"""From what a user gives as `conf` and `classes` to the threshold of each of a model's classes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from detector import log
from detector.data.class_names import match_names
from detector.errors import BadFile, UserError, abridge, blaming, suggest
from detector.files import PathLike, read_json

USUAL_CONFIDENCE = 0.25
NEVER = 1.0  # No score is above it.

Conf = float | Mapping[str, float] | PathLike  # one for all, one for each class by name, or a JSON file of those
Confidence = float | tuple[float, ...]
Classes = str | int | Iterable[str | int]  # names, or places in the model's list


def resolve_confidence(conf: Conf, names: Sequence[str]) -> Confidence:
    """A class that is given no threshold has the usual one."""
    if isinstance(conf, str | os.PathLike):
        content = read_json(conf)
        if isinstance(content, dict) and isinstance(content.get("thresholds"), dict):  # from `evaluate --json`
            content = content["thresholds"]
        if not isinstance(content, dict):
            raise BadFile(conf, 'expected thresholds by class, such as {"car": 0.4}')
        with blaming(conf):
            return resolve_confidence(content, names)
    if not isinstance(conf, Mapping):
        return float(conf)
    if wrong := [name for name, value in conf.items() if not _is_share(value)]:
        raise UserError(f"The threshold of '{wrong[0]}' must be a number from 0 to 1; got {conf[wrong[0]]!r}.")
    matches = match_names(list(map(str, conf)), names, {})
    if conf and not matches:
        raise UserError(f"None of the thresholds ({abridge(map(str, conf))}) is for one of the model's classes.")
    if unused := [str(name) for name in conf if name not in matches]:
        log.warning("The model has no class for these thresholds: %s", abridge(unused))
    by_name = {matches[name]: float(value) for name, value in conf.items() if name in matches}
    return tuple(by_name.get(name, USUAL_CONFIDENCE) for name in names)


def only_classes(confidence: Confidence, wanted: Classes, names: Sequence[str]) -> Confidence:
    kept = np.zeros(len(names), bool)
    for given in listed(wanted):
        if given in names:
            kept[names.index(given)] = True
        elif str(given).isdecimal() and int(given) < len(names):
            kept[int(given)] = True
        else:
            raise UserError(f"The model has no class '{given}'. {suggest(given, names)}")
    return tuple(np.where(kept, confidence, NEVER).tolist())


def listed(classes: Classes) -> list[str | int]:
    return list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float | np.floating) and not isinstance(value, bool) and bool(0 <= value <= 1)
