"""KITTI's 2D objects: `label_2` and `image_2`, with optional lists in `ImageSets`."""

import os
from functools import partial
from pathlib import Path

from detector.data.cache import cached
from detector.data.folders import SPLIT_NAMES, UNSPLIT, by_stem, subfolder
from detector.data.formats.text import check_label_size, read_ids, read_rows, to_numbers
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
    lists: dict[str, str | None] = {
        SPLIT_NAMES.get(name.lower(), name): file
        for name, file in (by_stem(sets, {".txt"}) if sets else {}).items()
        if name != "test"  # it numbers the unlabelled frames of `testing`, with the same ids
    }
    return Layout("kitti", {name: partial(_load, labels, file) for name, file in (lists or {UNSPLIT: None}).items()})


def kitti_name(written: str) -> str:
    return _NAMES.get(written.lower(), written)


def _load(label_folder: Path, listing: str | None) -> Split:
    image_folder = subfolder(label_folder.parent, "image_2") or label_folder.parent / "image_2"
    labels, images = by_stem(label_folder, {".txt"}), by_stem(image_folder, SUFFIXES)
    records = [
        Record(
            images.get(id) or os.path.join(image_folder, f"{id}.png"),
            id,
            labels.get(id) or os.path.join(label_folder, f"{id}.txt"),
        )
        for id in (read_ids(listing) if listing else labels)
    ]
    sources = [record.label_file for record in records]
    return cached(f"kitti {label_folder} {listing}", sources, lambda: build_split(map(_parse, records)))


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
