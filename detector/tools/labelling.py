"""Saving a model's detections as a dataset, in the layouts that CVAT, Label Studio and labelImg import."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml

from detector.data.images import encode_image, read_header
from detector.engine.result import NamedDetections
from detector.engine.sources import Source
from detector.errors import BadFile
from detector.files import free_name, is_used, read_bytes, write_json, write_text
from detector.records import areas
from detector.report.colours import class_colour
from detector.report.tables import write_csv
from detector.text import one_line

FORMATS = ("yolo", "voc", "coco")
DOUBTS = "least-sure.csv"
LOWEST_DOUBTFUL = 0.05  # A score below this is as good as a firm no.

_IMAGE_FOLDERS = {"yolo": "images/train", "voc": "JPEGImages", "coco": "images/train"}


class _Labelled(NamedTuple):
    file: Path  # the copy's name
    width: int
    height: int
    boxes: list[tuple[int, list[float]]]  # class and xyxy
    doubt: float
    source: str


def refuse_existing_labels(out: Path) -> None:
    """Labels may have been corrected since they were saved, so not even --overwrite replaces them."""
    if is_used(out):
        raise BadFile(
            out, "is not empty, and labels and crops are only ever saved into a new folder. Choose another --out."
        )


class Labeller:
    """Copies each picture as it comes, and writes the labels of all at the end."""

    def __init__(self, out: Path, formats: Sequence[str], classes: Sequence[str]) -> None:
        """One format goes into `out` itself. Several get a folder each, or a reader could not tell which counts."""
        self.out = out
        self.roots = {format: out / format if len(formats) > 1 else out for format in formats}
        self.classes = [" ".join(one_line(name).split()) for name in classes]  # Each must fit on a line.
        self.pictures: list[_Labelled] = []
        self.stems: set[str] = set()

    def add(self, source: Source, result: NamedDetections, every_score: np.ndarray) -> None:
        """`every_score` includes the detections that were too unsure to become labels."""
        assert result.image is not None
        # Some labelling tools ignore EXIF, so a picture that lies on its side in its file is saved upright.
        if result.frame is None and read_header(str(source.place)).orientation == 1:
            suffix, content = Path(source.name).suffix.lower(), read_bytes(str(source.place))
        else:
            suffix, content = ".jpg", encode_image(result.image)
        file = Path(unused_stem(result, self.stems) + suffix)
        for format, root in self.roots.items():
            _write_new(root / _IMAGE_FOLDERS[format] / file, content)
        visible = result[areas(result.boxes) > 0]  # A box may lie wholly in the padding.
        boxes = list(zip(visible.classes.tolist(), visible.boxes.tolist(), strict=True))
        doubt = float((4 * every_score * (1 - every_score)).sum())  # A score of one half adds 1.
        height, width = result.image.shape[:2]
        self.pictures.append(_Labelled(file, width, height, boxes, doubt, source.name))

    def close(self) -> None:
        if not self.pictures:
            return
        writers = {"yolo": self._write_yolo, "voc": self._write_voc, "coco": self._write_coco}
        for format, root in self.roots.items():
            writers[format](root)
        table = [
            {"image": own.file.name, "doubt": round(own.doubt, 3), "labels": len(own.boxes), "source": own.source}
            for own in sorted(self.pictures, key=lambda own: -own.doubt)
        ]
        write_csv(self.out / DOUBTS, table)

    def _write_yolo(self, out: Path) -> None:
        for own in self.pictures:
            lines = []
            for label, (x1, y1, x2, y2) in own.boxes:
                shares = np.array([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]) / ([own.width, own.height] * 2)
                lines.append(f"{label} {' '.join(f'{share:.7f}' for share in shares)}\n")
            _write_new(out / "labels/train" / own.file.with_suffix(".txt"), "".join(lines).encode())
        for folder in (out, out / "labels/train"):  # labelImg looks for it among the labels.
            write_text(folder / "classes.txt", _lines(self.classes))
        write_text(out / "train.txt", _lines([f"images/train/{own.file}" for own in self.pictures]))
        described = {"path": "./", "train": "train.txt", "names": dict(enumerate(self.classes))}
        text = yaml.safe_dump(described, sort_keys=False, allow_unicode=True)
        write_text(out / "data.yaml", f"# Labelled by a model.\n{text}")

    def _write_voc(self, out: Path) -> None:
        for own in self.pictures:
            root = _element("annotation", folder="JPEGImages", filename=own.file)
            root.append(_element("source", annotation="model-labelled"))
            root.append(_element("size", width=own.width, height=own.height, depth=3))
            for label, box in own.boxes:
                x1, y1, x2, y2 = np.round(np.add(box, [1, 1, 0, 0]), 3).tolist()  # VOC counts pixels from 1.
                root.append(entry := _element("object", name=self.classes[label], truncated=0, difficult=0))
                entry.append(_element("bndbox", xmin=x1, ymin=y1, xmax=x2, ymax=y2))
            ElementTree.indent(root)
            _write_new(out / "Annotations" / own.file.with_suffix(".xml"), ElementTree.tostring(root, "utf-8"))
        write_text(out / "ImageSets/Main/train.txt", _lines([own.file.stem for own in self.pictures]))
        colours = [",".join(map(str, class_colour(index))) for index in range(len(self.classes))]
        entries = [f"{name}:{colour}::" for name, colour in zip(self.classes, colours, strict=True)]
        write_text(out / "labelmap.txt", _lines(["# label:color_rgb:parts:actions", *entries]))

    def _write_coco(self, out: Path) -> None:
        images, annotations = [], list[object]()
        for id, own in enumerate(self.pictures, 1):
            images.append({"id": id, "file_name": own.file.name, "width": own.width, "height": own.height})
            for label, (x1, y1, x2, y2) in own.boxes:
                box = np.round([x1, y1, x2 - x1, y2 - y1], 3).tolist()
                ids = {"id": len(annotations) + 1, "image_id": id, "category_id": label + 1}
                annotations.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "segmentation": []})
        categories = [{"id": id, "name": name, "supercategory": ""} for id, name in enumerate(self.classes, 1)]
        content: dict[str, object] = {
            "info": {"description": "Labelled by a model."},
            "licenses": [],
            "categories": categories,
        }
        content |= {"images": images, "annotations": annotations}
        write_json(out / "annotations/instances_train.json", content, indent=None)


def unused_stem(result: NamedDetections, taken: set[str]) -> str:
    """A name for the picture's files that no other has, whatever its suffix, folder or letter case."""
    plain = "_".join(one_line(os.path.splitext(result.source)[0]).replace("\\", "/").split("/")).strip().lstrip("#.")
    first = (plain or "image") + ("" if result.frame is None else f"-{result.frame:06}")
    stem = free_name(first, "", lambda own: own.casefold() in taken or own.casefold() == "classes")  # for classes.txt
    taken.add(stem.casefold())
    return stem


def _write_new(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        file.write(content)


def _element(tag: str, /, **children: object) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element


def _lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
