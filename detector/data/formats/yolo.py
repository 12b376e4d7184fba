"""YOLO text labels, with or without a `data.yaml`: `images/train`, `train/images`, or list files."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from detector.data.cache import cached
from detector.data.folders import (
    SPLIT_NAMES,
    UNSPLIT,
    by_stem,
    divide,
    list_files,
    locate,
    split_folders,
    stem,
    subfolder,
)
from detector.data.formats.text import read_rows, to_numbers
from detector.data.images import SUFFIXES
from detector.data.index import Box, Layout, Record, build_split, distinct_names, numbered
from detector.errors import BadFile, abridge
from detector.files import PathLike, read_lines, read_yaml
from detector.records import Problem, Split
from detector.registry import register

YAML_SUFFIXES = {".yaml", ".yml"}
MAX_CLASSES = 100_000
_LARGEST_SHARE = 1.5  # beyond this a coordinate is in pixels, not a little outside
_NOT_LABELS = {"classes", "labels", "readme", *SPLIT_NAMES}


@register("reader", "yolo")
def read_yolo(path: Path) -> Layout | None:
    file = path if path.is_file() else _find_yaml(path)
    if file is None:
        names, (places, problems) = read_names(path, subfolder(path, "labels") or path), _find_splits(path)
        splits = {name: partial(_load, path, path, entries, names) for name, entries in places.items()}
        return Layout("yolo", splits, problems=problems) if splits else None
    if file.suffix.lower() not in YAML_SUFFIXES:
        return None
    content = read_yaml(file, as_text=True)
    listed = _yaml_splits(content)
    places, problems = (listed, []) if listed else _find_splits(file.parent)
    if not content or not places:
        raise BadFile(file, "names no `train` or `val` images" if content else "is empty")
    load = partial(_load, file, file.parent, names=_yaml_names(file, content), keypoints="kpt_shape" in content)
    return Layout("yolo", {name: partial(load, entries) for name, entries in places.items()}, problems=problems)


def _find_yaml(folder: Path) -> Path | None:
    files = list(map(Path, list_files(folder, YAML_SUFFIXES)))
    found = [file for file in files if file.stem == "data"]
    found = found or [file for file in files if {"names", "nc"} & read_yaml(file, as_text=True).keys()]
    if len(found) > 1:
        raise BadFile(folder, f"holds several dataset files; give one of: {', '.join(file.name for file in found)}")
    return found[0] if found else None


def read_names(*folders: Path) -> list[str] | None:
    """The class names in `classes.txt` or `*.names`."""
    for folder in folders:
        for file in (str(folder / "classes.txt"), *list_files(folder, {".names"})):
            if os.path.isfile(file):
                lines = read_lines(file, comment="# ")
                for number, line in lines:
                    if line.startswith("#"):  # a wrong guess would shift every later name
                        raise BadFile(file, "a class or a comment? List such names in data.yaml, in quotes", number)
                return _tidy([line for _, line in lines])
    return None


def _find_splits(root: Path) -> tuple[dict[str, list[str]], list[Problem]]:
    """Each split's folder or list, and what they leave out."""
    images = subfolder(root, "images")
    texts, pictures = by_stem(root, {".txt"}), by_stem(root, SUFFIXES)
    lists = {SPLIT_NAMES[name]: Path(file) for name, file in texts.items() if name in SPLIT_NAMES.keys() - pictures}
    beside = {name: subfolder(folder, "images") or folder for name, folder in split_folders(root).items()}
    if (images or pictures) and "val" not in beside:  # a flat dataset, with a stray folder such as `test_videos`
        beside = {}
    within, left_out = divide(images, SUFFIXES) if images and not lists else ({}, [])
    found = lists or within or beside
    if not found and (images or list_files(root, SUFFIXES)):
        found = {UNSPLIT: images or root}
    return {name: [str(path)] for name, path in found.items()}, left_out


def _yaml_splits(content: dict[str, Any]) -> dict[str, list[str]]:
    splits = {}
    for key, value in content.items():
        if key in SPLIT_NAMES and value not in ("", "null", "~", "None", []):
            entries = [str(entry).replace("\\", "/") for entry in (value if isinstance(value, list) else [value])]
            splits[SPLIT_NAMES[key]] = [os.path.join(str(content.get("path", "")), entry) for entry in entries]
    return splits


