"""Streaming sources through a predictor, into JSON and annotated pictures, in constant memory."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import cv2
import numpy as np
from tqdm import tqdm

from detector import log
from detector.data.images import SUFFIXES, encode_image, read_image
from detector.engine.predictor import Predictor, Result
from detector.engine.sources import Source, Video, ahead
from detector.errors import BadFile, UserError
from detector.files import replacing, write_bytes


class _Results:
    """Counts detections, and writes them to a JSON list as they come."""

    def __init__(self, file: TextIO | None) -> None:
        self.file, self.counts, self.frames = file, Counter[str](), 0

    def add(self, result: Result, **where: Any) -> None:
        if self.file and len(result):
            entries = ",\n".join(json.dumps(where | entry) for entry in result)
            self.file.write(f"{',' if self.counts else ''}\n{entries}")
        self.counts.update(result.names)
        self.frames += 1


@contextmanager
def _results(path: Path | None) -> Iterator[_Results]:
    """After Ctrl-C too, the file is a whole list of what was found so far."""
    if path is None:
        yield _Results(None)
        return
    interrupt = None
    with replacing(path) as scratch, open(scratch, "w", encoding="utf-8", newline="\n") as file:
        file.write("[")
        try:
            yield _Results(file)
        except KeyboardInterrupt as error:
            interrupt = error
        file.write("\n]\n")
    if interrupt:
        raise interrupt


def predict(predictor: Predictor, sources: Sequence[Source], json_file: Path | None, out: Path | None) -> None:
    """A broken source is reported and the rest go on; a UserError follows at the end."""
    folders = {Path(source.place).parent.resolve() for source in sources if isinstance(source.place, str)}
    if out and out.resolve() in folders:
        raise BadFile(out, "holds the pictures being read; choose another --out")
    failures, images = 0, [source for source in sources if not source.is_video]
    with _results(json_file) as results:
        for source, image in tqdm(ahead(map(_read, images)), "images", len(images), leave=False, disable=None):
            if isinstance(image, BadFile):
                log.error("%s", image)
                failures += 1
                continue
            results.add(result := predictor(image), image=source.name)
            if not (json_file or out):
                tqdm.write(f"{source.name}: {_tally(Counter(result.names))}")
            if out:
                path = _free_path(out, source.name, SUFFIXES - {".jfif", ".pgm", ".avif"}, ".jpg")
                write_bytes(path, encode_image(result.draw(image), path.suffix))
        for source in (source for source in sources if source.is_video):
            try:
                _predict_video(predictor, source, results, out)
            except BadFile as error:
                log.error("%s", error)
                failures += 1
    log.info("Found %s in %s pictures.", _tally(results.counts), f"{results.frames:,}")
    if failures:
        raise UserError(f"{failures} of {len(sources)} sources could not be read; the others were processed.")


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.most_common()) or "nothing"


def _read(source: Source) -> tuple[Source, np.ndarray | BadFile]:
    try:
        return source, read_image(str(source.place))
    except BadFile as error:
        return source, error


def _predict_video(predictor: Predictor, source: Source, results: _Results, out: Path | None) -> None:
    video, writer = Video(source), None
    with ExitStack() as stack:
        for index, frame in enumerate(tqdm(ahead(video), source.name, video.length or None, leave=False, disable=None)):
            results.add(result := predictor(frame), image=source.name, frame=index)
            if out and writer is None:
                path = _free_path(out, source.name, {".mp4", ".avi", ".mov", ".mkv"}, ".mp4")
                writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), video.fps, frame.shape[1::-1])
                stack.callback(writer.release)  # this writes the index, without which the video won't play
                if not writer.isOpened():
                    raise BadFile(path, "cannot be written")
            if writer:
                writer.write(cv2.cvtColor(result.draw(frame), cv2.COLOR_RGB2BGR))


def _free_path(out: Path, name: str, writable: set[str] | frozenset[str], otherwise: str) -> Path:
    """`out/name`, or with a number added, so that nothing is ever overwritten."""
    path = out / name
    path = path if path.suffix.lower() in writable else path.with_suffix(otherwise)
    path.parent.mkdir(parents=True, exist_ok=True)
    numbered = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in numbered if not candidate.exists())
