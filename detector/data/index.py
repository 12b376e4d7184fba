"""What a reader returns, and how it becomes a `Split`: sizes from the images' headers, boxes in pixels."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from detector.data.images import UPRIGHT, Header, read_header, read_image
from detector.files import BadFile
from detector.records import ANY_CLASS, Boxes, Images, Kind, Problem, Split, areas

MAX_BOXES_PER_IMAGE = 10_000
BAD_IMAGE, BAD_SIZE, BAD_LABELS = "unreadable image", "unreadable image of unknown size", "unreadable labels"


class Box(NamedTuple):
    name: str
    x1: float
    y1: float
    x2: float
    y2: float
    line: int = 0
    kind: int = Kind.OBJECT
    box_area: float = math.nan
    area: float = math.nan
    truncation: float = math.nan
    occlusion: float = math.nan


@dataclass(slots=True)
class Record:
    """One image and its boxes."""

    image: str
    id: int | str
    label_file: str
    boxes: list[Box] = field(default_factory=list)
    size: tuple[int, int] | None = None  # the width and height that the labels declare
    relative: bool = False  # the coordinates are shares of the image's sides
    problems: list[Problem] = field(default_factory=list)

    def warn(self, kind: str, detail: str = "", line: int = 0) -> None:
        self.problems.append(Problem("warning", kind, self.label_file or self.image, line, detail, self.image))

    def fail(self, kind: str, error: BadFile) -> None:
        self.problems.append(Problem("error", kind, error.file, error.line, error.cause, self.image))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Note a bad label file and go on, so that one pass finds them all."""
        try:
            yield
        except BadFile as error:
            self.fail(BAD_LABELS, error)


class Layout(NamedTuple):
    """What a reader found: a function that loads each split, by name."""

    name: str
    splits: Mapping[str, Callable[[], Split]]
    train: str | None = None  # the splits to use when they are not `train` and `val`
    val: str | None = None


def numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def sorted_names(names: Iterable[str]) -> list[str]:
    """In alphabetical order, but with 2 before 10."""
    return sorted(set(names), key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def build_split(
    records: Iterable[Record], classes: Mapping[str, int] | None = None, problems: Iterable[Problem] = ()
) -> Split:
    """Join records into columns. `classes` holds the declared names and ids; without it, those that occur are used."""
    records = list(records)
    sizes = np.array([_measure(record) for record in records], np.int64).reshape(-1, 2)
    boxes = [box for record in records for box in record.boxes]
    numbers = np.fromiter(chain.from_iterable(box[1:] for box in boxes), float).reshape(-1, len(Box._fields) - 1)
    xyxy, (line, kind, box_area, area, truncation, occlusion) = numbers[:, :4], numbers[:, 4:].T.copy()
    image = np.repeat(np.arange(len(records)), [len(record.boxes) for record in records])
    relative = np.array([record.relative for record in records], bool)[:, None]
    xyxy = xyxy * np.tile(np.where(relative, sizes, 1), 2)[image]
    box_area = np.where(np.isnan(box_area), areas(xyxy), box_area)
    area = np.where(np.isnan(area), box_area, area)

    if classes is None:
        classes = numbered(sorted_names(box.name for box in boxes if box.kind != Kind.DONT_CARE))
    position = numbered(classes)
    labels = np.array([ANY_CLASS if box.kind == Kind.DONT_CARE else position[box.name] for box in boxes], np.int64)
    files, label_files = (
        np.array([getattr(record, key) for record in records], str) for key in ("image", "label_file")
    )
    return Split(
        dict(classes),
        Images(files, label_files, _ids(records), sizes),
        Boxes(image, xyxy, labels, kind.astype(np.uint8), box_area, area, truncation, occlusion, line.astype(np.int64)),
        [*problems, *(problem for record in records for problem in record.problems)],
    )


def _ids(records: list[Record]) -> np.ndarray:
    ids = [record.id for record in records]
    return np.array(ids, np.int64 if all(type(own) is int and abs(own) < 2**63 for own in ids) else str)


def _measure(record: Record) -> tuple[int, int]:
    """The image's upright size. Also settles any disagreement between the image and its labels."""
    if len(record.boxes) > MAX_BOXES_PER_IMAGE:
        cause = f"{len(record.boxes):,} boxes in one image is more than the limit of {MAX_BOXES_PER_IMAGE:,}"
        record.fail(BAD_LABELS, BadFile(record.label_file, cause))
        record.boxes = []
    try:
        header = read_header(record.image)
        if not header.complete:
            read_image(record.image)
    except BadFile as error:
        # Scoring detections needs no pixels, but labels in shares mean nothing without the size.
        record.fail(BAD_SIZE if record.relative else BAD_IMAGE, error)
        return record.size or (0, 0)
    size = header.width, header.height
    if record.size and record.size != size:
        _reconcile(record, record.size, header)
    return size


def _reconcile(record: Record, declared: tuple[int, int], header: Header) -> None:
    def fits(width: int, height: int) -> bool:
        return all(box.x2 <= 1.05 * width + 2 and box.y2 <= 1.05 * height + 2 for box in record.boxes)

    detail = f"it declares {declared[0]}×{declared[1]}, and the image is {header.width}×{header.height}"
    transpose, flip_x, flip_y = UPRIGHT.get(header.orientation, (0, 0, 0))
    if transpose and declared == (header.height, header.width) and fits(*declared):
        for index, box in enumerate(record.boxes):
            x1, x2 = (header.width - box.y2, header.width - box.y1) if flip_x else (box.y1, box.y2)
            y1, y2 = (header.height - box.x2, header.height - box.x1) if flip_y else (box.x1, box.x2)
            record.boxes[index] = box._replace(x1=x1, y1=y1, x2=x2, y2=y2)
        record.warn("labels drawn before EXIF rotation, turned with the image", detail)
    elif fits(*declared) and not fits(header.width, header.height):
        cause = f"{detail}, which its boxes don't fit; was the image resized after labelling?"
        record.fail(BAD_LABELS, BadFile(record.label_file, cause))
    else:
        record.warn("wrong declared size, the image's own is used", detail)
