"""Small builders that several test files use."""

import csv
import importlib
import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import torch
from PIL import Image

from detector.cli import main
from detector.data.clean import refuse_errors
from detector.data.dataset import Dataset
from detector.data.index import Record, build_split, numbered
from detector.records import Detections

ROOT = Path(__file__).resolve().parents[1]
REAL_DATA = Path(os.environ.get("DETECTOR_TEST_DATA", ROOT / "../shared/data")).resolve()
TINY = ["model.scale.width=0.125", "model.scale.max_channels=256", "model.head.bins=8"]
QUICK = [*TINY, "train.imgsz=64", "train.batch=4", "train.epochs=2", "train.device=cpu"]


def command(*words):
    return [sys.executable, "-m", "detector", *map(str, words)]


def run(*words, **options):
    return subprocess.run(command(*words), capture_output=True, text=True, cwd=ROOT, **options)


def picture(seed=0, width=64, height=48):
    """Smooth blobs, different for each seed."""
    cells = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def voc_xml(boxes, size=(64, 48), extra=""):
    """`boxes` are (name, x1, y1, x2, y2) in our coordinates."""
    objects = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in boxes
    )
    declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>{declared}\n{objects}</annotation>"


def write_layout(root, layout, names, images, size=(64, 48)):
    """`images` holds each image's (name, x1, y1, x2, y2) boxes. They all go into one split."""
    width, height = size
    folder = {"voc": "JPEGImages", "coco": "train2017", "yolo": "images/train", "kitti": "training/image_2"}[layout]
    annotations = []
    for index, boxes in enumerate(images):
        put(root / folder / f"{index:03}.png", picture(index, *size))
        if layout == "voc":
            put(root / f"Annotations/{index:03}.xml", voc_xml(boxes, size))
        elif layout == "kitti":
            rows = (f"{name} 0 0 0 {x1} {y1} {x2} {y2} 1 1 1 1 1 1 0\n" for name, x1, y1, x2, y2 in boxes)
            put(root / f"training/label_2/{index:03}.txt", "".join(rows))
        elif layout == "yolo":
            rows = (
                f"{names.index(n)} {(a + c) / 2 / width} {(b + d) / 2 / height} {(c - a) / width} {(d - b) / height}\n"
                for n, a, b, c, d in boxes
            )
            put(root / f"labels/train/{index:03}.txt", "".join(rows))
        for name, x1, y1, x2, y2 in boxes:
            box = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"image_id": 7 * index, "category_id": 3 * names.index(name) + 2, "bbox": box})
    if layout == "yolo":
        put(root / "data.yaml", f"train: images/train\nnames: {json.dumps(names)}")
    if layout == "coco":
        content = {
            "images": [
                {"id": 7 * i, "file_name": f"{i:03}.png", "width": width, "height": height} for i in range(len(images))
            ],
            "categories": [{"id": 3 * index + 2, "name": name} for index, name in enumerate(names)],
            "annotations": annotations,
        }
        put(root / "annotations/instances_train2017.json", json.dumps(content))
    return root


def split_of(images, names=("a", "b", "c")):
    """A split with no pixels, from each image's list of `Box`es."""
    records = [Record(f"missing/{index}.jpg", index, "labels", boxes, (640, 480)) for index, boxes in enumerate(images)]
    return build_split(records, numbered(names))


def detections_of(rows):
    """From (image, class, score, xyxy) rows."""
    image, classes, score, xyxy = zip(*rows, strict=True) if rows else ([], [], [], [])
    return Detections.of(image, xyxy, classes, score)


def iou(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def crowded_case(seed, make_box, classes=3, unit=8):
    """Boxes on a coarse grid and scores from a short list, so that overlaps and scores tie often."""
    rng = np.random.default_rng(seed)

    def corners():
        low = rng.integers(0, 6, 2)
        return (unit * np.concatenate([low, low + rng.choice([2, 3, 4, 5, 6, 12, 13], 2)])).tolist()

    images = [[make_box(rng, corners()) for _ in range(rng.choice([0, 3, 9]))] for _ in range(8)]
    rows = []
    for image in rng.integers(8, size=150).tolist():
        box = corners()
        if images[image] and rng.random() < 0.7:
            box = (
                images[image][rng.integers(len(images[image]))][1:5] + rng.choice([0, 0, 0, 1, -1], 4) * unit / 2
            ).tolist()
        rows.append((image, int(rng.integers(classes)), float(rng.integers(1, 12) / 12), box))
    return images, rows


def tensors(run):
    content = torch.load(run / "last.pt", weights_only=True)
    step = content["training"]["step"]
    return content["weights"], step["model"], step["optimizer"]["state"], torch.load(run / "best.pt")["weights"]


def assert_same_runs(a, b):
    torch.testing.assert_close(tensors(a), tensors(b), rtol=0, atol=0)
    tables = [
        [row | {"seconds": 0} for row in csv.DictReader((run / "metrics.csv").read_text().splitlines())]
        for run in (a, b)
    ]
    assert tables[0] == tables[1]


def stop_after(epoch):
    def watch(row):
        if row["epoch"] == epoch:
            raise KeyboardInterrupt

    return watch


def read(path, split="train"):
    own = Dataset(path).split(split)
    refuse_errors(own.problems)
    return own


def boxes_of(split):
    boxes = split.boxes
    return [
        (int(i), split.names[c], *xyxy.round(6).tolist())
        for i, c, xyxy in zip(boxes.image, boxes.classes, boxes.xyxy, strict=True)
    ]


def call_in(module, name, *arguments):
    """For a process that imports what this one must not."""
    return getattr(importlib.import_module(module), name)(*arguments)


def printed_by(*words):
    """Run a command in this process. Returns its exit code and all that it printed."""
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        return main(list(map(str, words))), output.getvalue()


def words_for(command, trained, data):
    """What one of the smaller commands needs besides `--out`."""
    return {
        "explain": ["--weights", trained[0], trained[1] / "images/val/val0001.jpg"],
        "compare": [trained[0], trained[0].with_name("last.pt")],
        "check-data": ["--weights", trained[0], "--data", data],
    }[command]
