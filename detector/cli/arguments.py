"""The commands' flags."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detector import __version__


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, and got '{text}'")
    return int(text)


def _natural(text: str) -> int:
    return 0 if text == "0" else _positive(text)


_NUMBER, _FILE = {"type": _positive, "metavar": "N"}, {"type": Path, "metavar": "FILE"}
_REPEATED: dict[str, Any] = {"action": "append", "default": []}
# Flags that mean the same in several commands.
_FLAGS: dict[str, dict[str, Any]] = {
    "--config": {**_REPEATED, "metavar": "NAME|FILE", "help": "model or recipe; repeat to combine"},
    "--data": {"type": Path, "metavar": "PATH", "help": "the dataset's folder, YAML or JSON"},
    "--weights": {**_FILE, "help": "a checkpoint or an exported model"},
    "--plugin": {**_REPEATED, **_FILE, "help": "your own registered pieces"},
    "--json": {**_FILE, "help": "write the result here"},
    "--out": {"type": Path, "metavar": "DIR"},
    "--imgsz": {**_NUMBER, "help": "the input's longer side, a multiple of 32"},
    "--device": {"metavar": "D", "help": "cpu, cuda or cuda:N (default: a GPU if there is one)"},
    "--tile": {**_NUMBER, "help": "also look at overlapping tiles of N pixels"},
    "--max-det": {**_NUMBER, "help": "detections kept per image (default: 300)"},
    "--conf": {"type": float, "default": 0.25, "metavar": "X", "help": "lowest score kept (default: 0.25)"},
    "--epochs": _NUMBER,
    "--batch": {**_NUMBER, "help": "images in a step, over all processes"},
    "--seed": {"type": _natural, "metavar": "N"},
    "--workers": {"type": _natural, "metavar": "N", "help": "loader processes"},
}
_TAKE_OVERRIDES = ("train", "summary", "check-data", "ablate")


def _add(parser: Any, *flags: str, **options: Any) -> None:
    for flag in flags:
        parser.add_argument(flag, **_FLAGS.get(flag, {}) | options)


def _define(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    add = partial(_add, parser := command("train", "train a model"))
    add("--config", "--data")
    add("--out", metavar="RUN", help="a new folder for the run")
    _add(length := parser.add_mutually_exclusive_group(), "--epochs")
    _add(length, "--minutes", type=float, metavar="X", help="fit the whole command into this time")
    add("--batch", "--imgsz", "--seed", "--device", "--workers")
    add("--weights", help="start from this checkpoint, ours or Ultralytics YOLOv8's")
    add("--resume", type=Path, metavar="RUN", help="go on with an interrupted run")

    add = partial(_add, parser := command("evaluate", "score a model, or anyone's detections"))
    _add(subject := parser.add_mutually_exclusive_group(required=True), "--weights")
    _add(subject, "--detections", type=Path, metavar="PATH", help="COCO, VOC, KITTI or YOLO results")
    add("--data", required=True)
    add("--split", help="(default: the one that training validated on)")
    add("--protocol", choices=("coco", "voc07", "voc12", "kitti"), default="coco")
    add("--max-det", help="detections kept per image, and scored by COCO per image and class (default: 300 and 100)")
    add("--imgsz", "--tile", "--device", "--json")
    add("--out", help="write a report here")
    add("--save", **_REPEATED, choices=("coco", "voc", "kitti"), help="put the detections in --out")
    add("--multi-label", action=argparse.BooleanOptionalAction, help="several classes a point (default: as trained)")
    add("--robustness", action="store_true", help="also score under changes of brightness and blur")

    add = partial(_add, command("export", "write a model for another runtime, checked against PyTorch"))
    add("--weights", required=True, help="a checkpoint")
    add("--format", choices=("onnx", "openvino", "pt2", "tensorrt"), default="onnx")
    add("--out", required=True, metavar="PATH")
    add("--imgsz", nargs="+", help="one side, or a height and a width (default: as trained)")
    add("--fixed", action="store_true", help="one image of exactly that size, rather than any batch and size")
    add("--nms", action="store_true", help="suppress inside the graph, at --conf")
    add("--half", action="store_true", help="float16 weights and arithmetic")
    add("--int8", action="store_true", help="quantise, calibrating on --data")
    add("--conf", "--data")

    add = partial(_add, command("predict", "detect objects in images and video"))
    add("--weights", required=True)
    add("source", nargs="+", metavar="SOURCE", help="image, folder, glob, video, or a camera's number")
    add("--conf", "--max-det", "--imgsz", "--tile", "--device", "--json")
    add("--iou", type=float, default=0.7, metavar="X", help="overlap at which NMS drops a box (default: 0.7)")
    add("--precision", default="float32", help="float32 (default), bfloat16, float16 or auto, for a checkpoint")
    add("--cuda-graph", action="store_true", help="replay a checkpoint's model as a CUDA graph")
    add("--out", help="write annotated pictures and videos here")

    add = partial(_add, command("summary", "count a model's parameters and GFLOPs"))
    add("--config", "--imgsz", "--json")
    add("--classes", type=_positive, default=80, metavar="K", help="(default: 80)")

    add = partial(_add, command("check-data", "count a dataset, and list its problems"))
    add("--data", required=True)
    add("--config", "--imgsz", "--json")
    add("--out", help="write the box-size histogram, a sheet of augmented samples and the problems here")

    add = partial(_add, command("split", "make seeded splits that keep copies of a picture together"))
    add("--data", "--out", required=True)
    add("--ratios", type=float, nargs="+", default=[7, 1, 2], metavar="X", help="train, val and test (default: 7 1 2)")
    add("--seed", default=0)

    add = partial(_add, command("ablate", "train and compare a study's variants over several seeds"))
    add("study", metavar="STUDY", help="a shipped study's name, or a YAML file")
    add("--data", "--out", required=True)
    add("--seeds", **_NUMBER, default=3, help="(default: 3)")
    add("--config", help="a recipe to use in place of the study's")
    add("--epochs", "--batch", "--imgsz", "--workers")
    add("--device", help="(default: every GPU, or else the CPU)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("detector", description="Object detection in plain PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = "Any config key can be set as a.b.c=value." if name in _TAKE_OVERRIDES else None
        own = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        _add(own, "--plugin")
        return own

    _define(command)
    arguments, rest = parser.parse_known_args(argv)
    takes_overrides = arguments.command in _TAKE_OVERRIDES
    if unknown := [word for word in rest if word.startswith("-") or "=" not in word or not takes_overrides]:
        commands.choices[arguments.command].error(f"unrecognised arguments: {' '.join(unknown)}")
    arguments.overrides = rest
    return arguments
