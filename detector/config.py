"""Loading configs: YAML files that extend one another, then dotted overrides, checked against the schema."""

import dataclasses
from collections.abc import Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detector.errors import UserError, suggest
from detector.files import BadFile, PathLike, read_yaml
from detector.schema import RANGES, STRIDES, Config, check_imgsz, parse_span

_PACKAGE = Path(__file__).resolve().parent
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, checkout
BASE = ("models/yolov8n", "recipes/default")


def load_config(
    names: Iterable[PathLike] = (), overrides: Iterable[str] = (), fallback: Mapping[str, Any] | None = None
) -> Config:
    """Merge the base files, the named ones and then `a.b=value` overrides.

    Each file applies once, where it is first reached, so `yolov8s` and `yolov8n-p2` combine in either order.
    `fallback` is a layer that stands in when none of the named files describes a model.
    """
    layers: dict[Path, dict[str, Any]] = {}
    for name in BASE:
        _collect(SHIPPED / f"{name}.yaml", layers)
    base_count = len(layers)
    if any([_collect(find_config(name), layers) for name in names]) or not fallback:
        fallback = {}
    ordered = list(layers.values())
    merged: dict[str, Any] = {}
    for layer in (*ordered[:base_count], fallback, *ordered[base_count:], *map(_parse_override, overrides)):
        _check_keys(layer, Config)
        merged = _merge(merged, layer)
    return config_from_dict(merged)


def find_config(name: PathLike, beside: Path = Path(), folders: Iterable[str] = ("models", "recipes")) -> Path:
    """The user's own file, or the shipped one with that name."""
    for path in (beside / name, beside / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    shipped = {}
    for path in (path for folder in folders for path in (SHIPPED / folder).glob("*.yaml")):
        shipped[path.stem] = shipped[f"{path.parent.name}/{path.stem}"] = path
    key = Path(name).as_posix().removeprefix("configs/").removesuffix(".yaml")
    if key not in shipped:
        raise UserError(f"No config file or shipped config is named '{name}'. {suggest(key, shipped)}")
    return shipped[key]


def config_from_dict(content: Mapping[str, Any]) -> Config:
    _check_keys(content, Config)
    if "${" in str(content):  # OmegaConf would expand it, and a checkpoint could then read the environment
        raise UserError("Configs hold plain values; `${...}` is not expanded.")
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), content))
    except OmegaConfBaseException as error:
        raise UserError(f"Config key '{error.full_key}': {str(error).splitlines()[0]}") from error
    assert isinstance(config, Config)
    _check_values(config)
    return config


def config_to_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def _collect(path: Path, layers: dict[Path, dict[str, Any]], children: tuple[Path, ...] = ()) -> bool:
    """Add a file to `layers` after those it extends, and say whether any of them describes a model."""
    if path in children:
        raise BadFile(path, "extends itself")
    content = read_yaml(path)
    parents = content.pop("extends", None) or []
    describes_model = "model" in content
    for parent in parents if isinstance(parents, list) else [parents]:
        describes_model |= _collect(find_config(str(parent), path.parent), layers, (*children, path))
    try:
        _check_keys(content, Config)
    except UserError as error:
        raise BadFile(path, str(error)) from error
    layers.setdefault(path, _read_numbers(content))
    return describes_model


def _read_numbers(content: dict[str, Any]) -> Any:
    """Read `1e-3` as a number, as OmegaConf does on the command line; plain YAML takes it for a string."""
    return OmegaConf.to_container(OmegaConf.create(yaml.safe_dump(content, sort_keys=False)))


def _parse_override(override: str) -> Any:
    if "=" not in override:
        raise UserError(f"'{override}' is not an override; write it as a.b.c=value.")
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([override]))
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the override '{override}': {str(error).splitlines()[0]}") from error


def _merge(old: Any, new: Any) -> Any:
    """Merge mappings key by key. A piece that changes its `type` drops the options of the one it replaces."""
    if not isinstance(new, Mapping):
        return new
    old = {"type": old} if isinstance(old, str) else old
    if not isinstance(old, Mapping) or new.get("type", old.get("type")) != old.get("type"):
        old = {}
    return {**old, **{key: _merge(old.get(key), value) for key, value in new.items()}}


def _check_keys(content: Any, schema: Any, prefix: str = "") -> None:
    if not isinstance(content, Mapping):
        raise UserError(f"'{prefix[:-1]}' is a group of keys, and cannot be set to {content!r}.")
    fields = {field.name: field.type for field in dataclasses.fields(schema)}
    for key, value in content.items():
        if key not in fields:
            homes = [path for path in _all_keys(Config) if path.endswith(f".{key}")]
            hint = f"Did you mean '{homes[0]}'?" if homes else suggest(key, fields)
            raise UserError(f"Unknown key '{prefix}{key}'. {hint}")
        if dataclasses.is_dataclass(fields[key]):
            _check_keys(value, fields[key], f"{prefix}{key}.")


def _all_keys(schema: Any, prefix: str = "") -> Iterable[str]:
    for field in dataclasses.fields(schema):
        yield prefix + field.name
        if dataclasses.is_dataclass(field.type):
            yield from _all_keys(field.type, f"{prefix}{field.name}.")


def _check_values(config: Config) -> None:
    for (low, high), keys in RANGES.items():
        for key in keys:
            value = attrgetter(key)(config)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
                raise UserError(f"{key} must be {allowed}; got {value}.")
    for key in ("schedule.warmup", "schedule.hold", "schedule.mosaic_off"):
        try:
            parse_span(attrgetter(key)(config))
        except ValueError:
            raise UserError(f"{key} must be a number of epochs, or a share of the run such as 10%.") from None
    check_imgsz(config.train.imgsz)
    if config.train.compile.lower() not in ("true", "false", "auto"):
        raise UserError(f"train.compile must be true, false or auto; got '{config.train.compile}'.")
    levels = config.model.levels
    if not levels or not any(levels == list(STRIDES)[i : i + len(levels)] for i in range(len(STRIDES))):
        raise UserError(f"model.levels must be neighbours, in order, from {list(STRIDES)}; got {levels}.")
    if not config.schedule.sizes or not all(0 < size <= 1 for size in config.schedule.sizes):
        raise UserError(f"schedule.sizes must be shares of imgsz, above 0 and up to 1; got {config.schedule.sizes}.")