def _yaml_names(file: Path, content: dict[str, Any]) -> list[str] | None:
    names, count = content.get("names"), str(content.get("nc", ""))
    if count and not (count.isdecimal() and int(count) <= MAX_CLASSES):
        raise BadFile(file, f"`nc` must be a whole number up to {MAX_CLASSES:,}; got '{count}'")
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise BadFile(file, f"the keys of `names` must count from 0 with no gap; got {abridge(names)}")
        names = [names[str(index)] for index in range(len(names))]
    if not names:
        return read_names(file.parent) or (list(map(str, range(int(count)))) if count else None)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BadFile(file, "`names` must be a list of class names, or a mapping from ids to names")
    if count and int(count) != len(names):
        raise BadFile(file, f"`nc` is {count}, but `names` has {len(names)} entries")
    return _tidy(names)


def _tidy(names: list[str]) -> list[str]:
    return list(distinct_names(dict(enumerate(names))).values())


def _load(source: Path, root: Path, entries: list[str], names: list[str] | None, keypoints: bool = False) -> Split:
    places = [locate(entry, source, root) for entry in entries]
    found = (list_files(path, SUFFIXES, recursive=True) if path.is_dir() else _read_list(path, root) for path in places)
    images = list(dict.fromkeys(chain.from_iterable(found)))
    label_folders = {folder: _label_folder(folder) for folder in dict.fromkeys(map(os.path.dirname, images))}
    labels = {folder: by_stem(label_folders[folder], {".txt"}) for folder in label_folders}
    ids = list(map(stem, images))
    label_files = [labels[os.path.dirname(image)].get(id, "") for image, id in zip(images, ids, strict=True)]
    names = names or read_names(*label_folders.values())  # as labelImg saves it

    def build() -> Split:
        parse = partial(_parse, names, keypoints)
        records = (Record(*row, relative=True).read_labels(parse) for row in zip(images, ids, label_files, strict=True))
        split = build_split(records, numbered(names) if names else None, unused)
        return split if names else replace(split, classes={name: int(name) for name in split.classes})

    unused = _unused_labels(filter(Path.is_dir, places), set(label_files))
    return cached(f"yolo {source} {entries}", label_files, build, (names, keypoints, unused, images))


def _unused_labels(image_folders: Iterable[Path], used: set[str]) -> list[Problem]:
    files = (file for folder in image_folders for file in list_files(_label_folder(folder), {".txt"}, recursive=True))
    unused = (file for file in files if file not in used and stem(file).lower().split(".")[0] not in _NOT_LABELS)
    return [Problem("warning", "label file with no image, left out", file) for file in unused]


def _read_list(file: Path, root: Path) -> list[str]:
    @cache
    def folder(written: str) -> Path:
        beside = file.parent / written
        return Path(os.path.abspath(beside)) if beside.is_dir() else locate(written, file, root)

    parts = (line.replace("\\", "/").rpartition("/") for _, line in read_lines(file))
    return [os.path.join(folder(parent), name) for parent, _, name in parts]


def _label_folder(image_folder: PathLike) -> Path:
    """The same path with its last `images` changed to `labels`, or else the images' own folder."""
    parts = Path(image_folder).parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages") and (labels := subfolder(Path(*parts[:index]), "labels")):
            return labels.joinpath(*parts[index + 1 :])
    return subfolder(image_folder, "labels") or Path(image_folder)


def _parse(names: list[str] | None, keypoints: bool, record: Record) -> Iterable[Box]:
    if not record.label_file:
        record.warn("image with no label file, used as background")
        return []
    return read_rows(record.label_file, lambda row, line: parse_row(row[:5] if keypoints else row, line, names))


def parse_row(fields: list[str], line: int, names: list[str] | None) -> Box:
    """`class cx cy w h`, or `class x y x y ...` for a polygon, in shares of the image's sides."""
    id, *values = to_numbers(fields)
    if len(values) == 4:
        x, y, width, height = values
        x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        x1, y1, x2, y2 = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise ValueError(f"expected `class cx cy w h` or a polygon, and found {len(fields)} values")
    if max(values) > _LARGEST_SHARE:
        raise ValueError(f"{max(values):g} looks like pixels; YOLO coordinates are shares of the image, 0 to 1")
    count = len(names) if names else MAX_CLASSES
    if id != int(id) or not 0 <= id < count:
        raise ValueError(f"class id {id:g} is out of range: the ids are whole numbers from 0 to {count - 1}")
    return Box(names[int(id)] if names else str(int(id)), x1, y1, x2, y2, line)
