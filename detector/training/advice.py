"""The commands that a user may want next, ready to paste."""

from collections.abc import Iterable
from pathlib import Path

from detector import registry
from detector.files import Paths, one_or_many
from detector.schema import Config
from detector.text import command_line


def to_resume(run: Path) -> str:
    return command_line("train", "--resume", run, *_plugins())


def to_train_further(run: Path, config: Config, data: Paths) -> str:
    words = ["--weights", run / "last.pt", "--epochs", "N", *_each("--data", one_or_many(data)), *_plugins()]
    if config.model.added_classes:
        words.append("--keep-classes")
    words += [f"data.{key}={name}" for key, name in (("train", config.data.train), ("val", config.data.val)) if name]
    if config.data.skip_broken:
        words.append("data.skip_broken=true")
    return command_line("train", *words)


def to_use(run: Path, data: Paths, picture: str) -> list[str]:
    model = ["--weights", run / "best.pt", *_plugins()]
    return [
        command_line("evaluate", *model, *_each("--data", one_or_many(data)), "--out", run / "report"),
        command_line("predict", *model, picture),
        command_line("export", *model, "--format", "onnx", "--out", run / "best.onnx"),
    ]


def _plugins() -> list[object]:
    return _each("--plugin", registry.LOADED_PLUGINS)


def _each(flag: str, values: Iterable[object]) -> list[object]:
    return [word for value in values for word in (flag, value)]
