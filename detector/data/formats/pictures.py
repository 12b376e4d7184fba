"""Finding the images that a label file or a list names, when its paths were written on another machine."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from detector.data.folders import IMAGE_FOLDERS, list_files, name_key, plain_name, split_folders, split_name, subfolder
from detector.data.images import SUFFIXES


class ImageFinder:
    """Looks among all the images under a folder, which are listed when the first is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _namesakes(self) -> dict[str, list[str]]:
        namesakes = defaultdict(list)
        for file in list_files(self.folder, SUFFIXES, recursive=True):
            namesakes[_parts(file)[-1]].append(file)
        return namesakes

    def find(self, written: str) -> str | None:
        """The one image whose path within the folder ends with `written`, or is an end of it.

        Letter case doesn't count, and the suffix may be left out. `val/1.jpg` never finds `train/1.jpg`.
        """
        if not self._namesakes:
            return None
        wanted = _parts(written)
        suffix = os.path.splitext(written)[1].lower()
        by_length = defaultdict(list)
        for file in self._namesakes.get(wanted[-1], []):
            own = _parts(os.path.relpath(file, self.folder))
            length = min(len(own), len(wanted))
            if own[-length:] == wanted[-length:] and (suffix not in SUFFIXES or file.lower().endswith(suffix)):
                by_length[length].append(file)
        best = by_length[max(by_length, default=0)]
        return best[0] if len(best) == 1 else None


def _parts(path: str) -> list[str]:
    *folders, name = name_key(path).replace("\\", "/").casefold().split("/")
    return [*(folder for folder in folders if folder not in ("", ".", "..")), plain_name(name)]


def locate_images(label_file: Path, split: str, names: Sequence[str]) -> list[str]:
    """The image that each of a label file's names means. One that isn't found gets the place where it should be."""
    names = [name.replace("\\", "/") for name in names]
    folder, keep_folders = _image_folder(label_file, split, names)
    finder, files = ImageFinder(Path(folder)), []
    for name in names:
        file = os.path.join(folder, name if keep_folders else name.rpartition("/")[2])
        if not os.path.isfile(file):
            found = finder.find(name)
            if found and _may_belong_to(split, os.path.relpath(os.path.dirname(found), folder)):
                file = found
        files.append(file)
    return files


def _may_belong_to(split: str, folder: str) -> bool:
    """Splits often number their images alike, so a namesake in another split's folder is another picture."""
    return len({split_name(split), split_name(folder)} - {None}) < 2


def _image_folder(label_file: Path, split: str, names: Sequence[str]) -> tuple[str, bool]:
    """Where most of a sample of the images are, and whether the folders in their names count."""
    folders = []
    for base in (label_file.parent, label_file.parent.parent):
        for parent in (subfolder(base, *IMAGE_FOLDERS) or base, base, base / "data"):
            alike = [folder for name, folder in split_folders(parent).items() if name == split_name(split)]
            folders += [parent / split, *alike, *(folder / "images" for folder in alike), parent]
    sample = names[:: len(names) // 16 + 1]

    def found(reading: tuple[str, bool]) -> int:
        folder, keep_folders = reading
        tried = sample if keep_folders else [name.rpartition("/")[2] for name in sample]
        return sum(os.path.isfile(os.path.join(folder, name)) for name in tried)

    readings = [(str(folder), keep) for keep in (True, False) for folder in folders if folder.is_dir()]
    best = max(readings, key=found)
    if not found(best):  # They may all lie in subfolders, where `ImageFinder` will look.
        beside = subfolder(label_file.parent, *IMAGE_FOLDERS) or subfolder(label_file.parent.parent, *IMAGE_FOLDERS)
        return str(beside or label_file.parent), True
    return best
