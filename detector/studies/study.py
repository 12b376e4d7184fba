"""A study: variants of a model, trained by one recipe and compared with the first. Its file, and the runs it needs."""

import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from detector import log
from detector.config import BASE_MODEL, BASE_RECIPE, find_config, load_config, merge, recipe_of, to_dataclass
from detector.data.clean import refuse_errors
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.identity import image_keys
from detector.data.splits import HOLDOUT, NO_PAST, Past, digest, training_data
from detector.engine.checkpoint import load_checkpoint
from detector.errors import BadFile, UserError, abridge, blaming, check_name
from detector.files import PathLike, read_json, read_yaml
from detector.formats import FORMAT
from detector.metrics import PROTOCOLS, score
from detector.metrics.caps import OFFICIAL_MAX_DET, USUAL_KEPT, kept_per_image, scored_per_class
from detector.records import Detections
from detector.report.study import study_columns
from detector.schema import Config
from detector.training.finetune.start import inherited

FORMAT_FILE = "study-format.json"


@dataclass
class Variant:
    config: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    published: dict[str, float] = field(default_factory=dict)  # by column, in points
    detections: list[str] = field(default_factory=list)  # another program's results on --data, one file for each seed


@dataclass
class Study:
    recipe: list[str]
    variants: dict[str, Variant]
    title: str = ""
    protocol: str = "coco"
    split: str | None = None  # to score; by default the one that training validates on
    classes: list[str] = field(default_factory=list)  # each gets columns of its own
    datasets: dict[str, str] = field(default_factory=dict)  # further ones, by name


class Run(NamedTuple):
    dataset: str
    variant: str
    data: Dataset
    config: Config
    fingerprint: str  # of the data that it trains and validates on
    split: str  # to score
    scored_files: list[str]  # its images
    weights: Path | None  # to start from
    words: list[str]  # the configs and overrides that give `config`, as arguments of `train`
    folder: Path  # holds plan.yaml, log.txt, the scores, latency.json and the run itself
    scores: Path  # named after all that the scores depend on besides the plan, so that stale ones are never read


class _Checked(NamedTuple):
    fingerprint: str
    split: str  # the one that is scored
    digest: str  # of that split
    files: list[str]


def load_study(name: PathLike, recipe: Sequence[str] = ()) -> Study:
    """Paths in a study are relative to its file. `recipe` replaces its own."""
    path = find_config(name, folders=["studies"])
    content = read_yaml(path)
    variants = content["variants"].values() if isinstance(content.get("variants"), dict) else ()
    for holder, key in [(content, "recipe"), *product(variants, ("config", "detections"))]:
        if isinstance(holder, dict) and isinstance(holder.get(key), str):  # one name stands for a list of one
            holder[key] = [holder[key]]
    with blaming(path):
        study: Study = to_dataclass(Study, content)
        for variant in study.variants.values():
            variant.config = [str(find_config(config, path.parent)) for config in variant.config]
            variant.detections = [str(path.parent / Path(file).expanduser()) for file in variant.detections]
            if variant.detections and (variant.config or variant.overrides):
                raise UserError("A variant with `detections` is not trained, so it takes no config or overrides.")
            for key in variant.published:
                check_name("published figure", key, study_columns(study.protocol, study.classes))
    if not study.variants or study.protocol not in PROTOCOLS:
        raise BadFile(path, f"a study needs at least one variant, and a protocol from: {', '.join(PROTOCOLS)}")
    study.title = study.title or path.stem
    study.recipe = list(recipe) or [str(find_config(config, path.parent)) for config in study.recipe]
    study.datasets = {name: str(path.parent / Path(place).expanduser()) for name, place in study.datasets.items()}
    return study


def study_format(out: Path) -> int:
    """The format of the version that began the study in `out`. Format 1 did not record it."""
    if (out / FORMAT_FILE).exists():
        return read_json(out / FORMAT_FILE)["format"]
    return 1 if any(out.glob("*/*/seed*/plan.yaml")) else FORMAT


