"""The GPU benchmarks: steady-state training with augmentation, inference, and the fast path's accuracy.

Without a GPU they rehearse: the same code runs on a few small pictures, and its figures mean nothing.
"""

import itertools
import os
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import inference
from benchmarks.common import Bench, Row, peer_model, time_peer_training, versus
from detector.machine import cores

FAST = ["train.cuda_graph=true", "train.paint_on_device=true"]
_EPOCHS = 3  # the last is timed, once compilation and capture are over
_IMAGES, _REHEARSED_IMAGES = 4800, 32  # in an epoch, so that saving a checkpoint is a small part of it


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def our_rate(data: str, out: str, config: str, imgsz: int, overrides: list[str]) -> float:
    import torch

    import detector
    from detector.data.dataset import Dataset

    torch.backends.cudnn.benchmark = True  # as the command sets it
    ends: list[float] = []
    steady = ["schedule.sizes=[1.0]", "schedule.mosaic_off=0", "schedule.validate_every=1000", "train.batch=16"]

    def note(row: dict[str, float]) -> None:
        ends.append(row["seconds"])
        if len(ends) == _EPOCHS:
            raise InterruptedError

    with suppress(InterruptedError):
        detector.train(data, out, config, overrides=[*steady, *overrides], imgsz=imgsz, on_epoch=note)
    return len(Dataset(data).split("train")) / (ends[-1] - ends[-2])


def peer_rate(data: str, project: str, settings: dict[str, Any]) -> float:
    place = {"data": data, "project": project, "batch": 16, "val": False, "save": False}
    seconds, trainer = time_peer_training(peer_model("yolov8n.yaml"), "epoch", 2, **place, **settings)
    if _has_gpu() and not trainer.amp:
        raise RuntimeError("the peer switched mixed precision off, so the comparison would be unfair")
    return len(trainer.train_loader.dataset) / seconds[-1]


def _of_size(described: Path, images: int) -> str:
    """The same dataset with so many training pictures, which repeat if need be."""
    pictures = sorted((described.parent / "images/train").iterdir())
    for number, picture in zip(range(images), itertools.cycle(pictures), strict=False):
        label = described.parent / "labels/train" / f"{picture.stem}.txt"
        for kind, file in (("images", picture), ("labels", label)):
            (described.parent / kind / "repeated").mkdir(exist_ok=True)
            os.link(file, described.parent / kind / "repeated" / f"{number}{file.suffix}")
    repeated = described.with_name("repeated.yaml")
    repeated.write_text(described.read_text().replace("images/train", "images/repeated"))
    return str(repeated)


def _measured(bench: Bench, what: str, function: Callable[..., Any], **arguments: Any) -> Any:
    """Each figure is printed at once, and one that fails doesn't cost the others."""
    try:
        result = bench.apart(function, **arguments)[1]
    except RuntimeError as error:
        print(f"{what} FAILED: {error}", flush=True)
        return float("nan")
    print(what, result, flush=True)
    return result[0] if isinstance(result, list) else result


def speed(bench: Bench) -> list[Row]:
    is_real = _has_gpu()
    imgsz, project = 640 if is_real else 64, str(bench.work)
    data = _of_size(bench.yolo_copy("voc"), _IMAGES if is_real else _REHEARSED_IMAGES)
    best = {"compile": is_real, "channels_last": True, "cache": "ram", "workers": cores()}
    peers = {
        name: _measured(bench, name, peer_rate, data=data, project=project, settings=own | {"imgsz": imgsz})
        for name, own in (("the peer's defaults", {}), ("the peer's best", best))
    }
    # The peer has neither paper's blocks, so all three models are set beside its YOLOv8n.
    variants = [
        (config, name, own) for config in inference.MODELS for name, own in (("defaults", []), ("graphs", FAST))
    ]
    variants.append(("yolov8n", "graphs, compiled", [*FAST, f"train.compile={is_real}"]))
    rows = []
    for index, (config, name, overrides) in enumerate(variants):
        run = {"data": data, "out": f"{project}/gpu-{index}", "config": config, "imgsz": imgsz, "overrides": overrides}
        rate = _measured(bench, f"{config}, {name}", our_rate, **run)
        rows += [versus(f"{config}, {name}; {peer}", rate, other, "images/s") for peer, other in peers.items()]
    case = {"weights": str(bench.peer_weights), "data": str(bench.data / "bccd"), "cases": ["one 640 px image"]}
    other = _measured(bench, "the peer's prediction", inference.peer, **case)
    for name, options in (("defaults", {}), ("CUDA graph", {"cuda_graph": True, "precision": "float16"})):
        own = _measured(bench, f"prediction, {name}", inference.ours, **case, **(options if is_real else {}))
        rows.append(versus(f"predict, batch 1, {name}", own, other, "ms"))
    return rows if is_real else [{"what": row["what"], "ours": "not run: no GPU"} for row in rows]


def accuracy(bench: Bench) -> list[Row]:
    import detector

    is_real, rows = _has_gpu(), list[Row]()
    length: dict[str, Any] = {"epochs": 30, "imgsz": 320} if is_real else {"epochs": 1, "imgsz": 32}
    for name, overrides in (("float32", ["train.precision=float32"]), ("defaults", []), ("graphs", FAST)):
        runs = (
            detector.train(bench.data / "bccd", bench.work / f"{name}{seed}", overrides=overrides, seed=seed, **length)
            for seed in range(3 if is_real else 2)
        )
        scores = [best["val/map"] for best in runs]
        figures = {"AP": statistics.mean(scores), "spread": statistics.stdev(scores)}
        rows.append({"bccd, 30 epochs, three seeds": name} | (figures if is_real else {"AP": "not run: no GPU"}))
        print(rows[-1], flush=True)
    return rows
