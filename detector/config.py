"""Loading configs: YAML files that extend one another, then dotted overrides, checked against the schema."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, reduce
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detector.errors import BadFile, UserError, blaming, suggest
from detector.files import PathLike, Paths, one_or_many, read_json, read_yaml
from detector.formats import FORMAT, OLDER_RECIPES
from detector.schema import STRIDES, Config, check_imgsz, check_pixel_range, parse_span

_PACKAGE = Path(__file__).resolve().parent
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, checkout
BASE_MODEL, BASE_RECIPE = SHIPPED / "models/yolov8n.yaml", SHIPPED / "recipes/default.yaml"


def load_config(names: Paths = (), overrides: Iterable[str] = (), defaults: Mapping[str, Any] | None = None) -> Config:
    """Merge the base files, the named ones in order, and then `a.b=value` overrides.

    A file that is only extended applies once, where it is first reached, so `yolov8s` and `yolov8n-p2` combine in
    either order. `defaults` takes the place of values in the base recipe. Its `model` and `loss.iou` stand in only
    when none of the named files describes a model.
    """
    named = [list(_layers(find_config(name))) for name in one_or_many(names)]
    defaults = dict(defaults or {})
    if any("model" in content for layers in named for _, content in layers):
        defaults["model"] = {}
        defaults["loss"] = {key: value for key, value in defaults.get("loss", {}).items() if key != "iou"}
    base = copy.deepcopy(_base_layers())
    base[BASE_RECIPE] = merge(base[BASE_RECIPE], {key: own for key, own in defaults.items() if key != "model"})
    applied, reached = [*base.values(), {"model": defaults.get("model", {})}], set(base)
    for layers in named:
        for path, content in layers[:-1]:  # the files that it extends
            if path not in reached:
                applied.append(content)
            reached.add(path)
        path, content = layers[-1]
        if path == BASE_MODEL:  # it lists no slots, so merging alone would leave an earlier file's blocks in place
            applied.append({"model": dict.fromkeys(content["model"])})
        applied.append(base.get(path, content))
        reached.add(path)
    return config_from_dict(reduce(merge, [*applied, *map(_parse_override, overrides)]))


def train_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Flags such as `--epochs` as overrides. Epochs take the place of a config's minutes."""
    given = {key: value for key, value in settings.items() if value is not None}
    given = {"minutes": "null"} | given if "epochs" in given else given
    return [f"train.{key}={value}" for key, value in given.items()]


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
    config: Config = to_dataclass(Config, content)
    _check_values(config)
    return config


def to_dataclass(schema: type, content: Mapping[str, Any]) -> Any:
    _check_shape(content, schema)
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), content))
    except OmegaConfBaseException as error:
        raise UserError(f"Config key '{error.full_key}': {str(error).splitlines()[0]}") from error


def config_to_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def recipe_of(format: int) -> dict[str, Any]:
    """Where the default recipe of a format differs from today's."""
    recipe: dict[str, Any] = {}
    for older in reversed(range(format, FORMAT)):
        recipe = merge(recipe, OLDER_RECIPES[older])
    return recipe


def migrate_config(config: Mapping[str, Any], format: int) -> dict[str, Any]:
    """A whole config, as a checkpoint, a run or a study's plan of that format holds it."""
    return merge(recipe_of(format), config)


@cache
def _base_layers() -> dict[Path, Any]:
    return dict(layer for path in (BASE_MODEL, BASE_RECIPE) for layer in _layers(path))


