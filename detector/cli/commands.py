"""From parsed flags to the engine. Each command imports only what it needs."""

import sys
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import detector
from detector.cli.process import silence
from detector.config import find_config, load_config, train_overrides
from detector.errors import UserError
from detector.files import write_json
from detector.outputs import check_outputs
from detector.registry import LOADED_PLUGINS, load_plugins
from detector.report.tables import to_text
from detector.schema import Config
from detector.text import printable
from detector.traps import naming_view_errors

Flags = dict[str, Any]  # the flags that were given, whose names are those of the engine's arguments


def run(arguments: Namespace, started: float) -> None:
    flags = {name: value for name, value in vars(arguments).items() if value not in (None, [])}
    load_plugins(flags.pop("plugin", ()))
    if "json" in flags:  # commands check their other outputs, and the inputs that these lead to, themselves
        given = [
            *map(find_config, flags.get("config", ())),
            *LOADED_PLUGINS,
            flags.get("weights"),
            flags.get("detections"),
            flags["conf"] if isinstance(flags.get("conf"), Path) else None,
        ]
        check_outputs([flags["json"]], given, "overwrite" in flags)
    commands: dict[str, Any] = {"train": partial(train, started=started), "evaluate": evaluate, "export": export}
    commands |= {"predict": predict, "summary": summary, "check-data": check_data, "split": split, "ablate": ablate}
    commands |= {"compare": compare, "explain": explain}
    commands[flags.pop("command")](flags)


def _overrides(flags: Flags) -> list[str]:
    settings = {name: flags.get(name) for name in ("epochs", "batch", "imgsz", "workers")}
    return [*train_overrides(settings), *flags.get("overrides", ())]


def _show(text: str) -> None:
    """A result. It doesn't go through the log, which would carry on after failing to write it."""
    try:
        print(printable(text), flush=True)
    except BrokenPipeError:
        silence(sys.stdout)


def train(flags: Flags, started: float) -> None:
    if "resume" in flags and (fixed := sorted(flags.keys() - {"resume", "data", "device", "workers"})):
        raise UserError(f"A resumed run keeps its own settings; leave out: {', '.join(fixed)}.")
    if "resume" not in flags and "data" not in flags:
        raise UserError("Give --data PATH, or --resume RUN.")
    import torch

    torch.backends.cudnn.benchmark = True
    if "resume" in flags:
        detector.resume(flags.pop("resume"), **flags, started=started)
    else:
        detector.train(**flags, started=started)


def evaluate(flags: Flags) -> None:
    from detector.report.evaluation import describe

    _show(describe(detector.evaluate(**flags)))


def export(flags: Flags) -> None:
    detector.export(**flags)


def predict(flags: Flags) -> None:
    from detector.engine.sources import find_sources
    from detector.tools.predict import predict
    from detector.tools.tracking import Zones

    json_file, out = flags.pop("json", None), flags.pop("out", None)
    save, overwrite = flags.pop("save", ()), flags.pop("overwrite", False)
    zones = Zones(flags.pop("line", ()), flags.pop("region", ()))
    is_tracked = flags.pop("track", False) or any(zones)
    earlier_results = [*Path("runs").glob("predict[0-9]*"), *Path("runs").glob("train[0-9]*")]
    sources = find_sources(flags.pop("source"), [out] if out else earlier_results)
    predict(detector.load(**flags), sources, json_file, out, save, zones if is_tracked else None, overwrite)


def summary(flags: Flags) -> None:
    from detector.model import build_model
    from detector.model.cost import stage_costs

    config = load_config(flags.get("config", ()), _overrides(flags))
    imgsz = config.train.imgsz
    with naming_view_errors():
        costs = stage_costs(build_model(config.model, flags["classes"], initialise=False), imgsz, imgsz)
    table = [{"stage": name, **cost} for name, cost in costs.items()]
    figures = costs.pop("total") | {"imgsz": imgsz, "stages": costs}
    if "json" in flags:
        write_json(flags["json"], figures)
    _show(f"{to_text(table)}\n\nGFLOPs are for one image of {imgsz} px.")
    if flags.get("checks", bool(LOADED_PLUGINS)):
        _check_contract(config, flags["classes"])


def _check_contract(config: Config, classes: int) -> None:
    from detector.tools.contract import check_contract

    for outcome in check_contract(config, classes):
        if outcome.stops_training:
            raise UserError(f"This model would not train.\n{outcome.problem}")
        _show(f"{'FAILS' if outcome.problem else 'ok   '}  {outcome.check}")
        if outcome.problem:
            _show(textwrap.indent(outcome.problem, " " * 7))


def check_data(flags: Flags) -> None:
    from detector.tools.check_data import check_data, describe

    config = load_config(flags.get("config", ()), _overrides(flags))
    model = None
    if "weights" in flags:
        model = detector.load(flags["weights"], imgsz=flags.get("imgsz"), device=flags.get("device", "auto"))
    report = check_data(flags["data"], config, flags.get("out"), flags.get("json"), "overwrite" in flags, model)
    _show(describe(report))
    if report["refusal"]:
        raise UserError(f"Training would be refused.\n{report['refusal']}")


def split(flags: Flags) -> None:
    from detector.tools.split import split_dataset

    _show(to_text([{"split": name, "images": size} for name, size in split_dataset(**flags).items()]))
    _show(f"Train on these lists with --data {flags['out']}")


def ablate(flags: Flags) -> None:
    from detector.studies.ablate import ablate
    from detector.studies.study import load_study

    study = load_study(flags["study"], flags.get("config", ()))
    options = {name: flags[name] for name in ("overwrite", "weights", "jobs") if name in flags}
    ablate(study, flags["data"], flags["out"], flags["seeds"], _overrides(flags), flags.get("device"), **options)


def compare(flags: Flags) -> None:
    from detector.studies.compare import compare

    _show(f"{compare(**flags)}\n\nWrote the tables and figures to {flags['out']}")


def explain(flags: Flags) -> None:
    from detector.engine.sources import find_sources
    from detector.tools.explain import explain

    explain(sources=find_sources(flags.pop("source"), [flags["out"]]), **flags)
