"""`split`: seeded lists of images, written beside a dataset file that `--data` accepts."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from detector import log
from detector.data.clean import refuse_errors, summarise
from detector.data.dataset import DATASET_FILE, Dataset, refuse_writing_into
from detector.data.splits import deal
from detector.errors import BadFile, UserError
from detector.files import write_text


def split_dataset(data: Path, ratios: Sequence[float], out: Path, seed: int = 0) -> dict[str, int]:
    """Deal all of a dataset's images into train, val and perhaps test. Returns each one's size."""
    if len(ratios) not in (2, 3) or not all(math.isfinite(ratio) and ratio > 0 for ratio in ratios):
        raise UserError("--ratios takes two or three numbers above 0: train, val and, if you want one, test.")
    dataset, names = Dataset(data), ("train", "val", "test")[: len(ratios)]
    for name in (DATASET_FILE, *(f"{name}.txt" for name in names)):
        if (out / name).exists():
            raise BadFile(out / name, "exists already, and runs may depend on it. Choose another --out.")
    if out.resolve() == (dataset.path.parent if dataset.path.is_file() else dataset.path).resolve():
        raise BadFile(out, "is the dataset itself. Choose a folder of its own for the lists.")
    pool = dataset.everything()
    refuse_errors(pool.problems)
    for note in summarise(pool.problems):
        log.warning("%s", note)
    refuse_writing_into(out, [pool])
    part = deal(pool.images.file.tolist(), ratios, seed)
    for index, name in enumerate(names):
        files = pool.images.file[part == index].tolist()
        write_text(out / f"{name}.txt", "".join(f"{os.path.abspath(file)}\n" for file in files))
    content = {"sources": [str(dataset.path)], "lists": {name: f"{name}.txt" for name in names}}
    write_text(out / DATASET_FILE, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
    return {name: int((part == index).sum()) for index, name in enumerate(names)}
