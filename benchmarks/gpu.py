"""The GPU benchmarks: steady-state training with augmentation, inference, and the fast path's accuracy."""

import statistics
from contextlib import suppress
from typing import Any

from benchmarks import inference
from benchmarks.common import Bench, Row, time_peer_training, versus
from detector.machine import cores

FAST = ["train.compile=true", "train.cuda_graph=true", "train.paint_on_device=true"]
_EPOCHS = 3  # the last is timed, once compilation and capture are over


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def our_rate(data: str, out: str, config: str, overrides: list[str]) -> float:
    import detector
    from detector.data.dataset import Dataset

    ends: list[float] = []
    steady = ["schedule.sizes=[1.0]", "schedule.mosaic_off=0", "schedule.validate_every=1000", "train.batch=16"]

    def note(row: dict[str, float]) -> None:
        ends.append(row["seconds"])
        if len(ends) == _EPOCHS:
            raise InterruptedError

    with suppress(InterruptedError):
        detector.train(data, out, config, overrides=[*steady, *overrides], on_epoch=note)
    return len(Dataset(data).split("train")) / (ends[-1] - ends[-2])


def peer_rate(data: str, project: str, config: str, settings: dict[str, Any]) -> float:
    seconds, trainer = time_peer_training(
        config, "epoch", 2, data=data, project=project, batch=16, val=False, **settings
    )
    if not trainer.amp:
        raise RuntimeError("the peer switched mixed precision off, so the comparison would be unfair")
    return len(trainer.train_loader.dataset) / seconds[-1]


def speed(bench: Bench) -> list[Row]:
    if not _has_gpu():
        return [{"what": "training and inference on a GPU", "ours": "not run: no GPU"}]
    data, rows = str(bench.yolo_copy("voc")), []
    best = {"compile": True, "channels_last": True, "cache": "ram", "workers": cores()}
    default, tuned = (
        bench.apart(peer_rate, data=data, project=str(bench.work), config="yolov8n", settings=own)[1]
        for own in ({}, best)
    )
    # The peer has neither paper's blocks, so all three models are set beside its YOLOv8n.
    variants = [("yolov8n", "defaults", []), ("yolov8n", "fast path", FAST)]
    variants += [(config, "graphs only", FAST[1:2]) for config in inference.MODELS[1:]]
    for index, (config, name, overrides) in enumerate(variants):
        rate = bench.apart(
            our_rate, data=data, out=str(bench.work / f"gpu-{index}"), config=config, overrides=overrides
        )[1]
        rows.append(versus(f"{config}, {name}; the peer's defaults", rate, default, "images/s"))
        rows.append(versus(f"{config}, {name}; the peer's best", rate, tuned, "images/s"))
    case = {"weights": str(bench.peer_weights), "data": str(bench.data / "bccd"), "cases": ["one 640 px image"]}
    other = bench.apart(inference.peer, **case)[1][0]
    for name, options in (("defaults", {}), ("CUDA graph", {"cuda_graph": True, "precision": "float16"})):
        rows.append(
            versus(f"predict, batch 1, {name}", bench.apart(inference.ours, **case, **options)[1][0], other, "ms")
        )
    return rows


def accuracy(bench: Bench) -> list[Row]:
    if not _has_gpu():
        return [{"what": "the fast path's AP against plain float32", "ours": "not run: no GPU"}]
    import detector

    rows = []
    for name, overrides in (("float32", ["train.precision=float32"]), ("fast path", FAST)):
        runs = (
            detector.train(
                bench.data / "bccd", bench.work / f"{name}{seed}", overrides=overrides, epochs=30, imgsz=320, seed=seed
            )
            for seed in range(3)
        )
        scores = [best["val/map"] for best in runs]
        rows.append(
            {"bccd, 30 epochs, three seeds": name, "AP": statistics.mean(scores), "spread": statistics.stdev(scores)}
        )
    return rows
