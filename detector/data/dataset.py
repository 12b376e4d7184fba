"""Opening whatever `--data` points at, including dataset files that merge sources and map classes."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.folders import (
    IMAGE_FOLDERS,
    UNSPLIT,
    NotFound,
    list_files,
    split_folders,
    split_name,
    stem,
    subfolder,
    subfolders,
)
from detector.data.formats import READERS
from detector.data.formats.yolo_splits import YAML_SUFFIXES, find_description
from detector.data.images import SUFFIXES
from detector.data.index import Layout, numbered, sorted_names
from detector.errors import BadFile, UserError, abridge, suggest
from detector.files import PathLike, Paths, one_or_many, paused_collection, read_bytes, read_lines, read_yaml
from detector.records import ANY_CLASS, Kind, Problem, Split, first_of_each, stack
from detector.registry import PIECES

DATASET_FILE = "dataset.yaml"
_EXPECTED = "Expected images with labels in the VOC, COCO, YOLO, KITTI, CVAT, LabelMe, CSV, VisDrone or DOTA format."
_DESCRIBING = {".yaml", ".yml", ".txt", ".names", ".labels", ".data", ".xml", ".csv"}
_KEYS = ("sources", "rename", "keep", "drop", "ignore", "lists")


class Dataset:
    """A dataset's splits, each read when it is first asked for."""

    def __init__(self, data: Paths, parents: tuple[Path, ...] = ()) -> None:
        """Several paths are merged, as the `sources` of a dataset file are."""
        self.paths = list(dict.fromkeys(_existing(path, parents) for path in one_or_many(data)))
        self.path = self.paths[0]  # names the dataset in messages
        self.sources: list[Dataset] = []
        self.merges_splits = False  # whether its splits are its sources' own, put together
        self.is_whole_folder = False  # whether all the label files around its images should be its own
        if len(self.paths) > 1:
            self.sources, self.merges_splits = [Dataset(path) for path in self.paths], True
            self.layout = Layout("merged", _merged_splits(self.sources))
        elif described := _read_dataset_file(self.path):
            file, content = described
            places = [file.parent / Path(source.replace("\\", "/")).expanduser() for source in content["sources"]]
            self.sources = [Dataset(place, (*parents, self.path)) for place in places]
            self.layout, self.merges_splits = _described_layout(file, content, self.sources), "lists" not in content
        else:
            self.layout, is_ours = _recognise(self.path)
            # A plugin's reader answers for its own format, and a label file that is given by name stands alone.
            self.is_whole_folder = is_ours and (self.path.is_dir() or self.layout.name == "yolo")
        self.names = list(self.layout.splits)
        self._loaded: dict[str, Split] = {}
        usual = [name for name in ("train", "trainval") if name in self.names]
        self.train_name = self.layout.train or next(iter(usual), self.names[0] if len(self.names) == 1 else None)
        self.val_name = self.layout.val or ("val" if "val" in self.names else None)

    def split(self, name: str) -> Split:
        if name not in self.names:
            raise BadFile(self.path, f"has no split '{name}'. {suggest(name, self.names)}")
        if name not in self._loaded:
            with paused_collection():
                split = self.layout.splits[name]()
            self._loaded[name] = replace(split, problems=[*self.layout.problems, *split.problems])
        return self._loaded[name]

    def classes(self) -> dict[str, int]:
        """The classes of all splits together. One split alone may lack some, and so number them differently."""
        splits = []
        for name in self.names:
            with suppress(UserError):
                splits.append(self.split(name))
        return shared_classes(splits)

    def files(self) -> Iterator[PathLike]:
        """Its images and labels, wherever those lie, and the files in its folder that could describe it."""
        self.classes()  # reads every split
        for path in self.paths:
            yield from list_files(path, _DESCRIBING, recursive=True) if path.is_dir() else [path]
        for split in self._loaded.values():
            yield from {*split.images.file.tolist(), *split.images.label_file.tolist()}
        for source in self.sources:
            yield from source.files()

    def unvalidated_sources(self) -> Iterator["Dataset"]:
        """The merged datasets that bring training images and no validation split."""
        for source in self.sources if self.merges_splits else ():
            yield from source.unvalidated_sources() if source.val_name else [source]

    def everything(self) -> Split:
        """Each image once, from every split that is there and has labels."""
        splits, notes = {}, []
        for name in self.names:
            try:
                splits[name] = self.split(name)
            except NotFound as error:
                if name == self.train_name:
                    raise
                notes.append(Problem("warning", "split that is not there, left out", error.file, 0, error.cause))
        usable = [split for split in splits.values() if len(split.boxes.image) or split.errors] or list(splits.values())
        if not usable:
            raise BadFile(self.path, "none of its splits was found")
        if len(usable) < len(splits):
            notes.append(Problem("warning", "split with no labels, left out", str(self.path)))
        joined = join(usable)
        joined = joined.take(first_of_each(joined.images.file)) if len(usable) > 1 else joined
        return replace(joined, problems=list(dict.fromkeys([*joined.problems, *notes])))


