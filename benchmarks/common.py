"""What the benchmarks share: timing, the peer's set-up, and one outside scorer for both sides."""

import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import yaml

from detector.data.dataset import Dataset
from detector.machine import cores
from detector.records import Kind, Split

Row = dict[str, Any]
ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Bench:
    data: Path  # holds bccd, voc, scored and weights
    work: Path  # scratch
    out: Path

    def __post_init__(self) -> None:
        settings = self.work / "peer-settings"
        (settings / "Ultralytics").mkdir(parents=True, exist_ok=True)
        for folder in (settings, settings / "Ultralytics"):  # or the peer would download a font
            shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), folder / "Arial.ttf")
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(settings))
        os.environ.update(OMP_NUM_THREADS=str(cores()), YOLO_VERBOSE="false", OPENVINO_TELEMETRY_OPTOUT="1")
        os.environ.update(XDG_CACHE_HOME=str(self.work / "cache"), ORT_DISABLE_TELEMETRY="1")

    @property
    def peer_weights(self) -> Path:
        return Path(shutil.copyfile(self.data / "weights/ultralytics-yolov8n-bccd.pt", self.work / "peer-bccd.pt"))

    def yolo_copy(self, name: str) -> Path:
        """The dataset in the peer's layout, which it writes into. Difficult boxes are left out, as it has no flag."""
        folder, dataset = self.work / f"{name}-yolo", Dataset(self.data / name)
        if not (folder / "data.yaml").exists():
            for part in ("train", "val"):
                write_yolo(dataset.split(part).with_classes(dataset.classes()), folder, part)
            content = {
                "path": str(folder),
                "train": "images/train",
                "val": "images/val",
                "names": list(dataset.classes()),
            }
            (folder / "data.yaml").write_text(yaml.safe_dump(content))
        return folder / "data.yaml"

    def trained(self, config: str) -> Path:
        """A model briefly trained on bccd, kept in `out` for the next benchmark that needs real weights."""
        run = self.out / "models" / config
        if not (run / "curves.png").exists():
            shutil.rmtree(run, ignore_errors=True)
            self.run(
                "train.py",
                "--config",
                config,
                "--data",
                self.data / "bccd",
                "--out",
                run,
                "--imgsz",
                320,
                "--epochs",
                30,
            )
        return run / "best.pt"

    def run(self, *words: object) -> tuple[float, str]:
        """The wall time and the output of a Python command."""
        began = time.perf_counter()
        threads = os.environ | {"OMP_NUM_THREADS": str(cores())}  # of the calling thread, which may be bound to one
        done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, cwd=ROOT, env=threads)
        if done.returncode:
            raise RuntimeError(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-3000:]}")
        return time.perf_counter() - began, done.stdout

    def apart(self, function: Callable[..., Any], **arguments: Any) -> tuple[float, Any]:
        """Call a function in a fresh process, so that neither side inherits the other's allocator or threads."""
        code = f"import json; from {function.__module__} import {function.__name__} as f; "
        code += f"print(); print(json.dumps(f(**{arguments!r})))"
        seconds, output = self.run("-c", code)
        return seconds, json.loads(output.splitlines()[-1])


def write_yolo(split: Split, folder: Path, part: str) -> None:
    for kind in ("images", "labels"):
        (folder / kind / part).mkdir(parents=True, exist_ok=True)
    starts, boxes = split.box_starts(), split.boxes
    for index, file in enumerate(map(Path, split.images.file)):
        shutil.copyfile(file, folder / "images" / part / file.name)
        lines = []
        for own in range(starts[index], starts[index + 1]):
            low, high = (boxes.xyxy[own].reshape(2, 2) / split.images.size[index]).clip(0, 1)
            if boxes.kind[own] == Kind.OBJECT:
                lines.append(f"{boxes.classes[own]} {' '.join(map(str, [*(low + high) / 2, *(high - low)]))}\n")
        (folder / "labels" / part / f"{file.stem}.txt").write_text("".join(lines))


def peer_model(source: object) -> Any:
    """The peer, made to use every core: left alone, it keeps one idle."""
    import torch
    from ultralytics import YOLO

    model = YOLO(str(source))
    for event in ("on_train_start", "on_val_start", "on_predict_start"):
        model.add_callback(event, lambda _: torch.set_num_threads(cores()))
    return model


def time_peer_training(model: Any, unit: str, count: int, **settings: Any) -> tuple[list[float], Any]:
    """The seconds that each of the peer's first `count` batches or epochs takes, and its trainer."""
    import torch

    starts, seconds = list[float](), []

    def note_end(trainer: Any) -> None:
        if trainer.device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - starts[-1])
        if len(seconds) == count:
            raise InterruptedError

    model.add_callback(f"on_train_{unit}_start", lambda _: starts.append(time.perf_counter()))
    model.add_callback(f"on_train_{unit}_end", note_end)
    with contextlib.suppress(InterruptedError):
        model.train(pretrained=False, plots=False, **{"imgsz": 640} | settings)
    return seconds, model.trainer


def median_ms(function: Callable[[], Any], repeats: int = 15, warmups: int = 2) -> float:
    times = []
    for _ in range(warmups + repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[warmups:])


def versus(what: str, ours: float, peer: float, unit: str) -> Row:
    """`ratio` is how many times faster we are."""
    ratio = ours / peer if unit.endswith("/s") else peer / ours
    return {"what": what, "ours": f"{ours:,.4g} {unit}", "peer": f"{peer:,.4g} {unit}", "ratio": f"{ratio:.2f}×"}


def pycocotools_ap(split: Split, detections: Iterable[tuple[int, int, float, list[float]]]) -> tuple[float, float]:
    """AP and AP50 of (image, class, score, xyxy) rows, with difficult boxes as crowds."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def sized(box: Any) -> list[float]:
        return [box[0], box[1], box[2] - box[0], box[3] - box[1]]

    truth, columns = COCO(), (column.tolist() for column in split.boxes[:4])
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(split))],
        "categories": [{"id": index} for index in range(len(split.classes))],
        "annotations": [
            {
                "id": id,
                "image_id": image,
                "category_id": name,
                "bbox": sized(box),
                "area": np.prod(sized(box)[2:]),
                "iscrowd": int(kind != Kind.OBJECT),
            }
            for id, (image, box, name, kind) in enumerate(zip(*columns, strict=True), 1)
        ],
    }
    results = [{"image_id": i, "category_id": c, "score": score, "bbox": sized(box)} for i, c, score, box in detections]
    if not results:
        return 0.0, 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(results), "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl = scorer.params.areaRng[:1], ["all"]
        scorer.evaluate()
        scorer.accumulate()
    precision = scorer.eval["precision"][..., 0, -1]
    return float(precision[precision >= 0].mean()), float(precision[0][precision[0] >= 0].mean())
