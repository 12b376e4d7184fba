"""Named pieces. A config names a piece, and the package or a user's plugin file supplies it."""

import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from detector import log
from detector.errors import BadFile, UserError, check_name, suggest
from detector.files import PathLike, one_or_many

Factory = TypeVar("Factory", bound=Callable[..., Any])
Spec = str | Mapping[str, Any]  # `cbam`, or `{type: cbam, reduction: 8}`

_KINDS = (
    *("down", "up", "join", "block", "attention", "sppf", "activation", "backbone", "neck", "head"),
    *("head_loss", "iou", "class_loss", "assigner", "overlap", "loss_term", "augmentation", "optimizer", "reader"),
)
PIECES: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in _KINDS}
_REPLACEABLE: set[Callable[..., Any]] = set()
REPLACED: set[tuple[str, str]] = set()  # the kind and name of each such piece that has given way
LOADED_PLUGINS: list[Path] = []
PLUGIN_CODE: set[str] = set()  # a hash of each plugin file, and of each file of the user's own that it imported

_ACCEPTED_VALUES: dict[str, tuple[type, ...]] = {"int": (int,), "float": (int, float), "bool": (bool,), "str": (str,)}


def register(kind: str, name: str, replaceable: bool = False) -> Callable[[Factory], Factory]:
    """Decorate a class or function to make it available to configs as `name`.

    A `replaceable` piece gives way to any other of its name. That suits a well-known one, which many write themselves.
    """
    check_name("kind of piece", kind, PIECES)

    def add(factory: Factory) -> Factory:
        if replaceable:
            _REPLACEABLE.add(factory)
        holder = PIECES[kind].get(name, factory)
        if holder.__module__ == factory.__module__:  # One module may repeat itself, as a notebook cell does.
            PIECES[kind][name] = factory
        elif (holder in _REPLACEABLE) != replaceable:
            log.warning("Your %s '%s' takes the place of the shipped one.", kind, name)
            REPLACED.add((kind, name))
            PIECES[kind][name] = holder if replaceable else factory
        else:
            raise UserError(f"The {kind} name '{name}' is registered twice. Give yours another name.")
        return factory

    return add


def build(kind: str, spec: Spec, where: str, **offered: Any) -> Any:
    """Make the piece that `spec` names, from its options and those `offered` arguments that it asks for.

    `where` is its config path, for messages.
    """
    options = as_mapping(spec)
    if not isinstance(name := options.pop("type", None), str):
        raise UserError(f"{where} must be a name, or a mapping with `type: NAME`; got {spec!r}.")
    if name not in PIECES[kind]:
        advice = f"{suggest(name, PIECES[kind])} If a plugin defines it, add --plugin FILE."
        raise UserError(f"{where}: no {kind} named '{name}' is registered. {advice}")
    try:
        return PIECES[kind][name](**_arguments(inspect.signature(PIECES[kind][name]), options, offered, where))
    except ValueError as error:
        raise UserError(f"{where}: {error}") from error


def as_mapping(spec: Spec) -> dict[str, Any]:
    """A copy of the spec in its long form: a bare name stands for `{type: NAME}`."""
    return dict(spec) if isinstance(spec, Mapping) else {"type": spec}


def named_in(config: Any, pieces: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those (kind, name) pairs whose name a part of a config gives as a piece's."""

    def names(node: Any, key: str = "") -> set[str]:
        if isinstance(node, Mapping):
            return set().union(*(names(value, own_key) for own_key, value in node.items()))
        return {node} if isinstance(node, str) and key in ("type", "classes", *PIECES) else set()

    return sorted((kind, name) for kind, name in pieces if name in names(config))


def from_outside() -> list[tuple[str, str]]:
    """The kind and name of each piece that is not this package's."""
    pieces = [(kind, name, factory) for kind in PIECES for name, factory in PIECES[kind].items()]
    return [(kind, name) for kind, name, factory in pieces if not factory.__module__.startswith("detector.")]


def has_option(kind: str, spec: Mapping[str, Any], option: str) -> bool:
    factory = PIECES[kind].get(str(spec.get("type")))
    return factory is not None and option in inspect.signature(factory).parameters


def _arguments(signature: inspect.Signature, options: dict[str, Any], offered: dict[str, Any], where: str) -> Any:
    for key, value in options.items():
        if key not in signature.parameters:
            raise UserError(f"Unknown key '{where}.{key}'. {suggest(key, signature.parameters.keys() - offered)}")
        annotation = signature.parameters[key].annotation
        expected = getattr(annotation, "__name__", str(annotation))
        if expected in _ACCEPTED_VALUES and type(value) not in _ACCEPTED_VALUES[expected]:
            raise UserError(f"{where}.{key} must be of type {expected}; got {value!r}.")
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | options
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"{where}: {error}. It is offered: {', '.join(offered) or 'nothing'}.") from error
    return arguments


def load_plugins(files: Iterable[PathLike]) -> None:
    """Run the user's own Python files, once each, so that their `@register` lines take effect."""
    for file in one_or_many(files):
        path = Path(file).resolve()
        if path in LOADED_PLUGINS:
            continue
        if not path.is_file():
            raise BadFile(file, "no such plugin file")
        name = f"detector_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        imported_before = set(sys.modules)
        try:
            SourceFileLoader(name, str(path)).exec_module(module)
        except (SyntaxError, ImportError) as error:
            raise BadFile(file, f"{type(error).__name__}: {error}") from error
        LOADED_PLUGINS.append(path)
        for source in {path, *_own_files(set(sys.modules) - imported_before)}:
            PLUGIN_CODE.add(hashlib.sha256(source.read_bytes()).hexdigest())


def is_users_file(file: str) -> bool:
    """Whether a source file belongs neither to Python, nor to an installed package, nor to this one."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    installed.append(str(Path(__file__).parent))
    is_installed = any(Path(file).is_relative_to(folder) for folder in installed)
    return not is_installed and not file.startswith("<")  # That is code which a library has generated.


def _own_files(modules: Iterable[str]) -> list[Path]:
    files = [getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in modules]
    return [Path(file) for file in files if file and Path(file).is_file() and is_users_file(file)]
