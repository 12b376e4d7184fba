"""KITTI's 2D objects: `label_2` and `image_2`, with optional lists in `ImageSets`."""

from functools import partial
from pathlib import Path

from detector.data.cache import cached
from detector.data.folders import list_files, stem, subfolder
from detector.data.formats.lists import Part
from detector.data.formats.text import check_label_size, read_rows, to_numbers
from detector.data.images import SUFFIXES
from detector.data.index import Box, Layout, Record, build_split
from detector.files import BadFile
from detector.records import Kind, Split
from detector.registry import register

KITTI_NAMES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
_NAMES = {name.lower(): name for name in KITTI_NAMES}  # the devkit compares names in any letter case


@register("reader", "kitti")
def read_kitti(path: Path) -> Layout | None:
    labels = path if path.name == "label_2" else subfolder(subfolder(path, "training") or path, "label_2")
    if labels is None:
        return None
    sets = subfolder(path, "imagesets") or subfolder(labels.parent, "imagesets")
    part = Part(labels, subfolder(labels.parent, "image_2") or labels.parent / "image_2", ".txt", sets)
    part.lists.pop("test", None)  # it numbers the unlabelled frames of `testing`, with the same ids
    splits = {name: partial(_load, part, name) for name in part.names}
    if testing := list_files(path / "testing" / "image_2", SUFFIXES):
        return Layout("kitti", splits | {"test": lambda: build_split(Record(file, stem(file), "") for file in testing)})
    return Layout("kitti", splits)


def kitti_name(written: str) -> str:
    return _NAMES.get(written.lower(), written)


def _load(part: Part, name: str) -> Split:
    records, unused = part.records(name)
    sources, settings = [record.label_file for record in records], (unused, [record.image for record in records])
    return cached(
        f"kitti {part.labels} {name}", sources, lambda: build_split(map(_parse, records), None, unused), settings
    )


def _parse(record: Record) -> Record:
    with record.catching():
        check_label_size(record.label_file)
        for line, (name, *fields) in read_rows(record.label_file):
            if len(fields) < 7:
                raise BadFile(record.label_file, "expected type, truncation, occlusion, alpha and four corners", line)
            truncation, occlusion, _, x1, y1, x2, y2 = to_numbers(fields[:7], record.label_file, line)
            kind = Kind.DONT_CARE if name.lower() == "dontcare" else Kind.OBJECT
            record.boxes.append(
                Box(kitti_name(name), x1, y1, x2, y2, line, kind, truncation=truncation, occlusion=occlusion)
            )
    return record
