"""From parsed flags to the engine. Each command imports only what it needs."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import detector
from detector.config import load_config, train_overrides
from detector.errors import BadFile, UserError
from detector.files import write_json
from detector.registry import load_plugins
from detector.report.tables import to_text

Flags = dict[str, Any]  # the flags that were given, whose names are those of the engine's arguments

_OUR_JSON = (b'{"protocol"', b'{"parameters"', b'{"layout"', b'[{"image"', b"[]", b"{}")


def run(arguments: Namespace, started: float) -> None:
    flags = {name: value for name, value in vars(arguments).items() if value not in (None, [])}
    if "json" in flags:
        _check_json(flags["json"], [flags[name] for name in ("data", "detections", "weights") if name in flags])
    load_plugins(flags.pop("plugin", ()))
    commands: dict[str, Any] = {"train": partial(train, started=started), "evaluate": evaluate, "export": export}
    commands |= {"predict": predict, "summary": summary, "check-data": check_data, "split": split, "ablate": ablate}
    commands[flags.pop("command")](flags)


def _check_json(path: Path, inputs: list[Path]) -> None:
    """--json may replace an earlier result, but never an input or a folder."""
    if not path.exists():
        return
    if path.is_dir() or any(given.exists() and path.samefile(given) for given in inputs):
        raise BadFile(path, "is a folder or one of the inputs; choose another --json")
    with open(path, "rb") as file:
        if path.stat().st_size and not b"".join(file.read(32).split()).startswith(_OUR_JSON):
            raise BadFile(path, "exists, and is not an earlier result; choose another --json")


def _overrides(flags: Flags) -> list[str]:
    settings = {name: flags.get(name) for name in ("epochs", "batch", "imgsz", "workers")}
    return [*train_overrides(settings), *flags.get("overrides", ())]


def _show(text: str, result: Any, json_file: Path | None) -> None:
    if json_file:  # first, so that a closed pipe cannot lose it
        write_json(json_file, result)
    print(text)


def train(flags: Flags, started: float) -> None:
    if "resume" in flags:
        if fixed := sorted(flags.keys() - {"resume", "data", "device", "workers"}):
            raise UserError(f"A resumed run keeps its own settings; leave out: {', '.join(fixed)}.")
        detector.resume(flags.pop("resume"), **flags, started=started)
    elif "data" in flags and "out" in flags:
        detector.train(**flags, started=started)
    else:
        raise UserError("Give --data and --out, or --resume RUN.")


def evaluate(flags: Flags) -> None:
    from detector.report.evaluation import describe

    json_file = flags.pop("json", None)
    figures = detector.evaluate(**flags)
    _show(describe(figures), figures, json_file)


def export(flags: Flags) -> None:
    detector.export(**flags)


def predict(flags: Flags) -> None:
    from detector.engine.predict import predict
    from detector.engine.sources import find_sources

    json_file, out = flags.pop("json", None), flags.pop("out", None)
    sources = find_sources(flags.pop("source"), out)
    predict(detector.load(**flags), sources, json_file, out)


def summary(flags: Flags) -> None:
    from detector.model import Detector
    from detector.model.cost import stage_costs

    config = load_config(flags.get("config", ()), _overrides(flags))
    imgsz = config.train.imgsz
    costs = stage_costs(Detector(config.model, flags["classes"], initialise=False), imgsz, imgsz)
    table = [{"stage": name, **cost} for name, cost in costs.items()]
    figures = costs.pop("total") | {"imgsz": imgsz, "stages": costs}
    _show(f"{to_text(table)}\n\nGFLOPs are for one image of {imgsz} px.", figures, flags.get("json"))


def check_data(flags: Flags) -> None:
    from detector.engine.check_data import check_data, describe

    report = check_data(flags["data"], load_config(flags.get("config", ()), _overrides(flags)), flags.get("out"))
    _show(describe(report), report, flags.get("json"))
    if report["refusal"]:
        raise UserError(f"Training would be refused.\n{report['refusal']}")


def split(flags: Flags) -> None:
    from detector.engine.split import split_dataset

    print(to_text([{"split": name, "images": size} for name, size in split_dataset(**flags).items()]))
    print(f"Train on these lists with --data {flags['out']}")


def ablate(flags: Flags) -> None:
    from detector.engine.ablate import ablate
    from detector.engine.study import load_study

    study = load_study(flags["study"], flags.get("config", ()))
    ablate(study, flags["data"], flags["out"], flags["seeds"], _overrides(flags), flags.get("device"))
