"""The commands' flags."""

import argparse
import os
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detector import __version__
from detector.cli.examples import EXAMPLES
from detector.cli.habits import correction
from detector.text import printable


def _whole(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, and got '{text}'")
    return int(text)


def _number_or_file(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return Path(text)


_CONF = "lowest score kept (default: 0.25), or a file of each class's, as `evaluate` writes"
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
_NUMBER, _FILE = {"type": partial(_whole, 1), "metavar": "N"}, {"type": Path, "metavar": "FILE"}
_REPEATED: dict[str, Any] = {"action": "append", "default": []}
# Flags that mean the same in several commands.
_FLAGS: dict[str, dict[str, Any]] = {
    "--config": {**_REPEATED, "metavar": "NAME|FILE", "help": "model or recipe; repeat to combine"},
    "--data": {**_REPEATED, "type": Path, "metavar": "PATH", "help": "a folder, YAML or JSON; repeat to merge"},
    "--weights": {**_FILE, "help": "a checkpoint or an exported model"},
    "--plugin": {**_REPEATED, **_FILE, "help": "your own registered pieces"},
    "--json": {**_FILE, "help": "write the result here"},
    "--overwrite": {"action": "store_true", "default": None, "help": "replace earlier results; never an input"},
    "--out": {"type": Path, "metavar": "DIR", "help": "write the results here"},
    "--imgsz": {**_NUMBER, "help": "the input's longer side, a multiple of 32"},
    "--device": {"metavar": "D", "help": "cpu, cuda, cuda:N or mps (default: CUDA if it is there)"},
    "--tile": {**_NUMBER, "help": "also look at overlapping tiles of N pixels"},
    "--max-det": {**_NUMBER, "help": "detections kept per image (default: all)"},
    "--conf": {"type": _number_or_file, "metavar": "X|FILE", "help": _CONF},
    "--classes": {**_SEVERAL, "metavar": "NAME", "help": "only these classes"},
    "--split": {"help": "the split to score (default: the one that training validated on)"},
    "--epochs": {**_NUMBER, "help": "passes over the training images"},
    "--batch": {**_NUMBER, "help": "images in a step, over all processes"},
    "--seed": {"type": partial(_whole, 0), "metavar": "N", "help": "of all that is random (default: 0)"},
    "--workers": {"type": partial(_whole, 0), "metavar": "N", "help": "loader processes"},
}
_TAKE_OVERRIDES = ("train", "summary", "check-data", "ablate")


Add = Callable[..., None]


def _add(parser: Any, *flags: str, **options: Any) -> None:
    for flag in flags:
        parser.add_argument(flag, **_FLAGS.get(flag, {}) | options)


def _add_source(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("source", nargs="+", metavar="SOURCE", help=help).required = False  # `parse` checks that.


def _train(add: Add, parser: argparse.ArgumentParser) -> None:
    add("--config", "--data")
    add("--out", metavar="RUN", help="a new folder for the run (default: the next of runs/train1, runs/train2 ...)")
    length = parser.add_mutually_exclusive_group()
    _add(length, "--epochs")
    _add(length, "--minutes", type=float, metavar="X", help="fit the whole command into this time")
    add("--batch", "--imgsz", "--seed", "--device", "--workers")
    add("--weights", type=str, metavar="FILE|URL", help="start from this checkpoint, ours or Ultralytics'")
    add("--keep-classes", action="store_true", default=None, help="go on finding the classes of --weights too")
    add("--resume", type=Path, metavar="RUN", help="go on with an interrupted run")


def _evaluate(add: Add, parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    _add(subject, "--weights")
    _add(subject, "--detections", type=Path, metavar="PATH", help="COCO, VOC, KITTI or YOLO results")
    add("--data", required=True)
    add("--split")
    add("--protocol", choices=("coco", "voc07", "voc12", "kitti"), default="coco", help="the rules (default: coco)")
    add("--max-det", help="detections kept per image, and scored by COCO per image and class (default: by the data)")
    add("--imgsz", "--tile", "--device", "--json")
    add("--batch", help="the most images that the model is given at once")
    add("--out", help="write a report here")
    add("--save", **_REPEATED, choices=("coco", "voc", "kitti"), help="put the detections in --out")
    add("--multi-label", action=argparse.BooleanOptionalAction, help="several classes a point (default: as trained)")
    aim = parser.add_mutually_exclusive_group()
    for figure in ("precision", "recall"):
        _add(aim, f"--min-{figure}", type=float, metavar="X", help=f"choose each class's threshold for this {figure}")
    add("--robustness", action="store_true", help="also score under changes of brightness and blur")


def _export(add: Add, parser: argparse.ArgumentParser) -> None:
    add("--weights", required=True, help="a checkpoint")
    add("--format", choices=("onnx", "openvino", "pt2", "tensorrt"), default="onnx", help="(default: onnx)")
    add("--out", required=True, metavar="PATH", help="the file to write, or a folder for it")
    add("--imgsz", nargs="+", help="one side, or a height and a width (default: as trained)")
    add("--fixed", action="store_true", help="one image of exactly that size, rather than any batch and size")
    add("--nms", action="store_true", help="suppress inside the graph, at --conf")
    add("--half", action="store_true", help="float16 weights and arithmetic")
    add("--int8", action="store_true", help="quantise, calibrating on --data")
    add("--conf", "--data")


def _predict(add: Add, parser: argparse.ArgumentParser) -> None:
    add("--weights", required=True)
    _add_source(parser, "image, folder, glob, video, stream URL, or a camera's number")
    add("--conf", "--classes", "--max-det", "--imgsz", "--tile", "--device", "--json")
    add("--batch", help="the most images that the model is given at once")
    add("--iou", type=float, default=0.7, metavar="X", help="overlap at which NMS drops a box (default: 0.7)")
    add(
        "--precision",
        default="float32",
        help="float32 (default), bfloat16, float16 or auto, for a checkpoint or OpenVINO",
    )
    add("--cuda-graph", action="store_true", help="replay a checkpoint's model as a CUDA graph")
    add("--out", help="write here (default: the next of runs/predict1, runs/predict2 ..., unless only --json is given)")
    saved = "pictures (the default; videos too), crops of each object, or a dataset as yolo, voc or coco"
    add("--save", **_SEVERAL, metavar="WHAT", help=saved)
    add("--track", action="store_true", default=None, help="give objects ids, count them, and write MOTChallenge text")
    zone: dict[str, Any] = {**_REPEATED, "type": float, "metavar": "PX"}
    add("--line", **zone, nargs=4, help="X1 Y1 X2 Y2: count the tracked objects that cross it")
    add("--region", **zone, nargs="+", help="a rectangle's two corners, or a polygon's: count those that enter it")


def _summary(add: Add, parser: argparse.ArgumentParser) -> None:
    add("--config", "--imgsz", "--json")
    parser.add_argument("--classes", type=partial(_whole, 1), default=80, metavar="K", help="how many (default: 80)")
    add(
        "--checks", action=argparse.BooleanOptionalAction, help="try training and exporting it (default: with --plugin)"
    )


def _check_data(add: Add, parser: argparse.ArgumentParser) -> None:
    add("--data", required=True)
    add("--config", "--imgsz", "--json")
    add("--weights", help="also rank the labels that this model takes to be wrong")
    add("--device")
    add("--out", help="write the box-size histogram, augmented samples, the problems and the suspects here")


def _split(add: Add, parser: argparse.ArgumentParser) -> None:
    add("--data", "--out", required=True)
    add("--ratios", type=float, nargs="+", default=[7, 1, 2], metavar="X", help="train, val and test (default: 7 1 2)")
    add("--seed", default=0)


def _ablate(add: Add, parser: argparse.ArgumentParser) -> None:
    add("study", metavar="STUDY", help="a shipped study's name, or a YAML file")
    add("--data", "--out", required=True)
    add("--seeds", **_NUMBER, default=3, help="runs of each variant (default: 3)")
    add("--config", help="a recipe to use in place of the study's")
    add("--weights", help="start every variant from this checkpoint")
    add("--epochs", "--batch", "--imgsz", "--workers")
    add("--device", help="(default: every GPU, or else the CPU)")
    add("--jobs", **_NUMBER, help="runs that share each device; a small model leaves a large GPU idle (default: 1)")


def _compare(add: Add, parser: argparse.ArgumentParser) -> None:
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, whose best.pt is scored, or a model's file")
    add("--out", required=True)
    add("--data", help="(default: the first run's)")
    add("--split", "--imgsz", "--device")


def _explain(add: Add, parser: argparse.ArgumentParser) -> None:
    add("--weights", **_REPEATED, required=True, help="a checkpoint; repeat to set several side by side")
    _add_source(parser, "image, folder or glob")
    add("--out", required=True)
    add("--layer", metavar="PATH", help="such as backbone.p4 or neck.bottom_up.p4.block (default: neck, at all levels)")
    add("--pooled", action="store_true", help="average each channel's gradient over the map, as first published")
    add("--conf", "--classes", "--imgsz", "--device")


_COMMANDS = {
    "train": (_train, "train a model"),
    "evaluate": (_evaluate, "score a model, or anyone's detections"),
    "export": (_export, "write a model for another runtime, checked against PyTorch"),
    "predict": (_predict, "detect objects in images and video"),
    "summary": (_summary, "count a model's parameters and GFLOPs"),
    "check-data": (_check_data, "count a dataset, and list its problems and suspect labels"),
    "split": (_split, "make seeded splits that keep copies of a picture together"),
    "ablate": (_ablate, "train and compare a study's variants over several seeds"),
    "compare": (_compare, "set runs side by side: curves, classes, speed and pictures"),
    "explain": (_explain, "draw Grad-CAM heat maps of where models look"),
}


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The whole parser, and each command's own."""
    parser = argparse.ArgumentParser("detector", description="Object detection in plain PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (define, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.formatter_class = argparse.RawDescriptionHelpFormatter
        command.epilog = f"examples:{textwrap.indent(textwrap.dedent(EXAMPLES[name]), '  ')}"
        if name in _TAKE_OVERRIDES:
            command.description = f"{summary}. Any config key can be set as a.b.c=value"
        define(partial(_add, command), command)
        _add(command, "--plugin")
        if name != "train":  # a run's folder is never replaced
            _add(command, "--overwrite")
    return parser, commands.choices


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = build_parsers()
    words = list(sys.argv[1:] if argv is None else argv)
    flags = {
        name: [flag for action in own._actions for flag in action.option_strings] for name, own in commands.items()
    }
    if message := correction(words, flags):
        parser.exit(2, printable(f"error: {message}\n"))
    arguments, rest = parser.parse_known_args(words)
    takes_overrides = arguments.command in _TAKE_OVERRIDES
    if unknown := [word for word in rest if word.startswith("-") or "=" not in word or not takes_overrides]:
        shown = [re.sub("://.*", "://...", word) for word in unknown]  # A URL may hold a password.
        commands[arguments.command].error(f"unrecognised arguments: {' '.join(shown)}")
    arguments.overrides = rest
    if "source" in arguments and not arguments.source:
        arguments.source = _take_paths(arguments.classes) or _take_paths(getattr(arguments, "save", None))
        if not arguments.source:
            commands[arguments.command].error("the following arguments are required: SOURCE")
    return arguments


def _take_paths(words: list[str] | None) -> list[str]:
    """In `--classes car a.jpg b.jpg`, the flag has swallowed the sources. Take them off the end of its words."""
    paths: list[str] = []
    while (
        words and len(words) > 1 and (re.search(r"[/\\*]|\.\w", words[-1]) or (os.path.exists(words[-1]) and not paths))
    ):
        paths.insert(0, words.pop())
    return paths
