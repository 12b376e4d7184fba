"""YOLO text labels, with or without a `data.yaml`: `images/train`, `train/images`, or list files."""

import os
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from detector.data.cache import cached
from detector.data.folders import (
    SPLIT_NAMES,
    UNSPLIT,
    by_stem,
    list_files,
    locate,
    name_key,
    split_folders,
    stem,
    subfolder,
)
from detector.data.formats.text import check_label_size, read_rows, to_numbers
from detector.data.images import SUFFIXES
from detector.data.index import Box, Layout, Record, build_split, numbered
from detector.errors import abridge
from detector.files import BadFile, read_lines, read_yaml
from detector.records import Problem, Split
from detector.registry import register

YAML_SUFFIXES = {".yaml", ".yml"}
MAX_CLASSES = 100_000
_LARGEST_SHARE = 1.5  # beyond this a coordinate is in pixels, not a little outside
_NOT_LABELS = {"classes", "labels", "readme", *SPLIT_NAMES}


@register("reader", "yolo")
def read_yolo(path: Path) -> Layout | None:
    if path.is_file():
        return _from_yaml(path) if path.suffix.lower() in YAML_SUFFIXES else None
    described = [Path(file) for file in list_files(path, YAML_SUFFIXES)]
    described = [file for file in described if file.stem == "data"] or [f for f in described if _describes_data(f)]
    if len(described) > 1:
        raise BadFile(path, f"holds several dataset files; give one of: {', '.join(file.name for file in described)}")
    if described:
        return _from_yaml(described[0])
    splits = _find_splits(path)
    names = read_names(path, subfolder(path, "labels") or path)
    return _layout(path, path, splits, names) if splits else None


def read_names(*folders: Path) -> list[str] | None:
    """The class names in `classes.txt` or `*.names`."""
    for folder in folders:
        for file in (str(folder / "classes.txt"), *list_files(folder, {".names"})):
            if os.path.isfile(file):
                return _distinct([line for _, line in read_lines(file)])
    return None


def _describes_data(file: Path) -> bool:
    return bool({"names", "nc"} & read_yaml(file, as_text=True).keys())


def _find_splits(root: Path) -> dict[str, list[str]]:
    images = subfolder(root, "images")
    texts, pictures = by_stem(root, {".txt"}), by_stem(root, SUFFIXES)
    lists = {SPLIT_NAMES[name]: Path(file) for name, file in texts.items() if name in SPLIT_NAMES.keys() - pictures}
    beside = {name: subfolder(folder, "images") or folder for name, folder in split_folders(root).items()}
    if (images or pictures) and "val" not in beside:  # a flat dataset, with a stray folder such as `test_videos`
        beside = {}
    found = lists or (split_folders(images) if images else {}) or beside
    if not found and (images or list_files(root, SUFFIXES)):
        found = {UNSPLIT: images or root}
    return {name: [str(path)] for name, path in found.items()}


def _from_yaml(file: Path) -> Layout:
    content = read_yaml(file, as_text=True)
    if not content:
        raise BadFile(file, "is empty")
    splits = {}
    for key, value in content.items():
        if key in SPLIT_NAMES and value not in ("", "null", "~", "None", []):
            entries = [str(entry).replace("\\", "/") for entry in (value if isinstance(value, list) else [value])]
            splits[SPLIT_NAMES[key]] = [os.path.join(str(content.get("path", "")), entry) for entry in entries]
    splits = splits or _find_splits(file.parent)
    if not splits:
        raise BadFile(file, "names no `train` or `val` images")
    return _layout(file, file.parent, splits, _yaml_names(file, content), keypoints="kpt_shape" in content)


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
    return _distinct(names)


def _distinct(names: list[str]) -> list[str]:
    names = [name_key(name.strip()) for name in names]
    uses = Counter(names)
    return [name if uses[name] == 1 and name else f"{name} ({id})".strip() for id, name in enumerate(names)]


