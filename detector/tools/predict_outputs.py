"""The JSON file of `predict`, and the names of the files that it draws."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from detector.data.images import SUFFIXES
from detector.engine.result import NamedDetections
from detector.engine.sources import Source
from detector.files import replacing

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


def drawing_paths(out: Path, sources: Sequence[Source], overwrite: bool) -> dict[Source, Path]:
    """Each source's name under `out`. A name that is taken gets a number."""
    paths, taken = {}, set()
    # Videos that change their extension come last, so that clip.avi doesn't take the name of clip.mp4.
    for source in sorted(sources, key=lambda each: each.is_video and not _keeps_extension(each)):
        writable, otherwise = (_VIDEO_SUFFIXES, ".mp4") if source.is_video else (_PICTURE_SUFFIXES, ".jpg")
        path = first = out / source.name
        if path.suffix.lower() not in writable:
            path = first = path.with_suffix(otherwise)
        number = 1
        while str(path).casefold() in taken or (os.path.lexists(path) and not overwrite):
            number += 1
            path = first.with_stem(f"{first.stem}-{number}")
        paths[source] = path
        taken.add(str(path).casefold())
    return paths


def _keeps_extension(video: Source) -> bool:
    return Path(video.name).suffix.lower() in _VIDEO_SUFFIXES
