"""A study's file: variants of a model, trained by one recipe and compared with the first."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from detector.config import find_config, to_dataclass
from detector.errors import BadFile, blaming
from detector.files import PathLike, read_yaml
from detector.metrics import PROTOCOLS


@dataclass
class Variant:
    config: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    published: dict[str, float] = field(default_factory=dict)  # by column, in points


@dataclass
class Study:
    recipe: list[str]
    variants: dict[str, Variant]
    title: str = ""
    protocol: str = "coco"
    split: str | None = None  # to score; by default the one that training validates on
    classes: list[str] = field(default_factory=list)  # each gets columns of its own
    datasets: dict[str, str] = field(default_factory=dict)  # further ones, by name


def load_study(name: PathLike, recipe: Sequence[str] = ()) -> Study:
    """Paths in a study are relative to its file. `recipe` replaces its own."""
    path = find_config(name, folders=["studies"])
    content = read_yaml(path)
    variants = content["variants"].values() if isinstance(content.get("variants"), dict) else ()
    for holder, key in [(content, "recipe"), *((variant, "config") for variant in variants)]:
        if isinstance(holder, dict) and isinstance(holder.get(key), str):  # one name stands for a list of one
            holder[key] = [holder[key]]
    with blaming(path):
        study: Study = to_dataclass(Study, content)
        for variant in study.variants.values():
            variant.config = [str(find_config(own, path.parent)) for own in variant.config]
    if not study.variants or study.protocol not in PROTOCOLS:
        raise BadFile(path, f"a study needs at least one variant, and a protocol from: {', '.join(PROTOCOLS)}")
    study.title = study.title or path.stem
    study.recipe = list(recipe) or [str(find_config(own, path.parent)) for own in study.recipe]
    study.datasets = {name: str(path.parent / Path(place).expanduser()) for name, place in study.datasets.items()}
    return study
