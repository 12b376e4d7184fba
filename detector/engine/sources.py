"""What `predict` reads: images, folders, globs, video files and cameras."""

import glob
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from detector.data.folders import list_files
from detector.data.images import MAX_PIXELS, SUFFIXES
from detector.errors import BadFile
from detector.files import PathLike

T = TypeVar("T")

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})
_DEFAULT_FPS = 30.0


class Source(NamedTuple):
    place: str | int  # a file, or a camera's number
    name: str  # the file's name, with its folders if another source has the same one

    @property
    def is_video(self) -> bool:
        return isinstance(self.place, int) or Path(self.place).suffix.lower() in VIDEO_SUFFIXES


def find_sources(given: Sequence[PathLike], skip: Path | None = None) -> list[Source]:
    """Files under the folder `skip`, where results go, are not picked up from folders and globs."""
    files, cameras, suffixes = [], [], SUFFIXES | VIDEO_SUFFIXES
    for text in map(str, given):
        if os.path.isfile(text):
            files.append(text)
        elif text.isdecimal() and not os.path.exists(text):
            cameras.append(Source(int(text), f"camera-{text}"))
        else:
            found = list_files(text, suffixes, recursive=True) or sorted(glob.glob(text, recursive=True))
            found = [file for file in found if Path(file).suffix.lower() in suffixes and not os.path.isdir(file)]
            if not found:
                raise BadFile(text, "holds no images or videos" if os.path.isdir(text) else "no such file or folder")
            if skip and not Path(text).resolve().is_relative_to(skip.resolve()):
                found = [file for file in found if not Path(file).resolve().is_relative_to(skip.resolve())]
            files += found
    if not files and not cameras:
        raise BadFile(skip or "", "holds all the pictures being read; choose another --out")
    files = list(dict.fromkeys(map(os.path.abspath, files)))
    uses = Counter(map(os.path.basename, files))
    repeated = [file for file in files if uses[os.path.basename(file)] > 1]
    root = os.path.commonpath([os.path.splitdrive(file)[1] for file in repeated] or [os.sep])
    shared = len(Path(root).parts)
    names = (Path(file).name if uses[Path(file).name] == 1 else "/".join(Path(file).parts[shared:]) for file in files)
    return [*map(Source, files, names), *cameras]


class Video:
    """A video file or a camera, as RGB frames."""

    def __init__(self, source: Source) -> None:
        self.place, self.capture = source.place, cv2.VideoCapture(source.place)
        if not self.capture.isOpened():
            raise BadFile(self.place, "no such camera" if isinstance(self.place, int) else "not a readable video")
        if self.capture.get(cv2.CAP_PROP_FRAME_WIDTH) * self.capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            raise BadFile(self.place, f"its frames have more than the limit of {MAX_PIXELS:,} pixels")
        self.fps = max(self.capture.get(cv2.CAP_PROP_FPS), 0) or _DEFAULT_FPS
        self.length = max(int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        count = 0
        try:
            while (frame := self.capture.read()[1]) is not None:
                count += 1
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        finally:
            self.capture.release()
        if count < max(0.9 * self.length - 1, 1):  # some containers only estimate their length
            raise BadFile(self.place, f"the video is damaged: it ends after {count} of {self.length} frames")


def ahead(items: Iterable[T]) -> Iterator[T]:
    """Produce the next two items in a thread while the caller works on the last."""
    iterator, end = iter(items), object()
    with ThreadPoolExecutor(1) as pool:
        waiting = deque(pool.submit(next, iterator, end) for _ in range(2))
        while (item := waiting.popleft().result()) is not end:
            waiting.append(pool.submit(next, iterator, end))
            yield item  # type: ignore[misc]
