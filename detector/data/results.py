"""Reading anyone's detections: COCO results, VOC devkit files, KITTI folders and YOLO text."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detector.data.folders import list_files, name_key, stem, subfolder
from detector.data.formats.kitti import KITTI_NAMES
from detector.data.formats.sniff import is_names_file, names_files
from detector.data.formats.text import describe, read_rows, to_numbers
from detector.data.formats.yolo_names import names_among
from detector.data.formats.yolo_rows import parse_row
from detector.data.index import numbered
from detector.errors import BadFile, suggest
from detector.files import PathLike, paused_collection, read_bytes, read_json
from detector.records import Detections, Images, Split, stack

Row = tuple[int, int, float, float, float, float, float]  # image, class, score, xyxy

_DEVKIT_PREFIX = re.compile(r"(comp\d+_(.*_)?)?det_[a-z]+_")
_PIECE_BYTES = 1 << 18


def read_detections(path: PathLike, split: Split, layout: str = "coco") -> Detections:
    """`layout` is the dataset's. YOLO text may rely on a YOLO dataset's own ids, or on a COCO dataset's order."""
    path = Path(path)
    if not path.exists():
        raise BadFile(path, "no such file or folder")
    with paused_collection():
        if path.is_file() and path.suffix.lower() != ".txt":
            return _read_coco(path, split)
        return _TextReader(path, split, layout).read()


class _ImageLookup(dict[Any, int]):
    """Images by the dataset's own id, or else by a file's name or stem, or the number that the stem spells."""

    def __init__(self, images: Images) -> None:
        files, ids = images.file.tolist(), images.id.tolist()
        numbers = [int(id) if isinstance(id, str) and id.isdecimal() else id for id in ids]
        found: dict[Any, int | None] = {}
        for keys in (list(map(os.path.basename, files)), list(map(stem, files)), numbers, list(map(str, ids)), ids):
            uses = Counter(keys)
            found |= {key: index if uses[key] == 1 else None for index, key in enumerate(keys)}
        self.names = found.keys()
        self.update((key, index) for key, index in found.items() if index is not None)

    def __missing__(self, key: Any) -> int:
        if isinstance(key, str) and name_key(key) in self:
            return self[name_key(key)]
        raise ValueError(f"{'more than one' if key in self.names else 'no'} image of the split is called {key!r}")


