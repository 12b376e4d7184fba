"""What VOC and KITTI share: a label file for each image, and `ImageSets` lists that divide them."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

from detector.data.cache import cached
from detector.data.folders import SPLIT_NAMES, by_stem, list_files, name_key, name_splits, subfolder
from detector.data.images import SUFFIXES
from detector.data.index import Box, Record, build_split
from detector.errors import BadFile, abridge
from detector.files import read_lines
from detector.records import Problem, Split


class Part:
    """A folder of label files, a folder of images, and the lists that name some of them."""

    def __init__(self, labels: Path, images: Path, suffix: str, sets: Path | None = None) -> None:
        self.labels, self.images, self.suffix = labels, images, suffix
        found = by_stem(subfolder(sets, "main") or sets, {".txt"}) if sets else {}
        # `cat_train.txt` beside `train.txt` says which images hold a cat; it is no split.
        names = [name for name in found if not ("_" in name and name.rpartition("_")[2] in found.keys() & SPLIT_NAMES)]
        self.lists = name_splits([Path(found[name]) for name in names], names)

    @cached_property
    def _contents(self) -> tuple[dict[str, str], dict[str, str], dict[str, list[str]]]:
        """The label files and the images by id, and each list's ids."""
        labels, namesakes = _by_id(self.labels, {self.suffix}), defaultdict(list)
        for id in labels:
            namesakes[id.rpartition("/")[2]].append(id)
        listed = {name: list(dict.fromkeys(_read_ids(file, namesakes))) for name, file in self.lists.items()}
        return labels, _by_id(self.images, SUFFIXES), listed

    def records(self, name: str) -> tuple[list[Record], list[Problem]]:
        """A split's records, not yet parsed, and the files that no split takes."""
        labels, images, listed = self._contents
        ids = listed.get(name, list(labels))
        usual = ".jpg" if self.suffix == ".xml" else ".png"  # only to name an image that is missing
        image_files = [images.get(id) or f"{self.images / id}{usual}" for id in ids]
        label_files = [labels.get(id) or f"{self.labels / id}{self.suffix}" for id in ids]
        if listed:
            unused = _left_out("label file in no split's list", labels, labels.keys() - chain(*listed.values()))
        else:
            unused = _left_out("image with no label file", images, images.keys() - labels)
        # VOC2012 withholds its test labels, but has files for the images that another task shares.
        if name == "test" and 2 * len(labels.keys() & ids) < len(ids):
            unused += _left_out("label file of a test split that is mostly unlabelled", labels, labels.keys() & ids)
            label_files = [""] * len(ids)
        return list(map(Record, image_files, ids, label_files)), unused


def load_parts(parts: Sequence[tuple[Part, str]], parse: Callable[[Record], Iterable[Box]]) -> Split:
    """One split, from a named list of each part."""
    found = [part.records(name) for part, name in parts]
    records, unused = [record for own, _ in found for record in own], [problem for _, own in found for problem in own]

    def build() -> Split:
        used = {record.read_labels(parse).image for record in records}  # a label file may name an unused image
        return build_split(records, problems=[problem for problem in unused if problem.file not in used])

    identity = str([(part.labels, part.suffix, name) for part, name in parts])
    return cached(identity, [record.label_file for record in records], build, (unused, [own.image for own in records]))


def _by_id(folder: Path, suffixes: Collection[str]) -> dict[str, str]:
    """Files at any depth, by their path within the folder less its suffix."""
    start, files = len(os.path.join(folder, "")), list_files(folder, suffixes, recursive=True)
    return {name_key(file[start : file.rindex(".")].replace(os.sep, "/")): file for file in files}


def _read_ids(file: Path, namesakes: Mapping[str, list[str]]) -> Iterator[str]:
    """A line holds an id, the last part of one, or the path of an image."""
    for line, text in read_lines(file):
        stem, suffix = os.path.splitext(name_key(text).replace("\\", "/"))
        written = stem if suffix.lower() in SUFFIXES else stem + suffix
        name = written.rpartition("/")[2]
        if tails := [id for id in namesakes[name] if f"/{written}".endswith(f"/{id}")]:
            yield max(tails, key=len)
        elif len(namesakes[written]) > 1:
            raise BadFile(file, f"'{text}' could mean any of: {abridge(namesakes[written])}. Add its folder.", line)
        else:
            yield next(iter(namesakes[written]), name if suffix.lower() in SUFFIXES else written)


def _left_out(kind: str, files: Mapping[str, str], ids: Iterable[str]) -> list[Problem]:
    return [Problem("warning", f"{kind}, left out", files[id]) for id in sorted(ids)]
