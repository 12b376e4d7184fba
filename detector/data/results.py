"""Detection files, anyone's in and ours out: COCO results, VOC devkit files, KITTI folders and YOLO text."""

import math
import os
import re
import struct
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.folders import list_files, name_key, stem, subfolder
from detector.data.formats.coco import describe
from detector.data.formats.kitti import KITTI_NAMES, kitti_name
from detector.data.formats.text import read_rows, to_numbers
from detector.data.formats.yolo import parse_row, read_names
from detector.data.index import numbered
from detector.errors import UserError, suggest
from detector.files import BadFile, PathLike, bulk_allocation, read_json, write_json
from detector.records import Detections, Split, rows

Row = tuple[int, int, float, float, float, float, float]  # image, class, score, xyxy

_DEVKIT_PREFIX = re.compile(r"(comp\d+_(.*_)?)?det_[a-z]+_")
_AMBIGUOUS = -1
_pack = struct.Struct("7d").pack


def read_detections(path: PathLike, split: Split, numbers_classes: bool = True) -> Detections:
    """`numbers_classes` says that the dataset itself puts its classes in an order, which YOLO text may rely on."""
    path = Path(path)
    if not path.exists():
        raise BadFile(path, "no such file or folder")
    with bulk_allocation():
        if path.is_file() and path.suffix.lower() != ".txt":
            return _read_coco(path, split)
        return _TextReader(path, split, numbers_classes).read()


def _image_lookup(split: Split) -> dict[Any, int]:
    """Images by the dataset's own id, or else by a file's name or stem, or the number that the stem spells."""
    files, ids = split.images.file.tolist(), split.images.id.tolist()
    stems = list(map(stem, files))
    lookup: dict[Any, int] = {}
    numbers = [int(own) if isinstance(own, str) and own.isdecimal() else own for own in ids]
    for keys in (list(map(os.path.basename, files)), stems, numbers, list(map(str, ids)), ids):
        uses = Counter(keys)
        lookup |= {key: index if uses[key] == 1 else _AMBIGUOUS for index, key in enumerate(keys)}
    return lookup


def _find_image(lookup: Mapping[Any, int], key: Any) -> int:
    index = lookup.get(name_key(key) if isinstance(key, str) else key)
    if index is None or index == _AMBIGUOUS:
        raise ValueError(f"{'no image' if index is None else 'more than one image'} of the split is called {key!r}")
    return index


def _read_coco(path: Path, split: Split) -> Detections:
    images = _image_lookup(split)
    known = {key: index for key, index in images.items() if index != _AMBIGUOUS}
    classes = {key: index for index, id in enumerate(split.classes.values()) for key in (id, str(id))}
    packed = bytearray()

    def take(entry: dict[str, Any]) -> dict[str, Any] | None:
        """Pack each entry as it is parsed, so that millions of dicts never exist at once."""
        try:
            packed.extend(
                _pack(known[entry["image_id"]], classes[entry["category_id"]], entry["score"], *entry["bbox"])
            )
        except (KeyError, TypeError, struct.error):
            return entry
        return None

    entries = read_json(path, take)
    entries = entries.get("annotations") if isinstance(entries, dict) else entries
    if not isinstance(entries, list):
        raise BadFile(path, "not COCO results: expected a list of {image_id, category_id, bbox, score}")
    table = np.frombuffer(packed).reshape(-1, 7)
    if len(table) != len(entries) or not np.isfinite(table).all() or (table[:, 5:] < 0).any():
        table = np.array([_checked(path, *own, images, classes) for own in enumerate(_entries(path))]).reshape(-1, 7)
    corner, size = table[:, 3:5], table[:, 5:]
    found = Detections.of(table[:, 0], np.concatenate([corner, corner + size], 1), table[:, 1], table[:, 2].copy())
    return found._replace(box_area=size[:, 0] * size[:, 1])


def _entries(path: Path) -> list[Any]:
    content = read_json(path)
    return content["annotations"] if isinstance(content, dict) else content


