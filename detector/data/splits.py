"""Which images train and which validate, and seeded splits for datasets that have none."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detector.data.clean import clean, refuse_errors
from detector.data.dataset import Dataset, shared_classes
from detector.data.duplicates import group_copies, signatures
from detector.errors import UserError
from detector.files import BadFile
from detector.records import Kind, Problem, Split, rows
from detector.schema import DataConfig

HOLDOUT = "holdout"


class TrainingData(NamedTuple):
    train: Split  # cleaned
    val: Split  # as written
    train_name: str
    val_name: str
    problems: list[Problem]


def choose_splits(dataset: Dataset, config: DataConfig) -> tuple[str, str]:
    """The names of the training and validation splits. The second may be HOLDOUT."""
    names = dataset.names
    val = config.val or dataset.layout.val or ("val" if "val" in names and len(names) > 1 else HOLDOUT)
    preferred = [config.train or dataset.layout.train, *(name for name in ("train", "trainval") if name in names)]
    train = next(filter(None, preferred), names[0] if len(names) == 1 else None)
    if train is None:
        raise BadFile(dataset.path, f"has no training split among {', '.join(names)}. Name one with data.train=NAME.")
    if not config.val and config.train == "trainval" and val == "val":
        val = "test" if "test" in names else HOLDOUT
    return train, val


def training_data(dataset: Dataset, config: DataConfig, seed: int) -> TrainingData:
    """Load and check both splits, refusing whatever would make training meaningless."""
    train_name, val_name = choose_splits(dataset, config)
    splits = {name: dataset.split(name) for name in (train_name, val_name) if name != HOLDOUT}
    errors = [problem for split in splits.values() for problem in split.problems if problem.severity == "error"]
    if not config.skip_broken:
        refuse_errors(errors, "To train without the images concerned, add data.skip_broken=true.")
    for name, split in splits.items():
        splits[name] = split.take(~np.isin(split.images.file, [error.image for error in errors])) if errors else split
        if not len(splits[name]):
            raise BadFile(dataset.path, f"the split '{name}' is empty: it has no usable image")
    classes = shared_classes(list(splits.values()))
    train = splits[train_name].with_classes(classes)
    if val_name == HOLDOUT:
        held_out = deal(train.images.file.tolist(), [1 - config.holdout, config.holdout], seed) == 1
        train, val = train.take(~held_out), train.take(held_out)
    else:
        val = splits[val_name].with_classes(classes)
        _refuse_shared_images(train, val, f"'{train_name}' and '{val_name}'")
    cleaned = clean(train)
    for name, split in ((train_name, train), (val_name, val)):
        _refuse_meaningless(split, cleaned if split is train else val, f"{dataset.path}: the split '{name}'")
    skipped = [error._replace(kind=f"{error.kind}, left out") for error in errors]
    warnings = [problem for problem in (*cleaned.problems, *val.problems) if problem.severity == "warning"]
    return TrainingData(cleaned, val, train_name, val_name, skipped + warnings)


def _refuse_shared_images(train: Split, val: Split, names: str) -> None:
    def identity(file: str) -> tuple[int, int] | str:
        status = os.stat(file)  # links and other spellings of a path lead to the same inode
        return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(file)

    trained_on = set(map(identity, train.images.file.tolist()))
    if shared := [file for file in val.images.file.tolist() if identity(file) in trained_on]:
        raise UserError(
            f"The splits {names} share {len(shared):,} images, such as {shared[0]}, so the score would mean nothing. "
            f"Name other splits with data.train= and data.val=, or add data.val={HOLDOUT} for a seeded one."
        )


def _refuse_meaningless(written: Split, usable: Split, subject: str) -> None:
    objects = rows(written.boxes, written.boxes.kind == Kind.OBJECT)
    if not len(objects.image):
        raise UserError(f"{subject} has no labels: no boxes were found for its {len(written):,} images.")
    example = written.images.label_file[objects.image[0]]
    if objects.xyxy.max() <= 1:
        raise UserError(f"{subject} has no coordinate above 1, though its format is in pixels. See {example}.")
    inside = (objects.xyxy[:, :2] < written.images.size[objects.image]).all(1)
    if inside.mean() < 0.5 or not (usable.boxes.kind == Kind.OBJECT).any():
        raise UserError(f"{subject} has mostly boxes that are empty or outside their images. See {example}.")


def deal(files: Sequence[str], ratios: Sequence[float], seed: int) -> np.ndarray:
    """(N,): the part that each image goes to, in these ratios, with copies of one picture kept together."""
    group = group_copies(files, signatures(files)[0])
    leaders, member_of, sizes = np.unique(group, return_inverse=True, return_counts=True)
    if len(leaders) < len(ratios):
        raise UserError(
            f"{len(files)} images of {len(leaders)} distinct pictures cannot be split into {len(ratios)} parts."
        )
    shuffled = np.random.default_rng(seed).permutation(len(leaders))
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]  # small groups come last, to even the parts out
    wanted, filled = np.array(ratios) / sum(ratios) * len(files), np.zeros(len(ratios))
    part = np.zeros(len(leaders), np.int64)
    for index in order:
        part[index] = np.lexsort((-wanted, filled / wanted))[0]
        filled[part[index]] += sizes[index]
    return part[member_of]


def image_keys(split: Split) -> list[str]:
    """Names that pick out the same images after the dataset has moved, and not those of another dataset."""
    return [f"{os.path.basename(file)} {os.path.getsize(file)}" for file in split.images.file.tolist()]


def scoring_split(
    dataset: Dataset, name: str | None, trained_with: str = "", held_out: Sequence[str] = ()
) -> tuple[str, Split]:
    """The split to score and its name. `trained_with` and `held_out` are a checkpoint's record of its validation."""
    if name in dataset.names or name not in (None, "val", HOLDOUT):
        assert name is not None
        return name, dataset.split(name)
    default = trained_with if trained_with in dataset.names else dataset.layout.val or "val"
    if trained_with == HOLDOUT:
        pool = dataset.everything()
        readable = np.array([os.path.isfile(file) for file in pool.images.file.tolist()], bool)
        keep = np.zeros(len(pool), bool)
        keep[readable] = np.isin(image_keys(pool.take(readable)), held_out)
        if keep.any():
            gone = Problem("warning", "held-out images that are gone or changed", str(dataset.path))
            split = pool.take(keep)
            return HOLDOUT, replace(split, problems=split.problems + [gone] * int(keep.sum() < len(held_out)))
    if name == HOLDOUT:
        raise BadFile(dataset.path, "has no images that this checkpoint held out")
    return (default, dataset.split(default)) if default in dataset.names else ("all", dataset.everything())
