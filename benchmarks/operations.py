"""How many operations one training step of YOLOv8n asks of a GPU, views and allocations aside. No GPU is needed."""

import contextlib
from collections import Counter
from typing import Any
from unittest.mock import patch

from benchmarks.common import Bench, Row, peer_model

_UPDATE = "optimiser and average"


def ours(data: str, precision: str) -> dict[str, int]:
    """On the tests' second device, which takes the paths that a GPU takes."""
    import importlib

    importlib.import_module("tests.second_device")
    steps = importlib.import_module("tests.test_second_device").steps
    work = steps(data, "pretend", [], [f"train.precision={precision}"])[2]
    return {"all": work["start"], _UPDATE: work["update"]}


def peer(data: str, project: str, optimizer: str) -> dict[str, int]:
    """On the CPU, with the mixed precision and the list operators that PyTorch would give it on a GPU."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = function.overloadpacket.__name__
            if function.namespace == "aten" and not function.is_view and "empty" not in name and name != "_unsafe_view":
                counts.update(parts)
            return function(*args, **(kwargs or {}))

    def begin(trainer: Any) -> None:
        counts.clear()
        parts[:] = ["all"]
        batches.append(counting.enter_context(Counting()))

    def end(trainer: Any) -> None:
        counting.close()
        if len(batches) == 3:
            raise InterruptedError

    def set_up(trainer: Any) -> None:
        trainer.optimizer.register_step_pre_hook(lambda *_: parts.append(_UPDATE))
        trainer.model.predict = torch.autocast("cpu", torch.bfloat16)(trainer.model.predict)

    counts, parts, batches, counting = Counter[str](), list[str](), list[object](), contextlib.ExitStack()
    model = peer_model("yolov8n.yaml")
    for event, callback in (("on_train_start", set_up), ("on_train_batch_start", begin), ("on_train_batch_end", end)):
        model.add_callback(event, callback)
    with_lists = patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", return_value=["cpu"])
    with with_lists, contextlib.suppress(InterruptedError):
        settings = {"imgsz": 64, "batch": 4, "nbs": 4, "optimizer": optimizer, "device": "cpu", "plots": False}
        model.train(data=data, project=project, pretrained=False, **settings)
    return dict(counts)


def one_step(bench: Bench) -> list[Row]:
    data = str(bench.yolo_copy("bccd"))
    rows = [
        {"trainer": f"detector, {own}"} | bench.apart(ours, data=data, precision=own)[1]
        for own in ("bfloat16", "float16")
    ]
    for optimizer in ("AdamW", "MuSGD"):
        counts = bench.apart(peer, data=data, project=str(bench.work), optimizer=optimizer)[1]
        rows.append({"trainer": f"peer, {optimizer}"} | counts)
    return rows