class _Entry(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float


def _read_coco(path: Path, split: Split) -> Detections:
    images = _ImageLookup(split.images)
    classes = {key: index for index, id in enumerate(split.classes.values()) for key in (id, str(id))}
    try:
        return stack([_decode(piece, images, classes) for piece in _pieces(read_bytes(path))])
    except (msgspec.DecodeError, KeyError, ValueError, RecursionError):
        table = np.array([_checked(path, *item, images, classes) for item in enumerate(_entries(path))]).reshape(-1, 7)
        return _from_sizes(table[:, 0], table[:, 3:], table[:, 1], table[:, 2])


def _pieces(text: bytes) -> Iterator[bytes]:
    """A JSON list of objects as several short lists, so that millions of entries never exist at once.

    A cut that falls inside an entry leaves a piece that is not JSON, so it cannot go unnoticed.
    """
    start, opening = 0, b""
    while (cut := text.find(b"},", start + _PIECE_BYTES)) >= 0:
        yield opening + text[start:cut] + b"}]"
        start, opening = cut + 2, b"["
    yield opening + text[start:]


def _decode(text: bytes, images: Mapping[Any, int], classes: Mapping[Any, int]) -> Detections:
    """The quick way, for entries that are as the format says."""
    entries = msgspec.json.decode(text, type=list[_Entry])
    boxes = np.fromiter(chain.from_iterable([entry.bbox for entry in entries]), float).reshape(-1, 4)
    if (boxes[:, 2:] < 0).any():
        raise ValueError("a negative side")
    image = np.fromiter([images[entry.image_id] for entry in entries], np.int64)
    label = np.fromiter([classes[entry.category_id] for entry in entries], np.int64)
    return _from_sizes(image, boxes, label, np.fromiter([entry.score for entry in entries], float))


def _from_sizes(image: np.ndarray, boxes: np.ndarray, classes: np.ndarray, score: np.ndarray) -> Detections:
    x, y, width, height = boxes.T
    found = Detections.of(image, np.stack([x, y, x + width, y + height], 1), classes, score)
    return found._replace(box_area=width * height)


def _entries(path: Path) -> list[Any]:
    content = read_json(path)
    if not isinstance(entries := content.get("annotations") if isinstance(content, dict) else content, list):
        raise BadFile(path, "not COCO results: expected a list of {image_id, category_id, bbox, score}")
    return entries


def _checked(path: Path, index: int, entry: Any, images: Mapping[Any, int], classes: Mapping[Any, int]) -> list[float]:
    """The slow way to read an entry, which takes numbers in quotes and names what is wrong."""
    try:
        image, score, box = images[entry["image_id"]], float(entry["score"]), [*map(float, entry["bbox"])]
        if entry["category_id"] not in classes:
            raise ValueError(f"the dataset has no category_id {entry['category_id']!r}")
        if not math.isfinite(score):
            raise ValueError(f"its score is {score}")
        if len(box) != 4 or not math.isfinite(sum(box)) or min(box[2:]) < 0:
            raise ValueError("bbox must be finite [x, y, width, height], with no negative side")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise BadFile(path, f"entry {index}, {str(entry)[:160]}, {describe(error)}") from error
    return [image, classes[entry["category_id"]], score, *box]


class _TextReader:
    """One file for each image (KITTI, YOLO), or one for each class (VOC)."""

    def __init__(self, path: Path, split: Split, layout: str) -> None:
        self.split, self.images, self.classes = split, _ImageLookup(split.images), numbered(split.classes)
        folders = list(filter(None, (subfolder(path, "data", "labels"), path)))
        self.files = [str(path)] if path.is_file() else list_files(folders[0], {".txt"}) or list_files(path, {".txt"})
        if not self.files and any(folders[0].iterdir()):
            raise BadFile(path, "holds no .txt result files; for COCO results, give the JSON file itself")
        # YOLO's ids go by a list beside the results, or else by the dataset, unless its names are those ids.
        listed = next(filter(None, (names_among(names_files(folder), stock=True) for folder in folders)), None)
        named_by_id = all(name == str(id) for name, id in split.classes.items())
        self.yolo_names: dict[int, str] | None = dict(enumerate(split.names))
        if listed:
            self.yolo_names = listed.by_id
        elif named_by_id:
            self.yolo_names = None
        elif layout == "yolo":
            self.yolo_names = {id: name for name, id in split.classes.items()}
        self.knows_yolo_ids = listed or named_by_id or layout in ("yolo", "coco") or len(split.classes) < 2
        self.kitti_names = {_kitti_key(name): name for name in split.classes}

    def read(self) -> Detections:
        found = (read_rows(file, self._parser(stem(file))) for file in self.files if not is_names_file(file))
        table = np.array(list(filter(None, chain.from_iterable(found)))).reshape(-1, 7)
        return Detections.of(table[:, 0], table[:, 3:], table[:, 1], table[:, 2])

    def _parser(self, name: str) -> Callable[[list[str], int], Row | None]:
        class_name = _DEVKIT_PREFIX.sub("", name, count=1)
        if name not in self.images.names and (class_name != name or name in self.classes):
            return lambda fields, _: self._voc(class_name, fields)
        return lambda fields, _: (self._kitti if len(fields) == 16 else self._yolo)(self.images[name], fields)

    def _class(self, name: str) -> int:
        if name not in self.classes:
            raise ValueError(f"the dataset has no class '{name}'. {suggest(name, self.classes)}")
        return self.classes[name]

    def _voc(self, name: str, fields: list[str]) -> Row:
        if len(fields) < 6:
            raise ValueError(f"expected `image score x1 y1 x2 y2`, and found {len(fields)} values")
        score, x1, y1, x2, y2 = to_numbers(fields[-5:])
        return self.images[" ".join(fields[:-5])], self._class(name), score, x1 - 1, y1 - 1, x2, y2

    def _kitti(self, image: int, fields: list[str]) -> Row | None:
        x1, y1, x2, y2, score = to_numbers([*fields[4:8], fields[15]])
        name = fields[0] if fields[0] in self.classes else self.kitti_names.get(_kitti_key(fields[0]), fields[0])
        if name not in self.classes and name.lower() in KITTI_NAMES:
            return None  # one of KITTI's own classes, with no truth here
        return image, self._class(name), score, x1, y1, x2, y2

    def _yolo(self, image: int, fields: list[str]) -> Row:
        if len(fields) != 6:
            raise ValueError(f"expected YOLO's `class cx cy w h score` or KITTI's 16 values, and found {len(fields)}")
        if not self.knows_yolo_ids:
            raise ValueError("this dataset doesn't number its classes; name the ids, one a line, in classes.txt here")
        box, (score,) = parse_row(fields[:5], 0, self.yolo_names), to_numbers(fields[5:])
        width, height = self.split.images.size[image].tolist()
        if not width:
            raise ValueError(f"YOLO results need the size of {self.split.images.file[image]}, which cannot be read")
        return image, self._class(box.name), score, box.x1 * width, box.y1 * height, box.x2 * width, box.y2 * height


def _kitti_key(name: str) -> str:
    """KITTI's rows have no room for a space in a name, and its devkit ignores letter case."""
    return "_".join(name.casefold().split())
