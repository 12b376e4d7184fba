"""Telling someone who types Ultralytics' `key=value` words what to type here."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from detector.text import command_line

_FLAGS = {"model": "--weights", "max_det": "--max-det", "time": "--minutes", "name": "--out", "project": "--out"}
_KEYS = {
    "lr0": "optimizer.lr",
    "lrf": "schedule.final_lr",
    "momentum": "optimizer.momentum",
    "weight_decay": "optimizer.weight_decay",
    "patience": "schedule.patience",
    "warmup_epochs": "schedule.warmup",
    "close_mosaic": "schedule.mosaic_off",
    "box": "loss.box_weight",
    "cls": "loss.class_weight",
    "dfl": "loss.dfl_weight",
    "hsv_h": "augment.hue",
    "hsv_s": "augment.saturation",
    "hsv_v": "augment.value",
    "fliplr": "augment.flip_horizontal",
    "flipud": "augment.flip_vertical",
    **{key: f"augment.{key}" for key in ("mosaic", "degrees", "translate", "scale")},
}
_COMMANDS = {"val": ["evaluate"], "track": ["predict", "--track"]}
_SWITCHES = ("--half", "--int8", "--nms")
_HABIT = re.compile(r"([a-z][a-z0-9_]*)=(.*)", re.DOTALL)

FlagsByCommand = Mapping[str, Sequence[str]]


def correction(words: Sequence[str], flags: FlagsByCommand) -> str | None:
    """A message with the command to type instead, if the words are in Ultralytics' style."""
    modes = [word.removeprefix("mode=") for word in words if word.startswith("mode=")]
    rest = [word for word in words if not word.startswith(("task=", "mode="))]
    rest = [*modes, *(rest[1:] if rest[:1] == ["detect"] else rest)]
    typed = list(_COMMANDS.get(rest[0], rest[:1])) if rest else [""]
    if (command := typed[0]) not in flags:
        return None

    unknown, changed = [], [*typed, *rest[1:]] != list(words)
    for before, word in pairwise(rest):
        # A flag's value, or a file's name, may hold an = too.
        match = None if before in flags[command] or os.path.exists(word) else _HABIT.fullmatch(word)
        instead = _instead(command, match[1], match[2], flags[command]) if match else [word]
        changed |= bool(instead) and instead != [word]
        typed += instead or []
        if instead is None:
            unknown.append(word)
    if not changed:
        return None
    if typed.count("--out") == 2:  # from `project` and `name`
        second = len(typed) - 1 - typed[::-1].index("--out")
        typed[typed.index("--out") + 1] += f"/{typed[second + 1]}"
        del typed[second : second + 2]
    left_out = f"\nThese have no direct counterpart; see --help: {' '.join(unknown)}" if unknown else ""
    message = f"settings are given as flags here. Type:\n  {command_line(*typed)}{left_out}"
    return re.sub(r"(?<=://)[^/\s]*@", "...@", message)  # A URL may hold a password.


def _instead(command: str, key: str, value: str, flags: Sequence[str]) -> list[str] | None:
    flag = _FLAGS.get(key, f"--{key}")
    if key == "optimizer" and "--config" in flags:  # This one is a config key here too.
        return [f"optimizer={value.lower() if value.isalpha() else value}"]
    if key == "source":
        return [value]
    if key == "model" and "--config" in flags and not value.endswith(".pt"):
        return None if value.startswith("{") else ["--config", value.removesuffix(".yaml")]
    if key in _KEYS and command == "train":
        return [f"{_KEYS[key]}={value}"]
    if flag not in flags or value.startswith("{") or (key == "resume" and value.lower() in ("true", "false")):
        return None
    if flag in _SWITCHES:
        return [flag] if value.lower() == "true" else []
    if key == "time":
        return [flag, f"{60 * float(value):g}"] if re.fullmatch(r"\d*\.?\d+", value) else None  # It is in hours.
    items = re.findall(r"[^\[\](), ]+", value)
    if key == "classes" or (key, command) == ("imgsz", "export"):
        return [flag, *items]
    if key == "imgsz" and items and all(item.isdecimal() for item in items):
        return [flag, max(items, key=int)]
    if key == "batch" and not value.isdecimal():  # -1, or a share of the memory
        return None
    return None if key == "save" else [flag, "tensorrt" if value == "engine" else value]
