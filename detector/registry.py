"""Named pieces. A config names a piece, and the package or a user's plugin file supplies it."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from detector.errors import UserError, suggest
from detector.files import BadFile, PathLike

Factory = TypeVar("Factory", bound=Callable[..., Any])
Spec = str | Mapping[str, Any]  # `cbam`, or `{type: cbam, reduction: 8}`

PIECES: dict[str, dict[str, Callable[..., Any]]] = {
    kind: {}
    for kind in (
        *("down", "block", "attention", "backbone", "neck", "head"),
        *("iou", "assigner", "loss_term", "augmentation", "optimizer", "reader"),
    )
}
LOADED_PLUGINS: list[Path] = []

_ACCEPTED_VALUES: dict[str, tuple[type, ...]] = {"int": (int,), "float": (int, float), "bool": (bool,), "str": (str,)}


def register(kind: str, name: str) -> Callable[[Factory], Factory]:
    """Decorate a class or function to make it available to configs as `name`."""
    if kind not in PIECES:
        raise UserError(f"Unknown kind of piece '{kind}'. {suggest(kind, PIECES)}")

    def add(factory: Factory) -> Factory:
        holder = PIECES[kind].get(name, factory)
        if holder.__module__ != factory.__module__:  # one module may repeat itself, as a notebook cell does
            raise UserError(f"The {kind} name '{name}' is registered twice. Give yours another name.")
        PIECES[kind][name] = factory
        return factory

    return add


def build(kind: str, spec: Spec, where: str, **offered: Any) -> Any:
    """Make the piece that `spec` names. `where` is its config path, for messages."""
    options = {"type": spec} if isinstance(spec, str) else spec
    if not isinstance(options, Mapping) or not isinstance(options.get("type"), str):
        raise UserError(f"{where} must be a name, or a mapping with `type: NAME`; got {spec!r}.")
    name = options["type"]
    if name not in PIECES[kind]:
        raise UserError(
            f"{where}: no {kind} named '{name}' is registered. {suggest(name, PIECES[kind])} "
            "If a plugin defines it, add --plugin FILE."
        )
    return call(PIECES[kind][name], {k: v for k, v in options.items() if k != "type"}, where, **offered)


def call(factory: Callable[..., Any], options: Mapping[str, Any], where: str, **offered: Any) -> Any:
    """Call `factory` with the user's checked options, and those `offered` arguments that it asks for."""
    parameters = inspect.signature(factory).parameters
    for key, value in options.items():
        if key not in parameters:
            raise UserError(f"Unknown key '{where}.{key}'. {suggest(key, set(parameters) - set(offered))}")
        annotation = parameters[key].annotation
        expected = getattr(annotation, "__name__", str(annotation))
        if type(value) not in _ACCEPTED_VALUES.get(expected, (type(value),)):
            raise UserError(f"{where}.{key} must be of type {expected}; got {value!r}.")
    arguments = {key: value for key, value in offered.items() if key in parameters} | dict(options)
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{where}: {error}. It is offered: {', '.join(offered) or 'nothing'}.") from error
    try:
        return factory(**arguments)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from error


def load_plugins(files: Iterable[PathLike]) -> None:
    """Run the user's own Python files, once each, so that their `@register` lines take effect."""
    for file in files:
        path = Path(file).resolve()
        if path in LOADED_PLUGINS:
            continue
        if not path.is_file():
            raise BadFile(file, "no such plugin file")
        name = f"detector_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            SourceFileLoader(name, str(path)).exec_module(module)
        except (SyntaxError, ImportError) as error:
            raise BadFile(file, f"{type(error).__name__}: {error}") from error
        LOADED_PLUGINS.append(path)
