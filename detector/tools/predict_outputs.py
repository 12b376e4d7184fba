"""The JSON file of `predict`, and where its other files go."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from detector.data.folders import IMAGE_FOLDERS, subfolder
from detector.data.images import SUFFIXES
from detector.engine.result import NamedDetections
from detector.engine.sources import Source
from detector.errors import BadFile
from detector.files import free_name, replacing

_PICTURE_SUFFIXES = SUFFIXES - {".jfif", ".pgm", ".avif"}  # that OpenCV can write
_VIDEO_SUFFIXES = frozenset({".mp4", ".mov"})  # that browsers play


@contextmanager
def writing_json(path: Path) -> Iterator[Callable[[NamedDetections], None]]:
    """Yield a function that adds a result to the list. After Ctrl-C too, the file is a whole list."""
    separator, interrupt = "\n", None

    def add(result: NamedDetections) -> None:
        nonlocal separator
        where = {"image": result.source} if result.frame is None else {"image": result.source, "frame": result.frame}
        if len(result):
            file.write(separator + ",\n".join(json.dumps(where | entry) for entry in result))
            separator = ",\n"

    with replacing(path) as scratch, open(scratch, "w", encoding="utf-8", newline="\n") as file:
        file.write("[")
        try:
            yield add
        except KeyboardInterrupt as error:
            interrupt = error
        file.write("\n]\n")
    if interrupt:
        raise interrupt


def refuse_writing_among(out: Path, files: Sequence[str]) -> None:
    """Keep results apart from the pictures that are read, and from any that a training run would read."""
    place = out.resolve()
    if place in {Path(file).parent.resolve() for file in files}:
        raise BadFile(out, "holds the pictures being read; choose another --out")
    for folder in (place, *place.parents):
        if folder.name.lower() in IMAGE_FOLDERS and subfolder(folder.parent, "labels", "annotations"):
            raise BadFile(out, f"lies in the dataset's folder {folder}. Choose an --out outside it.")


def drawing_paths(out: Path, sources: Sequence[Source], overwrite: bool) -> dict[Source, Path]:
    """Each source's name under `out`. A name that is taken gets a number."""
    paths, taken = {}, set()

    def is_taken(name: str) -> bool:
        return name.casefold() in taken or (os.path.lexists(out / name) and not overwrite)

    # Videos that change their extension come last, so that clip.avi doesn't take the name of clip.mp4.
    for source in sorted(sources, key=lambda each: each.is_video and not _keeps_extension(each)):
        writable, otherwise = (_VIDEO_SUFFIXES, ".mp4") if source.is_video else (_PICTURE_SUFFIXES, ".jpg")
        stem, suffix = os.path.splitext(source.name)
        name = free_name(stem, suffix if suffix.lower() in writable else otherwise, is_taken)
        paths[source] = out / name
        taken.add(name.casefold())
    return paths


def mot_paths(out: Path, sources: Sequence[Source]) -> dict[Source, Path]:
    """One for each video, and one for each run of pictures from the same folder. A name that is taken gets a number."""
    paths, taken = dict[Source, Path](), set[str]()
    ordered = sorted(sources, key=lambda source: source.is_video)
    for place, group in groupby(ordered, lambda own: own if own.is_video else Path(str(own.place)).parent):
        stem = Path(place.name).stem if isinstance(place, Source) else place.name
        name = free_name(stem, ".txt", lambda own: own.casefold() in taken)
        paths |= dict.fromkeys(group, out / name)
        taken.add(name.casefold())
    return paths


def _keeps_extension(video: Source) -> bool:
    return Path(video.name).suffix.lower() in _VIDEO_SUFFIXES