def _layout(
    source: Path, root: Path, splits: dict[str, list[str]], names: list[str] | None, keypoints: bool = False
) -> Layout:
    return Layout("yolo", {name: partial(_load, source, root, own, names, keypoints) for name, own in splits.items()})


def _load(source: Path, root: Path, entries: list[str], names: list[str] | None, keypoints: bool) -> Split:
    images, whole_folders = [], []
    for path in (locate(entry, source, root) for entry in entries):
        images += list_files(path, SUFFIXES, recursive=True) if path.is_dir() else _read_list(path, root)
        whole_folders += [path] * path.is_dir()
    images = list(dict.fromkeys(images))
    labels_for = cache(lambda folder: by_stem(_label_folder(folder), {".txt"}))
    records = [
        Record(image, id, labels_for(os.path.dirname(image)).get(id, ""), relative=True)
        for image, id in zip(images, map(stem, images), strict=True)
    ]
    names = names or read_names(
        *map(_label_folder, dict.fromkeys(map(os.path.dirname, images)))
    )  # as labelImg saves it
    used = {record.label_file for record in records}
    every_label = [file for folder in whole_folders for file in list_files(_label_folder(str(folder)), {".txt"}, True)]
    unused = [file for file in every_label if file not in used and stem(file).lower().split(".")[0] not in _NOT_LABELS]

    def build() -> Split:
        problems = [Problem("warning", "label file with no image, left out", file) for file in unused]
        parsed = (_parse(record, names, keypoints) for record in records)
        split = build_split(parsed, numbered(names) if names else None, problems)
        return split if names else replace(split, classes={name: int(name) for name in split.classes})

    settings = names, keypoints, unused, images
    return cached(f"yolo {source} {entries}", [record.label_file for record in records], build, settings)


def _read_list(file: Path, root: Path) -> list[str]:
    @cache
    def folder(written: str) -> Path:
        beside = file.parent / written
        return Path(os.path.abspath(beside)) if beside.is_dir() else locate(written, file, root)

    parts = (line.replace("\\", "/").rpartition("/") for _, line in read_lines(file))
    return [os.path.join(folder(parent), name) for parent, _, name in parts]


def _label_folder(image_folder: str) -> Path:
    """The same path with its last `images` changed to `labels`, or else the images' own folder."""
    parts = Path(image_folder).parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages") and (labels := subfolder(Path(*parts[:index]), "labels")):
            return labels.joinpath(*parts[index + 1 :])
    return subfolder(image_folder, "labels") or Path(image_folder)


def _parse(record: Record, names: list[str] | None, keypoints: bool) -> Record:
    if not record.label_file:
        record.warn("image with no label file, used as background")
        return record
    with record.catching():
        check_label_size(record.label_file)
        for line, fields in read_rows(record.label_file):
            numbers = to_numbers(fields[:5] if keypoints else fields, record.label_file, line)
            record.boxes.append(parse_row(numbers, names, record.label_file, line))
    return record


def parse_row(numbers: list[float], names: list[str] | None, file: str, line: int) -> Box:
    """`class cx cy w h`, or `class x y x y ...` for a polygon, in shares of the image's sides."""
    id, *values = numbers
    if len(values) == 4:
        x, y, width, height = values
        x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        x1, y1, x2, y2 = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise BadFile(file, f"expected `class cx cy w h` or a polygon, and found {len(numbers)} values", line)
    if max(values) > _LARGEST_SHARE:
        raise BadFile(
            file, f"{max(values):g} looks like pixels; YOLO coordinates are shares of the image, 0 to 1", line
        )
    count = len(names) if names else MAX_CLASSES
    if id != int(id) or not 0 <= id < count:
        raise BadFile(file, f"class id {id:g} is out of range: the ids are whole numbers from 0 to {count - 1}", line)
    return Box(names[int(id)] if names else str(int(id)), x1, y1, x2, y2, line)
