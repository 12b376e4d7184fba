"""PASCAL VOC: a devkit with one or several years, or folders of images with XML files."""

import os
import re
from collections import defaultdict
from functools import partial
from itertools import accumulate
from pathlib import Path
from xml.etree import ElementTree

from detector.data.folders import UNSPLIT, list_files, name_key, split_folders, stem, subfolder, subfolders
from detector.data.formats.lists import Part, load_parts
from detector.data.formats.text import to_numbers
from detector.data.images import SUFFIXES
from detector.data.index import Box, Layout, Record, declared_size
from detector.errors import BadFile
from detector.files import read_bytes
from detector.records import Kind
from detector.registry import register

_DIFFICULT, _NOT_DIFFICULT = {"1", "1.0", "true", "yes"}, {"", "0", "0.0", "false", "no", "none", "unspecified"}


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
    splits = {name: partial(load_parts, parts, _parse) for name, parts in found.items()}
    return Layout("voc", splits, *(("trainval", "test") if several_years else ())) if splits else None


def _find_parts(root: Path) -> list[tuple[str, Part, str]]:
    """Each split's name, with a part and that part's own name for it."""
    images = subfolder(root, "jpegimages", "images", "pngimages") or root
    for labels in filter(None, (subfolder(root, "annotations"), subfolder(root, "labels"), images)):
        by_split = split_folders(labels)
        files = list_files(labels, {".xml"}, recursive=labels.name.lower() == "annotations" and not by_split)
        if files and (labels != root or list_files(root, SUFFIXES) or not subfolders(root)):
            part = Part(labels, images, ".xml", subfolder(root, "imagesets"))
            return [(name, part, name) for name in part.lists or [UNSPLIT]]
        found = []
        for name, folder in by_split.items():
            if labels == root:  # each split is laid out like a dataset of its own
                found += [(name, part, own) for _, part, own in _find_parts(folder)[:1]]
            elif list_files(folder, {".xml"}):
                found.append((name, Part(folder, split_folders(images).get(name, images), ".xml"), UNSPLIT))
        if found:
            return found
    return []


def _parse(record: Record) -> list[Box]:
    file = record.label_file
    data = read_bytes(file) if file else b""
    if not data.strip():
        return []
    if b"<!ENTITY" in data.replace(b"\0", b""):  # in UTF-16 too
        raise BadFile(file, "declares XML entities, which are not accepted")
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadFile(file, f"not valid XML: {error}", getattr(error, "position", (0,))[0]) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # without its namespace
    if root.tag.lower() != "annotation":
        raise BadFile(file, f"not a VOC file: its root is <{root.tag}>, not <annotation>")
    _follow_filename(record, root)
    record.size = declared_size(root.findtext("size/width"), root.findtext("size/height"))
    objects = list(root.iter("object"))  # a <part> is not an object
    # The parser keeps no line numbers, so they are counted in the text.
    lines = list(accumulate((before.count(b"\n") for before in data.split(b"<object")[:-1]), initial=1))[1:]
    return list(map(partial(_box, record), objects, lines if len(lines) == len(objects) else [0] * len(objects)))


def _follow_filename(record: Record, root: ElementTree.Element) -> None:
    """<filename> often outlives a renaming, so it decides only when the XML file's own name does not."""
    named = name_key((root.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2])
    if named and not record.image.endswith(named):
        candidate = os.path.join(os.path.dirname(record.image), named)
        if os.path.isfile(candidate) and (stem(named) == stem(record.label_file) or not os.path.exists(record.image)):
            record.image = candidate


def _box(record: Record, element: ElementTree.Element, line: int) -> Box:
    name, bounds = (element.findtext("name") or "").strip(), element.find("bndbox")
    if not name or bounds is None:
        raise BadFile(record.label_file, "an <object> needs a <name> and a <bndbox>", line)
    try:
        x1, y1, x2, y2 = to_numbers([bounds.findtext(key) or f"no <{key}>" for key in ("xmin", "ymin", "xmax", "ymax")])
    except ValueError as error:
        raise BadFile(record.label_file, str(error), line) from error
    difficult = (element.findtext("difficult") or "").strip().lower()
    if difficult not in _NOT_DIFFICULT and difficult not in _DIFFICULT:
        record.warn("unknown <difficult> value, read as not difficult", repr(difficult), line)
    kind = Kind.DIFFICULT if difficult in _DIFFICULT else Kind.OBJECT
    return Box(name_key(name), x1 - 1, y1 - 1, x2, y2, line, kind)  # VOC counts pixels from 1, inclusively