def _layers(path: Path, children: tuple[Path, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """The files that `path` extends and then itself, each with its content."""
    if path in children:
        raise BadFile(path, "extends itself")
    content = _read_config(path)
    parents = content.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from _layers(find_config(str(parent), path.parent), (*children, path))
    with blaming(path):
        _check_shape(content, Config)
    # OmegaConf reads `1e-3` as a number, as it does on the command line. Plain YAML takes it for a string.
    yield path, OmegaConf.to_container(OmegaConf.create(yaml.safe_dump(content, sort_keys=False)))


def _read_config(path: Path) -> Any:
    """A run's config.yaml stands for its whole recipe, so keys added since get the values that train as it did."""
    content, record = read_yaml(path), path.with_name("run.json")
    if path.name == "config.yaml" and record.is_file():
        return migrate_config(content, read_json(record).get("format", FORMAT))
    return content


def _parse_override(override: str) -> Any:
    if "=" not in override:
        raise UserError(f"'{override}' is not an override; write it as a.b.c=value.")
    try:
        layer = OmegaConf.to_container(OmegaConf.from_dotlist([override]))
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the override '{override}': {str(error).splitlines()[0]}") from error
    _check_shape(layer, Config)
    return layer


def merge(old: Any, new: Any) -> Any:
    """Merge mappings key by key. A piece that changes its `type` drops the options of the one it replaces."""
    if not isinstance(new, Mapping):
        return new
    old = {"type": old} if isinstance(old, str) else old
    if not isinstance(old, Mapping) or new.get("type", old.get("type")) != old.get("type"):
        old = {}
    return {**old, **{key: merge(old.get(key), value) for key, value in new.items()}}


def key_types(schema: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key, groups included, with its type."""
    for field in dataclasses.fields(schema):
        yield prefix + field.name, field.type
        if dataclasses.is_dataclass(field.type):
            yield from key_types(field.type, f"{prefix}{field.name}.")


def _check_shape(content: Any, schema: Any) -> None:
    """Refuse what OmegaConf would explain poorly, or would expand."""
    if "${" in str(content):  # A checkpoint could otherwise read the environment.
        raise UserError("Configs hold plain values; `${...}` is not expanded.")
    _check_keys(content, schema, "")


def _check_keys(content: Any, schema: Any, path: str) -> None:
    """Unknown keys, and lists and groups in the wrong place."""
    container = get_origin(schema)
    prefix = f"{path}." if path else ""
    if container is list and not isinstance(content, list):
        raise UserError(f"'{path}' takes a list, in square brackets; got {content!r}.")
    if (container is dict or dataclasses.is_dataclass(schema)) and not isinstance(content, Mapping):
        raise UserError(f"'{path}' is a group of keys, and cannot be set to {content!r}.")
    if container is dict:
        for key, value in content.items():
            _check_keys(value, get_args(schema)[1], f"{prefix}{key}")
    elif dataclasses.is_dataclass(schema):
        fields = {field.name: field.type for field in dataclasses.fields(schema)}
        for key, value in content.items():
            if key not in fields:
                elsewhere = (f"Did you mean '{full}'?" for full, _ in key_types() if full.endswith(f".{key}"))
                raise UserError(f"Unknown key '{prefix}{key}'. {next(elsewhere, suggest(key, fields))}")
            _check_keys(value, fields[key], prefix + key)


def _check_values(config: Config) -> None:
    for key, kind in key_types():
        value = attrgetter(key)(config)
        for low, high in getattr(kind, "__metadata__", ()):  # the Range of an Annotated type
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{key} must be {allowed}; got {value}.")
    for key in ("schedule.warmup", "schedule.hold", "schedule.mosaic_off", "schedule.flips_off"):
        try:
            parse_span(attrgetter(key)(config))
        except ValueError:
            raise UserError(f"{key} must be a number of epochs, or a share of the run such as 10%.") from None
    check_imgsz(config.train.imgsz)
    check_pixel_range(config.data.pixel_range)
    if config.train.compile.lower() not in ("true", "false", "auto"):
        raise UserError(f"train.compile must be true, false or auto; got '{config.train.compile}'.")
    levels = config.model.levels
    if not levels or not any(levels == list(STRIDES)[i : i + len(levels)] for i in range(len(STRIDES))):
        raise UserError(f"model.levels must be neighbours, in order, from {list(STRIDES)}; got {levels}.")
    if any(count < 1 for count in config.model.added_classes):
        raise UserError(f"model.added_classes must be numbers of classes; got {config.model.added_classes}.")
    if not config.schedule.sizes or not all(0 < size <= 1 for size in config.schedule.sizes):
        raise UserError(f"schedule.sizes must be shares of imgsz, above 0 and up to 1; got {config.schedule.sizes}.")