def _recipe_begun_with(out: Path, dataset: str) -> dict[str, Any]:
    """Where a study's default recipe differs from today's. It keeps that one, so that its runs compare."""
    format = study_format(out)
    validated_on = {read_json(file)["val"] for file in (out / slug(dataset)).glob("*/seed*/run/run.json")}
    if format == 1 and validated_on == {HOLDOUT}:  # It passed over some validation splits, such as `dev`.
        return merge(recipe_of(format), {"data": {"val": HOLDOUT}})
    return recipe_of(format)


def configs_of(study: Study, variant: Variant) -> list[str]:
    """Every config starts from the base files. Naming one must not undo the recipe for this variant alone."""
    leading = list(takewhile(lambda file: Path(file) in (BASE_MODEL, BASE_RECIPE), variant.config))
    return [*leading, *study.recipe, *variant.config[len(leading) :]]


def plan_runs(
    study: Study, name: str, dataset: Dataset, out: Path, seeds: int, overrides: Sequence[str], weights: Path | None
) -> list[Run]:
    """Seed by seed, so that a study that is stopped early has whole pairs."""
    runs, checked, first_scored = [], dict[str, _Checked](), dict[int, str]()
    start = load_checkpoint(weights) if weights else None
    past = Past(start.trained_on, start.held_out) if start else NO_PAST
    defaults = merge(_recipe_begun_with(out, name), inherited(start))
    trained = {title: variant for title, variant in study.variants.items() if not variant.detections}
    for seed, (title, variant) in product(range(seeds), trained.items()):
        files, changes = configs_of(study, variant), [*overrides, *variant.overrides, f"train.seed={seed}"]
        with blaming(f"the variant '{title}'"):
            config = load_config(files, changes, defaults)
        if (key := f"{config.data} {seed}") not in checked:
            checked[key] = _check_data(study, dataset, config, past, out)
        fingerprint, split, scored, images = checked[key]
        if first_scored.setdefault(seed, scored) != scored:
            raise UserError(f"'{title}' would be scored on other images than the first variant. Give a `split`.")
        folder = out / slug(name) / slug(title) / f"seed{seed}"
        scores = folder / f"scores-{digest((fingerprint, scored, study.protocol))[:12]}.json"
        words = [*(f"--config={file}" for file in files), *changes]
        runs.append(Run(name, title, dataset, config, fingerprint, split, images, weights, words, folder, scores))
    if absent := [name for name in study.classes if name not in dataset.classes()]:
        log.warning("%s has no class called %s, so those columns stay empty.", dataset.path, abridge(absent))
    return runs


def _check_data(study: Study, dataset: Dataset, config: Config, past: Past, out: Path) -> _Checked:
    """Refuse now what would fail after training."""
    data = training_data(dataset, config.data, config.train.seed, past)
    refuse_writing_into(out, [data.train, data.val])
    name = study.split or data.val_name
    scored = data.val if name == data.val_name and data.held_out.any() else dataset.split(name)
    refuse_errors(scored.errors)
    if not len(scored.boxes.image):
        raise BadFile(dataset.path, f"the split '{name}' has no labels to score")
    score(scored, Detections.of(), study.protocol)
    images = image_keys(scored.images.file)
    if seen := scored.images.file[images.among(past.trained_on)].tolist():
        advice = "A score on them would mean nothing, so take them out, or give the study another `split`."
        raise UserError(f"--weights was trained on {len(seen):,} images of '{name}', such as {seen[0]}. {advice}")
    keys: tuple[object, ...] = (name, scored.names, images.stamps.tolist())
    if (caps := (kept_per_image(scored), scored_per_class(scored))) != (USUAL_KEPT, OFFICIAL_MAX_DET):
        keys += caps
    return _Checked(data.fingerprint(), name, digest(keys, scored), scored.images.file.tolist())


def slug(name: str) -> str:
    """A folder's name. Names that had to change get a checksum, which keeps them apart."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
    reserved = re.fullmatch(r"aux|con|nul|prn|(com|lpt)\d", plain) and os.name == "nt"
    return name if plain == name and not reserved else f"{plain}-{zlib.crc32(name.encode()):08x}"
