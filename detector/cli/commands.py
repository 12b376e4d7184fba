"""From parsed flags to the engine. Each command imports only what it needs."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from detector.errors import UserError
from detector.files import BadFile, write_json
from detector.registry import load_plugins
from detector.report.tables import to_text


def _given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) not in (None, [])}


def _overrides(arguments: Namespace) -> list[str]:
    flags = _given(arguments, "epochs", "batch", "imgsz", "workers")
    return [*(f"train.{name}={value}" for name, value in flags.items()), *arguments.overrides]


def _check_json(arguments: Namespace) -> None:
    """--json may replace an earlier result, but never an input or a folder."""
    path: Path | None = arguments.json
    if path is None or not path.exists():
        return
    inputs = _given(arguments, "data", "detections", "weights").values()
    if path.is_dir() or any(own.exists() and os.path.samefile(own, path) for own in inputs):
        raise BadFile(path, "is a folder or one of the inputs; choose another --json")
    with open(path, "rb") as file:
        if not file.read(32).replace(b" ", b"").replace(b"\n", b"").startswith(_OUR_JSON) and path.stat().st_size:
            raise BadFile(path, "exists, and is not an earlier result; choose another --json")


_OUR_JSON = (b'{"protocol"', b'{"parameters"', b'{"layout"', b'[{"image"', b"[]", b"{}")


def train(arguments: Namespace) -> None:
    common = {"plugins": arguments.plugin, "started": arguments.started}
    fixed = _given(arguments, "config", "out", "epochs", "minutes", "batch", "imgsz", "seed", "weights", "overrides")
    if arguments.resume and fixed:
        raise UserError(f"A resumed run keeps its own settings; leave out: {', '.join(fixed)}.")
    if not arguments.resume and not (arguments.data and arguments.out):
        raise UserError("Give --data and --out, or --resume RUN.")
    from detector.engine import train as engine

    options = _given(arguments, "data", "device", "workers") | fixed | common
    engine.resume(arguments.resume, **options) if arguments.resume else engine.train(**options)


def evaluate(arguments: Namespace) -> None:
    from detector.engine.evaluate import evaluate
    from detector.report.evaluation import describe

    _check_json(arguments)
    names = (
        "weights",
        "detections",
        "split",
        "protocol",
        "max_det",
        "out",
        "save",
        "robustness",
        "multi_label",
        "imgsz",
        "tile",
        "device",
    )
    figures = evaluate(arguments.data, plugins=arguments.plugin, **_given(arguments, *names))
    print(describe(figures))
    if arguments.json:
        write_json(arguments.json, figures)


def export(arguments: Namespace) -> None:
    from detector.engine.export import export

    names = ("weights", "out", "format", "imgsz", "fixed", "nms", "conf", "half", "int8", "data")
    export(plugins=arguments.plugin, **_given(arguments, *names))


def predict(arguments: Namespace) -> None:
    from detector.engine.sources import find_sources

    _check_json(arguments)
    sources = find_sources(arguments.source, arguments.out and Path(os.path.abspath(arguments.out)))
    from detector.engine.predict import predict
    from detector.engine.predictor import load

    names = ("weights", "conf", "iou", "max_det", "imgsz", "tile", "device", "precision", "cuda_graph")
    predict(load(plugins=arguments.plugin, **_given(arguments, *names)), sources, arguments.json, arguments.out)


def summary(arguments: Namespace) -> None:
    from detector.config import load_config

    _check_json(arguments)
    config = load_config(arguments.config, _overrides(arguments))
    from detector.model import Detector
    from detector.model.cost import stage_costs

    load_plugins(arguments.plugin)
    imgsz = config.train.imgsz
    costs = stage_costs(Detector(config.model, arguments.classes, initialise=False), imgsz, imgsz)
    print(
        to_text(
            [
                {"stage": name, "parameters": own.parameters, f"GFLOPs at {imgsz}": own.gflops}
                for name, own in costs.items()
            ]
        )
    )
    if arguments.json:
        total, stages = costs.pop("total"), {name: cost._asdict() for name, cost in costs.items()}
        write_json(arguments.json, total._asdict() | {"imgsz": imgsz, "stages": stages})


def check_data(arguments: Namespace) -> None:
    from detector.config import load_config
    from detector.data.dataset import Dataset
    from detector.engine.check_data import check_data, describe

    _check_json(arguments)
    load_plugins(arguments.plugin)
    report = check_data(Dataset(arguments.data), load_config(arguments.config, _overrides(arguments)), arguments.out)
    print(describe(report))
    if arguments.json:
        write_json(arguments.json, report)
    if report["refusal"]:
        raise UserError(f"Training would be refused.\n{report['refusal']}")


def split(arguments: Namespace) -> None:
    from detector.data.dataset import Dataset
    from detector.engine.split import split_dataset

    load_plugins(arguments.plugin)
    sizes = split_dataset(Dataset(arguments.data), arguments.ratios, arguments.out, arguments.seed)
    print(to_text([{"split": name, "images": size} for name, size in sizes.items()]))
    print(f"Train on these lists with --data {arguments.out}")


def ablate(arguments: Namespace) -> None:
    from detector.engine.ablate import ablate

    options = _given(arguments, "study", "data", "out", "seeds", "device")
    ablate(recipes=arguments.config, overrides=_overrides(arguments), plugins=arguments.plugin, **options)
