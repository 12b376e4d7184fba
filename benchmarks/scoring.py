"""Scoring, from the files on disk to the figures."""

import contextlib
import importlib
import io
import json
import time
from pathlib import Path

import numpy as np

from benchmarks.common import Bench, Row, versus

_REPEATS = 3  # of the short timings


def write_case(folder: Path, images: int) -> None:
    """COCO-like: 80 classes, 7 boxes and 100 detections an image, a third of them near a box."""
    rng = np.random.default_rng(0)

    def boxes(count: int) -> np.ndarray:
        sizes = np.exp(rng.uniform(np.log(8), np.log(300), (count, 2)))
        return np.concatenate([rng.uniform(0, 640 - sizes), sizes], 1)

    true, classes = boxes(7 * images).round(2), rng.integers(1, 81, 7 * images)
    image, near = np.repeat(np.arange(images), 100), rng.random(100 * images) < 1 / 3
    source = 7 * image + rng.integers(7, size=len(image))
    jittered = true[source] + rng.normal(0, 0.12, (len(image), 4)) * np.tile(true[source, 2:], 2)
    found = np.abs(np.where(near[:, None], jittered, boxes(len(image)))).round(2)
    columns = (
        image,
        np.where(near, classes[source], rng.integers(1, 81, len(image))),
        found,
        (rng.random(len(image)) ** (3 - 2 * near)).round(5),
    )
    keys = ("image_id", "category_id", "bbox", "score")
    folder.mkdir()
    rows = zip(*(column.tolist() for column in columns), strict=True)
    (folder / "found.json").write_text(json.dumps([dict(zip(keys, row, strict=True)) for row in rows]))
    truth = {
        "info": {},
        "images": [{"id": id, "file_name": f"{id}.jpg", "width": 640, "height": 640} for id in range(images)],
        "categories": [{"id": id, "name": f"class {id}"} for id in range(1, 81)],
        "annotations": [
            {
                "id": id + 1,
                "image_id": id // 7,
                "category_id": name,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": int(id % 97 == 0),
            }
            for id, (name, box) in enumerate(zip(classes.tolist(), true.tolist(), strict=True))
        ],
    }
    (folder / "truth.json").write_text(json.dumps(truth))


def ours(folder: str) -> dict[str, float]:
    from detector.data.dataset import Dataset
    from detector.data.results import read_detections
    from detector.metrics import score

    began = time.perf_counter()
    split = Dataset(f"{folder}/truth.json").everything()
    detections = read_detections(f"{folder}/found.json", split)
    loaded = time.perf_counter()
    return _measured(began, loaded, score(split, detections).figures["map"])


def theirs(folder: str, library: str) -> dict[str, float]:
    if library == "pycocotools":
        coco, scorer = (
            importlib.import_module("pycocotools.coco").COCO,
            importlib.import_module("pycocotools.cocoeval").COCOeval,
        )
    else:
        module = importlib.import_module(library)
        coco, scorer = module.COCO, getattr(module, "COCOeval_faster", None) or module.COCOeval
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        truth = coco(f"{folder}/truth.json")
        found = truth.loadRes(f"{folder}/found.json")
        loaded, run = time.perf_counter(), scorer(truth, found, "bbox")
        run.evaluate()
        run.accumulate()
        run.summarize()
    return _measured(began, loaded, float(run.stats[0]))


def _measured(began: float, loaded: float, ap: float) -> dict[str, float]:
    now = time.perf_counter()
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])  # getrusage counts the parent too
    return {"all": now - began, "scoring": now - loaded, "ap": ap, "MB": peak / 1024}


def _our_medians(bench: Bench, folder: Path) -> dict[str, float]:
    runs = [bench.apart(ours, folder=str(folder))[1] for _ in range(_REPEATS)]
    return {key: float(np.median([run[key] for run in runs])) for key in runs[0]}


def coco(bench: Bench) -> list[Row]:
    small, large = bench.work / "coco-5k", bench.work / "coco-50k"
    for folder, images in ((small, 5000), (large, 50_000)):
        bench.run("-c", f"from benchmarks.scoring import *; write_case(Path({str(folder)!r}), {images})")
    own, rows = _our_medians(bench, small), []
    for library in ("pycocotools", "faster_coco_eval", "hotcoco"):
        other = bench.apart(theirs, folder=str(small), library=library)[1]
        what = f"500,000 detections; {library} (AP differs by {abs(own['ap'] - other['ap']):.0e})"
        rows.append(versus(f"scoring {what}", own["scoring"], other["scoring"], "s"))
        rows.append(versus("the same, with reading both JSON files", own["all"], other["all"], "s"))
    tenfold = _our_medians(bench, large)
    for key, unit in (("all", "s"), ("MB", "MB")):
        ratio = f"{tenfold[key] / own[key]:.1f}×"
        rows.append({"what": "ten times the size", "ours": f"{tenfold[key]:,.1f} {unit}", "ratio": ratio})
    kitti = bench.data / "scored/kitti"
    seconds = bench.run("evaluate.py", "--detections", kitti / "detections", "--data", kitti, "--protocol", "kitti")[0]
    return [*rows, {"what": "KITTI, 3,769 frames, whole command", "ours": f"{seconds:.1f} s"}]
