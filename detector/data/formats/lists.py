"""The `ImageSets` lists that VOC and KITTI divide their images by."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from detector.data.folders import SPLIT_NAMES, UNSPLIT, by_stem, list_files, name_key, name_splits, subfolder
from detector.data.images import SUFFIXES
from detector.data.index import Record
from detector.files import read_lines
from detector.records import Problem


class Part:
    """A folder of label files, a folder of images, and the lists that name some of them."""

    def __init__(self, labels: Path, images: Path, suffix: str, sets: Path | None = None) -> None:
        self.labels, self.images, self.suffix = labels, images, suffix
        found = by_stem(subfolder(sets, "main") or sets, {".txt"}) if sets else {}
        # `cat_train.txt` beside `train.txt` says which images hold a cat; it is no split.
        names = [name for name in found if not ("_" in name and name.rpartition("_")[2] in found.keys() & SPLIT_NAMES)]
        self.lists = name_splits([Path(found[name]) for name in names], names)

    @property
    def names(self) -> list[str]:
        return list(self.lists) or [UNSPLIT]

    def records(self, name: str) -> tuple[list[Record], list[Problem]]:
        """A split's records, not yet parsed, and the files that no split takes."""
        labels, images = _by_id(self.labels, {self.suffix}), _by_id(self.images, SUFFIXES)
        by_name = {id.rpartition("/")[2]: id for id in labels}
        listed = {
            key: [by_name.get(id, id) if id not in labels else id for id in _read_ids(file)]
            for key, file in self.lists.items()
        }
        ids = listed.get(name, labels)
        usual = ".jpg" if self.suffix == ".xml" else ".png"  # only to name an image that is missing
        image_files = [images.get(id) or f"{self.images / id}{usual}" for id in ids]
        label_files = [labels.get(id) or f"{self.labels / id}{self.suffix}" for id in ids]
        records = list(map(Record, image_files, ids, label_files))
        if name == "test" and 2 * len(labels.keys() & ids) < len(records):  # a challenge's test labels are withheld
            for record in records:
                record.label_file = ""
        if listed:
            return records, _unused("label file in no split's list, left out", labels, set().union(*listed.values()))
        return records, _unused("image with no label file, left out", images, labels)


def _by_id(folder: Path, suffixes: Iterable[str]) -> dict[str, str]:
    """Files at any depth, by their path within the folder less its suffix."""
    start = len(os.path.join(folder, ""))
    files = list_files(folder, set(suffixes), recursive=True)
    return {name_key(file[start : file.rindex(".")].replace(os.sep, "/")): file for file in files}


def _read_ids(file: Path) -> list[str]:
    """Each id once. A file's name or path stands for its stem."""
    parts = (os.path.splitext(line.replace("\\", "/")) for _, line in read_lines(file))
    ids = (stem.rpartition("/")[2] if suffix.lower() in SUFFIXES else stem + suffix for stem, suffix in parts)
    return list(dict.fromkeys(map(name_key, ids)))


def _unused(kind: str, files: Mapping[str, str], used: Iterable[str]) -> list[Problem]:
    return [Problem("warning", kind, files[id]) for id in sorted(files.keys() - used)]
