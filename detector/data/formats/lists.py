"""What VOC and KITTI share: a label file for each image, and `ImageSets` lists that divide them."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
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
        self.lists = name_splits({name: Path(found[name]) for name in names})

    @cached_property
    def label_files(self) -> dict[str, str]:
        return _by_id(self.labels, {self.suffix})

    @cached_property
    def image_files(self) -> dict[str, str]:
        return _by_id(self.images, SUFFIXES)

    @cached_property
    def entries(self) -> dict[str, list[tuple[int, list[str]]]]:
        """For each list, its lines' numbers with the ids that each could mean."""
        namesakes = defaultdict(list)
        for id in self.label_files | self.image_files:
            namesakes[id.rpartition("/")[2]].append(id)
        lines = {name: read_lines(file) for name, file in self.lists.items()}
        return {name: [(number, _readings(text, namesakes)) for number, text in lines[name]] for name in lines}

    def records(self, name: str | None) -> tuple[list[Record], list[Problem]]:
        """A list's records, not yet parsed, and the files that no list takes. With no list, the whole folder's."""
        labels, images = self.label_files, self.image_files
        if name and name in self.lists:
            ids = list(dict.fromkeys(self._listed(name)))
            listed = {id for lines in self.entries.values() for _, readings in lines for id in readings}
            unused = _left_out("label file in no split's list", labels, labels.keys() - listed)
        else:
            ids, unused = list(labels), _left_out("image with no label file", images, images.keys() - labels)
        usual = ".jpg" if self.suffix == ".xml" else ".png"  # only to name an image that is missing
        image_files = [images.get(id) or f"{self.images / id}{usual}" for id in ids]
        label_files = [labels.get(id) or f"{self.labels / id}{self.suffix}" for id in ids]
        # VOC2012 withholds its test labels, but has files for the images that another task shares.
        if name == "test" and 2 * len(labels.keys() & ids) < len(ids):
            unused += _left_out("label file of a test split that is mostly unlabelled", labels, labels.keys() & ids)
            label_files = [""] * len(ids)
        return list(map(Record, image_files, ids, label_files)), unused

    def _listed(self, name: str) -> Iterator[str]:
        for line, readings in self.entries[name]:
            if len(readings) > 1:
                raise BadFile(self.lists[name], f"could mean any of: {abridge(readings)}. Add its folder.", line)
            yield readings[0]


def load_parts(parts: Sequence[tuple[Part, str | None]], parse: Callable[[Record], Iterable[Box]]) -> Split:
    """One split, from a named list of each part."""
    found = [part.records(name) for part, name in parts]
    records = [record for records, _ in found for record in records]
    unused = [problem for _, problems in found for problem in problems]

    def build() -> Split:
        used = {record.read_labels(parse).image for record in records}  # a label file may name an unused image
        return build_split(records, problems=[problem for problem in unused if problem.file not in used])

    identity = str([(part.labels, part.suffix, name) for part, name in parts])
    settings = unused, [record.image for record in records]
    return cached(identity, [record.label_file for record in records], build, settings)


def _by_id(folder: Path, suffixes: Collection[str]) -> dict[str, str]:
    """Files at any depth, by their path within the folder less its suffix."""
    start, files = len(os.path.join(folder, "")), list_files(folder, suffixes, recursive=True)
    return {name_key(file[start : file.rindex(".")].replace(os.sep, "/")): file for file in files}


def _readings(line: str, namesakes: Mapping[str, list[str]]) -> list[str]:
    """A line holds an id, the last part of one, or an image's path. `namesakes` holds the ids by their last part."""
    stem, suffix = os.path.splitext(name_key(line).replace("\\", "/"))
    is_image = suffix.lower() in SUFFIXES
    written = stem if is_image else stem + suffix
    if "/" in written and not is_image:
        return [written]
    name = written.rpartition("/")[2]
    candidates = namesakes.get(name, [name])
    tails = [id for id in candidates if f"/{written}".endswith(f"/{id}")]
    return [max(tails, key=len)] if tails else candidates


def _left_out(kind: str, files: Mapping[str, str], ids: Iterable[str]) -> list[Problem]:
    return [Problem("warning", f"{kind}, left out", files[id]) for id in sorted(ids)]
