"""Which images train and which validate, and seeded splits for datasets that have none."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detector.data.clean import clean, refuse_errors
from detector.data.dataset import Dataset, shared_classes
from detector.data.duplicates import group_copies, signatures
from detector.data.folders import NotFound
from detector.errors import BadFile, UserError, abridge
from detector.records import Kind, Problem, Split, rows
from detector.schema import DataConfig

HOLDOUT = "holdout"
_KEY_BYTES = 1 << 14


class TrainingData(NamedTuple):
    train: Split  # cleaned
    val: Split  # as written
    train_name: str
    val_name: str
    train_keys: list[str]  # see image_keys
    val_keys: list[str]
    problems: list[Problem]

    def fingerprint(self) -> str:
        """Changes with any image or label, and not with the dataset's place."""
        return digest((self.train.names, self.train_keys, self.val_keys), self.train, self.val)


def digest(keys: object, *splits: Split) -> str:
    """Of plain data that tells the images apart, and of the splits' boxes."""
    columns = (column for split in splits for column in split.boxes[:4])  # image, corners, class and kind
    return hashlib.sha256(ascii(keys).encode() + b"".join(column.tobytes() for column in columns)).hexdigest()


def choose_splits(dataset: Dataset, config: DataConfig) -> tuple[str, str]:
    """The names of the training and validation splits. The second may be HOLDOUT."""
    train = config.train or dataset.train_name
    if train is None:
        raise BadFile(dataset.path, f"has no training split among {abridge(dataset.names)}. Name one with data.train=.")
    usual = "test" if train == "trainval" and dataset.val_name and "test" in dataset.names else dataset.val_name
    return train, config.val or (usual if usual and usual != train else HOLDOUT)


def training_data(dataset: Dataset, config: DataConfig, seed: int) -> TrainingData:
    """Load and check both splits, refusing whatever would make training meaningless."""
    train_name, val_name = choose_splits(dataset, config)
    splits = {train_name: dataset.split(train_name)}
    if val_name != HOLDOUT:
        try:
            splits[val_name] = dataset.split(val_name)
        except NotFound as error:
            error.add_note(f"To validate on a seeded part of the training images, add data.val={HOLDOUT}.")
            raise
    errors = [error for split in splits.values() for error in split.errors]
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
        subject = f"{dataset.path}, read as {dataset.layout.name}: the split '{name}'"
        _refuse_meaningless(split, cleaned if split is train else val, subject)
    skipped = [error._replace(kind=f"{error.kind}, left out") for error in errors]
    warnings = [problem for problem in (*cleaned.problems, *val.problems) if problem.severity == "warning"]
    keys = image_keys(train), image_keys(val)
    for file in val.images.file[np.isin(keys[1], keys[0])].tolist():
        warnings.append(Problem("warning", "validation image that is a copy of a training one", file))
    return TrainingData(cleaned, val, train_name, val_name, *keys, skipped + warnings)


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
        raise UserError(f"{len(files)} images of {len(leaders)} distinct pictures cannot fill {len(ratios)} splits.")
    shuffled = np.random.default_rng(seed).permutation(len(leaders))
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]  # small groups come last, to even the parts out
    wanted, filled = np.array(ratios) / sum(ratios) * len(files), np.zeros(len(ratios))
    part = np.zeros(len(leaders), np.int64)
    for index in order:
        part[index] = np.lexsort((-wanted, filled / wanted))[0]
        filled[part[index]] += sizes[index]
    return part[member_of]


def image_keys(split: Split) -> list[str]:
    """Keys that pick out the same images after the dataset has moved, and not those of another dataset."""

    def key(file: str) -> str:
        if not os.path.isfile(file):
            return ""
        with open(file, "rb", buffering=0) as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(size - _KEY_BYTES, 0) // 2)
            return f"{os.path.basename(file)} {size}-{zlib.crc32(stream.read(_KEY_BYTES)):08x}"

    return list(map(key, split.images.file.tolist()))


def short_keys(keys: Sequence[str]) -> list[int]:
    return [int.from_bytes(hashlib.blake2b(os.fsencode(key), digest_size=6).digest()) for key in keys]


def scoring_split(
    dataset: Dataset, name: str | None, validated_on: str = "", held_out: Sequence[str] = ()
) -> tuple[str, Split]:
    """The split to score and its name. `validated_on` and `held_out` are a checkpoint's record of its training."""
    if name and (name in dataset.names or name not in ("val", HOLDOUT)):
        return name, dataset.split(name)
    if validated_on == HOLDOUT:
        pool = dataset.everything()
        split = pool.take(np.isin(image_keys(pool), held_out))
        if 0 < len(split) < len(held_out):
            split.problems.append(Problem("warning", "some held-out images are gone or changed", str(dataset.path)))
        if len(split):
            return HOLDOUT, split
    if name == HOLDOUT:
        raise BadFile(dataset.path, "has no images that this checkpoint held out")
    remembered = validated_on in dataset.names and len(dataset.split(validated_on).boxes.image)
    default = validated_on if remembered else dataset.val_name
    return (default, dataset.split(default)) if default else ("all", dataset.everything())