def shared_classes(splits: Sequence[Split]) -> dict[str, int]:
    """One class list for several splits: that of a split which has every name, or else all names in order."""
    names = {name for split in splits for name in split.classes}
    return next((split.classes for split in splits if len(split.classes) == len(names)), numbered(sorted_names(names)))


def join(splits: Sequence[Split]) -> Split:
    """Put splits end to end, matching their classes by name."""
    if len(splits) == 1:
        return splits[0]
    classes = shared_classes(splits)
    splits = [split.with_classes(classes) for split in splits]
    starts = np.cumsum([0, *map(len, splits[:-1])])
    boxes = [part.boxes._replace(image=part.boxes.image + start) for part, start in zip(splits, starts, strict=True)]
    problems = [problem for split in splits for problem in split.problems]
    return Split(classes, stack([split.images for split in splits]), stack(boxes), problems)


def refuse_writing_into(out: PathLike, splits: Sequence[Split]) -> None:
    """Keep results out of the folders that hold images or per-image labels, where they would be read as data."""
    files = []
    for split in splits:
        files += split.images.file.tolist()
        uses = Counter(split.images.label_file.tolist())
        files += [file for file, count in uses.items() if count == 1 and not file.lower().endswith((".json", ".csv"))]
    examples = {os.path.dirname(file): file for file in files}
    for folder in (folder for folder, file in examples.items() if os.path.isfile(file)):
        if Path(out).resolve().is_relative_to(Path(folder).resolve()):
            raise BadFile(out, f"lies in the dataset's folder {folder}. Choose a place outside it.")


def _existing(given: PathLike, parents: tuple[Path, ...]) -> Path:
    path = Path(os.path.abspath(Path(given).expanduser()))
    if not path.exists():
        raise BadFile(given, "no such file or folder")
    if path in parents:
        raise BadFile(given, "lists itself as a source")
    return path


def _recognise(path: Path) -> tuple[Layout, bool]:
    """The layout, and whether one of this package's readers found it."""
    if (path / "data.yaml").is_file() and (path / "labels").is_dir() and find_description(path) == path / "data.yaml":
        path = path / "data.yaml"  # It has been converted to YOLO, perhaps beside the original.
    for reader in reversed(PIECES["reader"].values()):
        if layout := reader(path):
            return layout, False
    if inner := _wrapped_folder(path):
        return _recognise(inner)
    for reader in READERS.values():
        if layout := reader(path):
            return _divided_by_image_folders(layout, path), True
    raise BadFile(path, f"no dataset was recognised here. {_EXPECTED} A plugin's reader needs --plugin FILE.")


def _wrapped_folder(path: Path) -> Path | None:
    """Downloads often have a folder around the dataset, with nothing else in it but notes."""
    files = list_files(path, {*_DESCRIBING, ".json", *SUFFIXES})
    inner = subfolders(path)
    if len(inner) != 1 or not all(stem(file).lower().startswith(("readme", "licen")) for file in files):
        return None
    is_part = split_name(inner[0].name) or inner[0].name.lower() in (*IMAGE_FOLDERS, "annotations", "label_2")
    return None if is_part or inner[0].is_symlink() else inner[0]


def _divided_by_image_folders(layout: Layout, path: Path) -> Layout:
    """Labels that know of no splits may be for images that their owner has sorted into `train` and `val`."""
    if list(layout.splits) != [UNSPLIT] or layout.name == "yolo" or not path.is_dir():
        return layout
    folders = split_folders(subfolder(path, *IMAGE_FOLDERS) or path)
    if "val" not in folders:
        return layout
    whole = layout.splits[UNSPLIT]()
    masks = {name: np.char.startswith(whole.images.file, os.path.join(folder, "")) for name, folder in folders.items()}
    masks = {name: mask for name, mask in masks.items() if mask.any() and name != UNSPLIT}
    if "val" not in masks:
        return layout
    masks = {UNSPLIT: ~np.any(list(masks.values()), 0)} | masks
    return layout._replace(splits={name: partial(whole.take, mask) for name, mask in masks.items()})


