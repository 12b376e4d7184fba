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


def _options(arguments: Namespace, *handled: str) -> dict[str, Any]:
    """The flags that were given, but for `handled`. The engine's arguments are named after them."""
    return _given(arguments, *vars(arguments).keys() - {"command", "started", "overrides", "json", *handled})


def _overrides(arguments: Namespace) -> list[str]:
    flags = _given(arguments, "epochs", "batch", "imgsz", "workers")
    if "epochs" in flags:
        flags["minutes"] = "null"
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
    common = {"plugins": arguments.plugins, "started": arguments.started}
    fixed = _given(arguments, "config", "out", "epochs", "minutes", "batch", "imgsz", "seed", "weights", "overrides")
    if arguments.resume and fixed:
        raise UserError(f"A resumed run keeps its own settings; leave out: {', '.join(fixed)}.")
    if not arguments.resume and not (arguments.data and arguments.out):
        raise UserError("Give --data and --out, or --resume RUN.")
    from detector.engine import train as engine

    options = _given(arguments, "data", "device", "workers") | fixed | common
    if arguments.resume:
        engine.resume(arguments.resume, **options)
    else:
        engine.train(**options)


def evaluate(arguments: Namespace) -> None:
    from detector.engine.evaluate import evaluate
    from detector.report.evaluation import describe

    _check_json(arguments)
    figures = evaluate(**_options(arguments))
    if arguments.json:
        write_json(arguments.json, figures)
    print(describe(figures))


def export(arguments: Namespace) -> None:
    from detector.engine.export import export

    export(**_options(arguments))


def predict(arguments: Namespace) -> None:
    from detector.engine.sources import find_sources

    _check_json(arguments)
    sources = find_sources(arguments.source, arguments.out)
    from detector.engine.predict import predict
    from detector.engine.predictor import load

    predict(load(**_options(arguments, "source", "out")), sources, arguments.json, arguments.out)


def summary(arguments: Namespace) -> None:
    from detector.config import load_config

    _check_json(arguments)
    config = load_config(arguments.config, _overrides(arguments))
    from detector.model import Detector
    from detector.model.cost import stage_costs

    load_plugins(arguments.plugins)
    imgsz = config.train.imgsz
    costs = stage_costs(Detector(config.model, arguments.classes, initialise=False), imgsz, imgsz)
    title = f"GFLOPs at {imgsz}"
    print(to_text([{"stage": name, "parameters": own.parameters, title: own.gflops} for name, own in costs.items()]))
    if arguments.json:
        total, stages = costs.pop("total"), {name: cost._asdict() for name, cost in costs.items()}
        write_json(arguments.json, total._asdict() | {"imgsz": imgsz, "stages": stages})


def check_data(arguments: Namespace) -> None:
    from detector.config import load_config
    from detector.data.dataset import Dataset
    from detector.engine.check_data import check_data, describe

    _check_json(arguments)
    load_plugins(arguments.plugins)
    report = check_data(Dataset(arguments.data), load_config(arguments.config, _overrides(arguments)), arguments.out)
    if arguments.json:
        write_json(arguments.json, report)
    print(describe(report))
    if report["refusal"]:
        raise UserError(f"Training would be refused.\n{report['refusal']}")


def split(arguments: Namespace) -> None:
    from detector.data.dataset import Dataset
    from detector.engine.split import split_dataset

    load_plugins(arguments.plugins)
    sizes = split_dataset(Dataset(arguments.data), arguments.ratios, arguments.out, arguments.seed)
    print(to_text([{"split": name, "images": size} for name, size in sizes.items()]))
    print(f"Train on these lists with --data {arguments.out}")


def ablate(arguments: Namespace) -> None:
    from detector.engine.ablate import ablate

    options = _given(arguments, "study", "data", "out", "seeds", "device")
    ablate(recipes=arguments.config, overrides=_overrides(arguments), plugins=arguments.plugins, **options)
