"""Which levels the peer's P2 model trains, as told by the gradient that its loss gives the class logits."""

from typing import Any

import numpy as np

from benchmarks.accuracy import TUNED
from benchmarks.common import Bench, Row, peer_model, time_peer_training
from detector.schema import STRIDES

_STEPS, _AVERAGED = 100, 20


def peer_shares(data: str, project: str, imgsz: int) -> list[list[float]]:
    """For each step from scratch, each level's share of the target scores."""
    model, shares = peer_model("yolov8n-p2.yaml"), list[list[float]]()
    points = [(imgsz // stride) ** 2 for stride in STRIDES.values()]

    def watch(module: Any, inputs: Any, output: Any) -> None:
        scores = output["scores"].detach().sigmoid()  # (B, K, A)

        def note(gradient: Any) -> None:
            # Cross-entropy's gradient is a constant times (score − target), and nearly all targets are 0.
            targets = scores - gradient / (gradient / scores).nanmedian()
            shares.append([float(level.sum() / targets.sum()) for level in targets.split(points, 2)])

        output["scores"].register_hook(note)

    model.add_callback("on_train_start", lambda trainer: trainer.model.model[-1].register_forward_hook(watch))
    settings = TUNED | {"cache": False, "amp": False}
    time_peer_training(model, "batch", _STEPS, data=data, project=project, imgsz=imgsz, **settings)
    return shares


def shares_by_size(bench: Bench) -> list[Row]:
    data, rows = str(bench.yolo_copy("voc")), []
    for imgsz in (192, 320, 640):
        shares = bench.apart(peer_shares, data=data, project=str(bench.work), imgsz=imgsz)[1]
        for when, steps in (("first", shares[:_AVERAGED]), ("last", shares[-_AVERAGED:])):
            means = {level: f"{abs(mean):.0%}" for level, mean in zip(STRIDES, np.mean(steps, 0), strict=True)}
            rows.append({"size": f"{imgsz} px", "steps": f"the {when} {_AVERAGED} of {_STEPS}", **means})
    return rows