def _checked(path: Path, index: int, entry: Any, images: Mapping[Any, int], classes: Mapping[Any, int]) -> list[float]:
    """The slow way to read an entry, which takes numbers in quotes and names what is wrong."""
    try:
        image, score, box = _find_image(images, entry["image_id"]), float(entry["score"]), [*map(float, entry["bbox"])]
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

    def __init__(self, path: Path, split: Split, numbers_classes: bool) -> None:
        self.split, self.images, self.classes = split, _image_lookup(split), numbered(split.classes)
        folder = subfolder(path, "data", "labels") or path
        self.files = [str(path)] if path.is_file() else list_files(folder, {".txt"})
        if not self.files and any(folder.iterdir()):
            raise BadFile(path, "holds no .txt result files; for COCO results, give the JSON file itself")
        self.names, self.unnamed = read_names(folder, path), False
        if not self.names and not all(name == str(id) for name, id in split.classes.items()):
            self.names, self.unnamed = split.names, not numbers_classes and len(split.classes) > 1

    def read(self) -> Detections:
        found: list[Row] = []
        for file in self.files:
            name = stem(file)
            class_name = _DEVKIT_PREFIX.sub("", name, count=1)
            per_class = name not in self.images and (class_name != name or name in self.classes)
            for line, fields in read_rows(file) if name != "classes" else ():
                try:
                    found += (
                        self._voc(class_name, fields, file, line) if per_class else self._own(name, fields, file, line)
                    )
                except ValueError as error:
                    raise BadFile(file, str(error), line) from error
        table = np.array(found).reshape(-1, 7)
        return Detections.of(table[:, 0], table[:, 3:], table[:, 1], table[:, 2])

    def _class(self, name: str) -> int:
        if name not in self.classes:
            raise ValueError(f"the dataset has no class '{name}'. {suggest(name, self.classes)}")
        return self.classes[name]

    def _voc(self, name: str, fields: list[str], file: str, line: int) -> list[Row]:
        if len(fields) < 6:
            raise ValueError(f"expected `image score x1 y1 x2 y2`, and found {len(fields)} values")
        score, x1, y1, x2, y2 = to_numbers(fields[-5:], file, line)
        return [(_find_image(self.images, " ".join(fields[:-5])), self._class(name), score, x1 - 1, y1 - 1, x2, y2)]

    def _own(self, name: str, fields: list[str], file: str, line: int) -> list[Row]:
        image = _find_image(self.images, name)
        if len(fields) == 16:
            x1, y1, x2, y2, score = to_numbers([*fields[4:8], fields[15]], file, line)
            kind = fields[0] if fields[0] in self.classes else kitti_name(fields[0])
            if kind not in self.classes and kind in (*KITTI_NAMES, "DontCare"):
                return []  # one of KITTI's own classes, with no truth here
            spaced = kind.replace("_", " ")
            return [(image, self._class(spaced if spaced in self.classes else kind), score, x1, y1, x2, y2)]
        if len(fields) != 6:
            raise ValueError(f"expected YOLO's `class cx cy w h score` or KITTI's 16 values, and found {len(fields)}")
        if self.unnamed:
            raise ValueError("this dataset doesn't number its classes; name the ids, one a line, in classes.txt here")
        *numbers, score = to_numbers(fields, file, line)
        box, (width, height) = parse_row(numbers, self.names, file, line), self.split.images.size[image].tolist()
        if not width:
            raise ValueError(f"YOLO results need the size of {self.split.images.file[image]}, which cannot be read")
        return [(image, self._class(box.name), score, box.x1 * width, box.y1 * height, box.x2 * width, box.y2 * height)]


def write_detections(format: str, out: Path, split: Split, split_name: str, detections: Detections) -> Path:
    """Write results for submission, with the dataset's own ids. Returns the file or folder."""
    ids, stems = split.images.id.tolist(), list(map(stem, split.images.file.tolist()))
    keys = ids if format == "coco" else stems
    if repeated := [key for key, uses in Counter(keys).items() if uses > 1]:
        raise UserError(f"Several images are called {repeated[0]!r}, so a results file could not tell them apart.")

    def listed(own: Detections) -> zip:  # type: ignore[type-arg]
        return zip(own.image.tolist(), own.classes.tolist(), own.score.tolist(), own.xyxy.tolist(), strict=True)

    if format == "coco":
        categories = list(split.classes.values())
        entries = [
            {
                "image_id": ids[image],
                "category_id": categories[index],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": score,
            }
            for image, index, score, (x1, y1, x2, y2) in listed(detections)
        ]
        write_json(out / "detections.json", entries, indent=None)
        return out / "detections.json"
    files: dict[str, list[str]] = {}
    if format == "voc":
        for index, name in enumerate(split.classes):
            if re.search(r'[/\\:*?"<>|\x00-\x1f]', name):
                raise UserError(f"VOC results are named after their classes, and '{name}' cannot be a file's name.")
            own = listed(rows(detections, detections.classes == index))
            lines = [
                f"{stems[image]} {score!r} {x1 + 1:.3f} {y1 + 1:.3f} {x2:.3f} {y2:.3f}\n"
                for image, _, score, (x1, y1, x2, y2) in own
            ]
            files[f"comp3_det_{re.sub('[^a-z]', '', split_name.lower()) or 'val'}_{name}"] = lines
    else:
        files, names = {name: [] for name in stems}, ["_".join(name.split()) for name in split.classes]
        for image, index, score, box in listed(detections):
            corners = " ".join(f"{value:.3f}" for value in box)
            files[stems[image]].append(f"{names[index]} -1 -1 -10 {corners} -1 -1 -1 -1000 -1000 -1000 -10 {score!r}\n")
    folder = out / f"{format}_results"
    if folder.exists():  # files of an earlier split would be scored along with these
        raise BadFile(folder, "exists already; remove it, or choose another --out")
    folder.mkdir(parents=True)
    for name, lines in files.items():
        (folder / f"{name}.txt").write_text("".join(lines), encoding="utf-8")
    return folder
