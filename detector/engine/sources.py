"""What `predict` reads: images, folders, globs, video files, streams and cameras."""

import glob
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from detector.data.folders import list_files
from detector.data.images import SUFFIXES
from detector.errors import BadFile, UserError, abridge, suggest
from detector.files import PathLike, free_name

T = TypeVar("T")

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".flv", ".f4v", ".wmv", ".asf", ".ogv", ".mxf"}
    | {".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".m2v", ".vob", ".dv", ".dav"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m"}  # These are bare frames, with no times.
)
STREAM_SCHEMES = ("http", "https", "rtsp", "rtsps", "rtmp", "rtmps", "rtp", "tcp", "udp")
_URL = re.compile("[a-zA-Z][a-zA-Z0-9+]+://")


class Source(NamedTuple):
    place: str | int  # a file, a stream's URL, or a camera's number
    name: str  # the file's name, with its folders if another source has the same one; never a URL's secrets

    @property
    def is_stream(self) -> bool:
        return bool(_URL.match(str(self.place)))

    @property
    def is_file(self) -> bool:
        return isinstance(self.place, str) and not self.is_stream

    @property
    def is_video(self) -> bool:
        return not self.is_file or Path(str(self.place)).suffix.lower() in VIDEO_SUFFIXES


def holds_many(given: PathLike) -> bool:
    """Whether it names a folder, a glob, a video or a stream, and not one picture."""
    text = os.fspath(given)
    if os.path.exists(text):
        return os.path.isdir(text) or Path(text).suffix.lower() in VIDEO_SUFFIXES
    return bool(_URL.match(text)) or glob.escape(text) != text


def find_sources(given: Sequence[PathLike], skip: Sequence[Path] = ()) -> list[Source]:
    """Files under the folders `skip`, which hold results, are not picked up from a wider folder or a glob."""
    files, urls, cameras, suffixes = [], [], [], SUFFIXES | VIDEO_SUFFIXES
    for text in map(str, given):
        if _URL.match(text):
            urls.append(text)
        elif os.path.isfile(text):
            files.append(text)
        elif text.isdecimal() and not os.path.exists(text):
            cameras.append(Source(int(text), f"camera-{text}"))
        else:
            found = list_files(text, suffixes, recursive=True) or glob.glob(text, recursive=True)
            found = [file for file in found if Path(file).suffix.lower() in suffixes and not os.path.isdir(file)]
            if not found:
                raise BadFile(text, "holds no images or videos" if os.path.isdir(text) else "no such file or folder")
            results = {folder.resolve() for folder in skip if not Path(text).resolve().is_relative_to(folder.resolve())}
            files += sorted((file for file in found if results.isdisjoint(Path(file).resolve().parents)), key=by_number)
    if not files and not urls and not cameras:
        raise UserError(
            f"All the pictures found are where results go: {abridge(map(str, skip))}. Choose another --out."
        )
    files = list(dict.fromkeys(map(os.path.abspath, files)))
    uses = Counter(map(os.path.basename, files))
    repeated = [file for file in files if uses[os.path.basename(file)] > 1]
    root = os.path.commonpath([os.path.splitdrive(file)[1] for file in repeated] or [os.sep])
    shared = len(Path(root).parts)
    names = [Path(file).name if uses[Path(file).name] == 1 else "/".join(Path(file).parts[shared:]) for file in files]
    return [*map(Source, files, names), *_streams(dict.fromkeys(urls), set(names)), *cameras]


def by_number(file: str) -> list[str]:
    """Puts 2.jpg before 10.jpg, as a video's frames come."""
    return [*re.sub(r"\d+", lambda digits: digits[0].zfill(20), file).split(os.sep), file]


def _streams(urls: Iterable[str], taken: set[str]) -> Iterator[Source]:
    """A name that is taken gets a number."""
    for url in urls:
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        if scheme not in STREAM_SCHEMES:
            raise UserError(f"A source cannot start with {scheme}://. {suggest(scheme, STREAM_SCHEMES)}")
        name = free_name(*os.path.splitext(_stream_name(scheme, rest)), taken.__contains__)
        taken.add(name)
        yield Source(f"{scheme}://{rest}", name)


def _stream_name(scheme: str, rest: str) -> str:
    """A video file's name, or else the host and port. Any other part of a URL may be a password or a key."""
    authority = re.split("[/?#]", rest)[0]
    after = rest.removeprefix(authority)
    if "@" in after:  # A password may hold a slash, and then there is no telling where it ends.
        return "stream"
    file = unquote(re.split("[?#]", after)[0].rpartition("/")[2])
    is_plain = re.fullmatch(r"\w[\w .()-]{,150}", file)
    if scheme in ("http", "https") and is_plain and Path(file).suffix.lower() in VIDEO_SUFFIXES:
        return file
    host = authority.rpartition("@")[2]
    return "-".join(["stream", *re.findall(r"\w+", host)])


def ahead(items: Iterable[T]) -> Iterator[T]:
    """Produce the next two items in a thread while the caller works on the last."""
    iterator, end = iter(items), object()
    with ThreadPoolExecutor(1) as pool:
        waiting = deque(pool.submit(next, iterator, end) for _ in range(2))
        while (item := waiting.popleft().result()) is not end:
            waiting.append(pool.submit(next, iterator, end))
            yield item  # type: ignore[misc]