def _read_dataset_file(path: Path) -> tuple[Path, dict[str, Any]] | None:
    file = path / DATASET_FILE if path.is_dir() else path
    if (
        file.suffix.lower() not in YAML_SUFFIXES
        or not file.is_file()
        or b"sources" not in read_bytes(file).replace(b"\0", b"")
    ):
        return None
    content = read_yaml(file, as_text=True)
    if "sources" not in content:
        return None
    for key, value in content.items():
        if key not in _KEYS:
            raise BadFile(file, f"unknown key '{key}'. {suggest(key, _KEYS)}")
        expected = dict if key in ("rename", "lists") else list
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, expected) or not value or not all(isinstance(item, str) for item in items):
            raise BadFile(file, f"`{key}` must be {'a mapping' if expected is dict else 'a list'} of names")
    return file, content


def _described_layout(file: Path, content: Mapping[str, Any], sources: list[Dataset]) -> Layout:
    splits = _merged_splits(sources) if "lists" not in content else {}
    for name, listing in content.get("lists", {}).items():
        splits[name] = partial(_listed, sources, file.parent / listing)
    return Layout(
        "merged", {name: partial(_map_classes, file, content, sources, load) for name, load in splits.items()}
    )


def _merged_splits(sources: list[Dataset]) -> dict[str, Callable[[], Split]]:
    parts = defaultdict(list)
    for source in sources:
        if source.train_name is None and source.val_name is None:
            raise BadFile(source.path, f"has no training or validation split to merge, only {abridge(source.names)}")
        roles = {source.train_name: "train", source.val_name: "val"}
        for name in source.names:
            if name in roles or name == "test":
                parts[roles.get(name, name)].append((source, name))

    def load(role: str) -> Split:
        return join([source.split(name) for source, name in parts[role]])

    return {role: partial(load, role) for role in parts}


def _listed(sources: list[Dataset], listing: Path) -> Split:
    """The images that a list names, relative to the list's folder."""
    pool = join([source.everything() for source in sources])
    wanted = {os.path.abspath(listing.parent / line.replace("\\", "/")): number for number, line in read_lines(listing)}
    files = [os.path.abspath(file) for file in pool.images.file.tolist()]
    if missing := sorted(wanted.keys() - set(files), key=wanted.__getitem__):
        raise BadFile(listing, f"{missing[0]} is not an image of the sources", wanted[missing[0]])
    return pool.take(np.array([file in wanted for file in files], bool))


def _map_classes(file: Path, content: Mapping[str, Any], sources: list[Dataset], load: Callable[[], Split]) -> Split:
    split, drop, ignore = load(), content.get("drop", []), content.get("ignore", [])
    renamed: dict[str, str | None] = content.get("rename", {}) | dict.fromkeys([*drop, *ignore])
    keep = set(content.get("keep", []))
    if both := sorted(keep & {*drop, *ignore}):
        raise BadFile(file, f"'{both[0]}' is under `keep`, and under `drop` or `ignore` too")
    if not renamed and not keep:
        return split
    # `keep` may give a class by its new name or by its old one.
    named = renamed.keys() | (keep - set(renamed.values()))
    if unknown := named - split.classes.keys():  # Another split may have them.
        known = {name for source in sources for name in source.classes()}
        for name in sorted(unknown - known):
            raise BadFile(file, f"no source has a class '{name}'. {suggest(name, known)}")
    if keep:
        drop = [name for name in split.classes if name not in ignore and not keep & {name, renamed.get(name, name)}]
        renamed |= dict.fromkeys(drop)

    def boxes_of(names: list[str]) -> np.ndarray:
        return np.isin(split.boxes.classes, [index for index, name in enumerate(split.classes) if name in names])

    boxes, problems, region = split.boxes, list(split.problems), boxes_of(ignore)
    boxes = boxes._replace(classes=np.where(region, ANY_CLASS, boxes.classes))
    boxes = boxes._replace(kind=np.where(region, Kind.DONT_CARE, boxes.kind))
    if dropped := boxes_of(drop).sum():
        detail = f"{dropped} boxes of {abridge(drop)}"
        problems.append(Problem("warning", "classes dropped as asked", str(file), 0, detail))
    classes: dict[str, int] = {}
    for name, id in split.classes.items():
        if (new_name := renamed.get(name, name)) is not None:
            classes.setdefault(new_name, id)
    return replace(split, boxes=boxes, problems=problems).with_classes(classes, renamed)
