"""A study's file: variants of a model, trained by one recipe and compared with the first."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detector.config import find_config
from detector.files import BadFile, PathLike, read_yaml
from detector.metrics.protocols import PROTOCOLS


@dataclass
class Variant:
    config: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    published: dict[str, float] = field(default_factory=dict)  # by column, in points


@dataclass
class Study:
    recipe: str
    variants: dict[str, Variant]
    title: str = ""
    protocol: str = "coco"
    split: str | None = None  # to score; by default the one that training validates on
    classes: list[str] = field(default_factory=list)  # each gets columns of its own
    datasets: dict[str, str] = field(default_factory=dict)  # further ones, by name


def load_study(name: PathLike) -> Study:
    """Paths in a study are relative to its file."""
    path = find_config(name, folders=["studies"])
    content: dict[str, Any] = read_yaml(path)
    for variant in content["variants"].values() if isinstance(content.get("variants"), dict) else ():
        if isinstance(variant, dict) and isinstance(variant.get("config"), str):
            variant["config"] = [variant["config"]]
    try:
        study = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Study), content))
    except OmegaConfBaseException as error:
        raise BadFile(path, str(error).splitlines()[0]) from error
    assert isinstance(study, Study)
    if not study.variants or study.protocol not in PROTOCOLS:
        raise BadFile(path, f"a study needs at least one variant, and a protocol from: {', '.join(PROTOCOLS)}")
    study.title, study.recipe = study.title or path.stem, str(find_config(study.recipe, path.parent))
    study.datasets = {name: str(path.parent / Path(place).expanduser()) for name, place in study.datasets.items()}
    for variant in study.variants.values():
        variant.config = [str(find_config(own, path.parent)) for own in variant.config]
    return study
