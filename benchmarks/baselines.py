"""YOLO11n and YOLO26n from scratch on bccd at 320 px: the tuned peer's 50 epochs, and a quarter of that time."""

import shutil
import statistics
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.accuracy import TUNED, our_detections, peer_detections, peer_training, whole_minutes
from benchmarks.common import Bench, Row, pycocotools_ap
from benchmarks.finetuning import SEEDS
from benchmarks.lanes import code_digest, on_one_core_each, remembered
from detector.data.dataset import Dataset
from detector.records import Split

MODELS = ("yolo11n", "yolo26n")


def _val(bench: Bench) -> Split:
    dataset = Dataset(bench.data / "bccd")
    return dataset.split("val").with_classes(dataset.classes())


def _peer_file(bench: Bench, model: str) -> Path:
    return bench.out / f"peer-{version('ultralytics')}" / f"{model}-bccd.pt"


def _peer(bench: Bench, data: Path, model: str) -> dict[str, float]:
    def train() -> dict[str, float]:
        place = {"data": str(data), "project": str(bench.work / model), "start": f"{model}.yaml"}
        seconds, best = bench.apart(peer_training, **place, epochs=50, settings=TUNED)
        _peer_file(bench, model).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(best, _peer_file(bench, model))
        return {"seconds": seconds, "best": _peer_ap(bench, model)}

    return remembered(_peer_file(bench, model).with_suffix(".json"), train)


def _peer_ap(bench: Bench, model: str, **options: object) -> float:
    (files := bench.work / f"{model}.txt").write_text("\n".join(_val(bench).images.file))
    found = bench.apart(peer_detections, weights=str(_peer_file(bench, model)), files=str(files), **options)[1]
    return pycocotools_ap(_val(bench), found)[0]


def _ours(bench: Bench, model: str, minutes: float, seed: int) -> dict[str, float]:
    def train() -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=bench.work) as run:
            words = [
                "--config",
                model,
                "--data",
                bench.data / "bccd",
                "--imgsz",
                320,
                "--device",
                "cpu",
                "--seed",
                seed,
            ]
            seconds = bench.run("train.py", "--out", run, "--minutes", minutes, *words)[0]
            ap = pycocotools_ap(_val(bench), our_detections(Path(run, "last.pt"), _val(bench)))[0]
        return {"seconds": seconds, "last": ap}

    return remembered(bench.out / f"baselines-{code_digest()}" / f"{model} {minutes} seed {seed}.json", train)


def race(bench: Bench) -> list[Row]:
    data, rows = bench.yolo_copy("bccd"), []
    peers = on_one_core_each([partial(_peer, bench, data, model) for model in MODELS])
    for model, peer in zip(MODELS, peers, strict=True):
        minutes = whole_minutes(peer["seconds"] / 4)
        ours = on_one_core_each([partial(_ours, bench, model, minutes, seed) for seed in SEEDS])
        each = ", ".join(f"{own['last']:.3f}" for own in ours)
        row: Row = {"model": model, "AP": f"{statistics.mean(own['last'] for own in ours):.3f} ({each})"}
        row["seconds"] = round(statistics.mean(own["seconds"] for own in ours))
        rows.append(row | {"peer AP": f"{peer['best']:.3f}", "peer seconds": round(peer["seconds"])})
    return rows


def peer_logits(weights: str, images: str, out: str) -> None:
    import torch
    from ultralytics import YOLO

    with torch.no_grad():
        output = YOLO(weights).model.float().eval()(torch.load(images))[1]  # type: ignore[union-attr]
    branch = output.get("one2one", output)
    torch.save(torch.cat([branch["boxes"], branch["scores"]], 1), out)


def parity(bench: Bench) -> list[Row]:
    """The files that the peer trained, run by either side. YOLO26 runs without NMS on both."""
    import numpy as np
    import torch

    from detector.data.images import read_image, resize
    from detector.engine.checkpoint import load_checkpoint
    from detector.model import to_input

    val, rows = _val(bench), []
    pictures = [resize(read_image(file), np.array([320, 256])) for file in val.images.file[:8]]
    torch.save(images := to_input(torch.from_numpy(np.stack(pictures))), bench.work / "images.pt")
    for model in MODELS:
        _peer(bench, bench.yolo_copy("bccd"), model)
        weights, place = (
            _peer_file(bench, model),
            {"images": str(bench.work / "images.pt"), "out": str(bench.work / "y.pt")},
        )
        bench.apart(peer_logits, weights=str(weights), **place)
        with torch.no_grad():
            output = load_checkpoint(weights).build_model()(images)
        own = getattr(output, "one", output)
        logits = torch.cat([own.box_logits.flatten(2), own.class_logits], 2).transpose(1, 2)
        row: Row = {"model": model, "largest difference": f"{(logits - torch.load(place['out'])).abs().max():.0e}"}
        row["AP"] = pycocotools_ap(val, our_detections(weights, val))[0]
        rows.append(row | {"peer AP": _peer_ap(bench, model, **({"nms": False} if model == "yolo26n" else {}))})
    return rows
