"""PASCAL VOC: a devkit with one or several years, or folders of images with XML files."""

import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from detector.data.cache import cached
from detector.data.folders import (
    SPLIT_NAMES,
    UNSPLIT,
    by_stem,
    list_files,
    name_key,
    split_folders,
    stem,
    subfolder,
    subfolders,
)
from detector.data.formats.text import check_label_size, read_ids, to_numbers
from detector.data.images import SUFFIXES
from detector.data.index import Box, Layout, Record, build_split
from detector.files import BadFile, read_bytes
from detector.records import Kind, Problem, Split
from detector.registry import register

Part = tuple[Path, Path, str | None]  # the XML folder, the image folder, and a list of ids unless all are meant

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NOT_DIFFICULT = {"", "0", "0.0", "false", "no", "none", "unspecified"}
_DIFFICULT = {"1", "1.0", "true", "yes"}


@register("reader", "voc")
def read_voc(path: Path) -> Layout | None:
    devkit = subfolder(path, "vocdevkit") or path
    years = [folder for folder in subfolders(devkit) if re.match(r"VOC_?\d{4}", folder.name, re.IGNORECASE)]
    parts: dict[str, list[Part]] = defaultdict(list)
    for root in years or [devkit]:
        if folders := _find_folders(root):
            for name, listing in _find_lists(root).items():
                parts[name].append((*folders, listing))
    if not parts:
        parts = {
            name: [(*pair, None)] for name, folder in split_folders(path).items() if (pair := _find_folders(folder))
        }
    if not parts:
        return None
    several_years = len(years) > 1 and "trainval" in parts and "test" in parts
    if several_years:  # only 2007 published its test labels
        parts["test"] = [part for part in parts["test"] if "2007" in part[0].parent.name] or parts["test"]
    splits = {name: partial(_load, own) for name, own in parts.items()}
    return Layout("voc", splits, *(("trainval", "test") if several_years else ()))


def _find_folders(root: Path) -> tuple[Path, Path] | None:
    images = subfolder(root, "jpegimages", "images", "pngimages")
    for labels in (subfolder(root, "annotations"), subfolder(root, "labels"), images, root):
        if (
            labels
            and list_files(labels, {".xml"})
            and (labels != root or list_files(root, SUFFIXES) or not subfolders(root))
        ):
            return labels, images or root
    return None


def _find_lists(root: Path) -> dict[str, str | None]:
    sets = subfolder(root, "imagesets")
    lists = by_stem(subfolder(sets, "main") or sets, {".txt"}) if sets else {}
    per_class = re.compile(r".+_(train|val|trainval|test)")
    found: dict[str, str | None] = {
        SPLIT_NAMES.get(name.lower(), name): file for name, file in lists.items() if not per_class.fullmatch(name)
    }
    return found or {UNSPLIT: None}


def _load(parts: list[Part]) -> Split:
    records, problems = [], []
    for label_folder, image_folder, listing in parts:
        labels, images = by_stem(label_folder, {".xml"}), by_stem(image_folder, SUFFIXES)
        for id in read_ids(listing) if listing else labels:
            image = images.get(id) or os.path.join(image_folder, f"{id}.jpg")
            records.append(Record(image, id, labels.get(id) or os.path.join(label_folder, f"{id}.xml")))
        if not listing:
            problems += [Problem("warning", _UNLABELLED, file) for id, file in images.items() if id not in labels]

    def build() -> Split:
        parsed = [_parse(record) for record in records]
        used = {record.image for record in parsed}
        return build_split(parsed, problems=[problem for problem in problems if problem.file not in used])

    folders = [str(part[1]) for part in parts]
    return cached(f"voc {parts}", [*folders, *(record.label_file for record in records)], build)


_UNLABELLED = "image with no XML file, left out"


def _parse(record: Record) -> Record:
    file = record.label_file
    with record.catching():
        check_label_size(file)
        data = read_bytes(file)
        if not data.strip():
            return record
        if b"<!ENTITY" in data.replace(b"\0", b""):  # in UTF-16 too
            raise BadFile(file, "declares XML entities, which are not accepted")
        try:
            root = ElementTree.fromstring(data.lstrip())
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise BadFile(file, f"not valid XML: {error}", getattr(error, "position", (0,))[0]) from error
        if b"xmlns" in data.replace(b"\0", b""):
            for element in root.iter():
                element.tag = element.tag.rpartition("}")[2]
        if root.tag.lower() != "annotation":
            raise BadFile(file, f"not a VOC file: its root is <{root.tag}>, not <annotation>")
        _follow_filename(record, root)
        record.size = _declared_size(root)
        objects = list(root.iter("object"))  # a <part> is not an object
        record.boxes = [_box(record, *pair) for pair in zip(objects, _object_lines(data, len(objects)), strict=True)]
    return record


def _follow_filename(record: Record, root: ElementTree.Element) -> None:
    """<filename> often outlives a renaming, so it decides only when the XML file's own name does not."""
    named = name_key((root.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2])
    if named and not record.image.endswith(named):
        candidate = os.path.join(os.path.dirname(record.image), named)
        if os.path.isfile(candidate) and (stem(named) == record.id or not os.path.exists(record.image)):
            record.image = candidate


def _declared_size(root: ElementTree.Element) -> tuple[int, int] | None:
    size = root.find("size")
    try:
        width, height = (
            round(float(size.findtext(key) or "") if size is not None else 0) for key in ("width", "height")
        )
    except (ValueError, OverflowError):
        return None
    return (width, height) if 0 < width < 2**31 and 0 < height < 2**31 else None


def _object_lines(data: bytes, count: int) -> list[int]:
    lines, line = [], 1
    for before in data.split(b"<object")[:-1]:
        lines.append(line := line + before.count(b"\n"))
    return lines if len(lines) == count else [0] * count


def _box(record: Record, element: ElementTree.Element, line: int) -> Box:
    name, bounds = (element.findtext("name") or "").strip(), element.find("bndbox")
    if not name or bounds is None:
        raise BadFile(record.label_file, "an <object> needs a <name> and a <bndbox>", line)
    corners = [(bounds.findtext(key) or f"no <{key}>") for key in _CORNERS]
    x1, y1, x2, y2 = to_numbers(corners, record.label_file, line)
    difficult = (element.findtext("difficult") or "").strip().lower()
    if difficult not in _NOT_DIFFICULT and difficult not in _DIFFICULT:
        record.warn("unknown <difficult> value, read as not difficult", repr(difficult), line)
    kind = Kind.DIFFICULT if difficult in _DIFFICULT else Kind.OBJECT
    return Box(name_key(name), x1 - 1, y1 - 1, x2, y2, line, kind)  # VOC counts pixels from 1, inclusively
