"""PASCAL VOC: a devkit with one or several years, or folders of images with XML files."""

import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from detector.data.cache import cached
from detector.data.folders import UNSPLIT, list_files, name_key, split_folders, stem, subfolder, subfolders
from detector.data.formats.lists import Part
from detector.data.formats.text import check_label_size, to_numbers
from detector.data.images import SUFFIXES
from detector.data.index import Box, Layout, Record, build_split
from detector.files import BadFile, read_bytes
from detector.records import Kind, Split
from detector.registry import register

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NOT_DIFFICULT = {"", "0", "0.0", "false", "no", "none", "unspecified"}
_DIFFICULT = {"1", "1.0", "true", "yes"}


@register("reader", "voc")
def read_voc(path: Path) -> Layout | None:
    devkit = subfolder(path, "vocdevkit") or path
    years = [folder for folder in subfolders(devkit) if re.match(r"VOC_?\d{4}", folder.name, re.IGNORECASE)]
    found: dict[str, list[tuple[Part, str]]] = defaultdict(list)
    for root in years or [devkit]:
        for name, part, own_name in _find_parts(root):
            found[name].append((part, own_name))
    several_years = len(years) > 1 and "trainval" in found and "test" in found
    if several_years:  # only 2007 published its test labels
        found["test"] = [own for own in found["test"] if "2007" in own[0].labels.parent.name] or found["test"]
    splits = {name: partial(_load, parts) for name, parts in found.items()}
    return Layout("voc", splits, *(("trainval", "test") if several_years else ())) if splits else None


def _find_parts(root: Path) -> list[tuple[str, Part, str]]:
    """Each split's name, with a part and that part's own name for it."""
    images = subfolder(root, "jpegimages", "images", "pngimages") or root
    for labels in filter(None, (subfolder(root, "annotations"), subfolder(root, "labels"), images)):
        if list_files(labels, {".xml"}) and (labels != root or list_files(root, SUFFIXES) or not subfolders(root)):
            part = Part(labels, images, ".xml", subfolder(root, "imagesets"))
            return [(name, part, name) for name in part.names]
        found = []
        for name, folder in split_folders(labels).items():
            if labels == root:  # each split is laid out like a dataset of its own
                found += [(name, part, own) for _, part, own in _find_parts(folder)[:1]]
            elif list_files(folder, {".xml"}):
                found.append((name, Part(folder, split_folders(images).get(name, images), ".xml"), UNSPLIT))
        if found:
            return found
    return []


def _load(parts: list[tuple[Part, str]]) -> Split:
    found = [part.records(name) for part, name in parts]
    records, unused = [record for own, _ in found for record in own], [problem for _, own in found for problem in own]

    def build() -> Split:
        used = {_parse(record).image for record in records}  # <filename> may have claimed an unused image
        return build_split(records, problems=[problem for problem in unused if problem.file not in used])

    identity = f"voc {[(part.labels, name) for part, name in parts]}"
    return cached(identity, [record.label_file for record in records], build, (unused, [own.image for own in records]))


def _parse(record: Record) -> Record:
    file = record.label_file
    with record.catching():
        check_label_size(file)
        data = read_bytes(file) if file else b""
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
        if os.path.isfile(candidate) and (stem(named) == stem(record.label_file) or not os.path.exists(record.image)):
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
