"""Indexed splits, kept in the user's cache folder and used only while every file behind them is unchanged."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from detector.files import cache_folder, replacing
from detector.records import Boxes, Images, Problem, Split

MIN_IMAGES = 500  # a smaller split is indexed in a blink


def cached(identity: str, sources: Sequence[str], build: Callable[[], Split], settings: object = None) -> Split:
    """`build()`, or its earlier result if `settings`, the `sources` and the split's images are as they were."""
    path = cache_folder() / f"{hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]}.npz"
    readers = sorted(map(str, Path(__file__).parent.rglob("*.py")))
    stamp = stamp_files([*sources, *readers]) + hashlib.sha256(ascii(settings).encode()).hexdigest()
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as saved:
        sources_then, images_then, classes, problems = json.loads(saved["notes"].tobytes())
        if sources_then == stamp and images_then == stamp_files(saved["images.file"].tolist()):
            images = Images(*(saved[f"images.{name}"] for name in Images._fields))
            boxes = Boxes(*(saved[f"boxes.{name}"] for name in Boxes._fields))
            return Split(classes, images, boxes, [Problem(*problem) for problem in problems])
    split = build()
    # What mends an error, such as a folder of images arriving, may be nothing that the stamps cover.
    if len(split) >= MIN_IMAGES and not split.errors:
        notes = json.dumps([stamp, stamp_files(split.images.file.tolist()), split.classes, split.problems]).encode()
        columns = {f"images.{name}": column for name, column in split.images._asdict().items()}
        columns |= {f"boxes.{name}": column for name, column in split.boxes._asdict().items()}
        with suppress(OSError), replacing(path) as scratch:  # a read-only home only makes the next start slower
            np.savez(scratch, notes=np.frombuffer(notes, np.uint8), **columns)
    return split


def stamp_files(files: Iterable[str]) -> str:
    """A digest of names, sizes and times. The change time catches an edit that kept the modification time."""
    digest = hashlib.sha256()
    for file in files:
        try:
            status = os.stat(file)
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except OSError:
            state = "missing"
        digest.update(f"{file} {state}\n".encode(errors="surrogateescape"))
    return digest.hexdigest()
