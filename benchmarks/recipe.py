"""What each part of the default recipe earns, and how it compares with the stock one. Each run has one core."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.common import Bench, Row
from detector.machine import cores

WITHOUT = {
    "default": [],
    "AdamW in place of Muon": ["optimizer=adamw"],
    "full size throughout": ["schedule.sizes=[1.0]"],
    "class weight 0.5": ["loss.class_weight=0.5"],
    "no hold": ["schedule.hold=0"],
    "batch-norm momentum 0.03": ["train.norm_momentum=0.03"],
}

Job = tuple[str, str, dict[str, Any]]  # row, column, and the arguments of `detector.train`


def one_run(**arguments: Any) -> tuple[float, float]:
    import cv2
    import torch

    import detector

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    train, began = detector.train, time.process_time()
    return train(device="cpu", **arguments)["val/map"], time.process_time() - began


def _table(bench: Bench, jobs: list[Job]) -> list[Row]:
    def run(index: int) -> tuple[float, float]:
        row, column, own = jobs[index]
        own = own | {"data": str(bench.data / own["data"]), "out": str(bench.work / f"{index} {row}")}
        result = bench.apart(one_run, **own | {"overrides": ["schedule.validate_every=50", *own.get("overrides", [])]})[
            1
        ]
        print(row, column, result, flush=True)
        return result

    cells: dict[str, dict[str, list[tuple[float, float]]]] = {}
    with ThreadPoolExecutor(cores()) as pool:
        for (row, column, _), result in zip(jobs, pool.map(run, range(len(jobs))), strict=True):
            cells.setdefault(row, {}).setdefault(column, []).append(result)

    def cell(results: list[tuple[float, float]]) -> str:
        return f"{', '.join(f'{ap:.3f}' for ap, _ in results)} in {statistics.mean(own for _, own in results):.0f} s"

    return [
        {"AP and CPU time": row} | {column: cell(own) for column, own in found.items()} for row, found in cells.items()
    ]


def shares(bench: Bench) -> list[Row]:
    runs = [("voc, 192 px, 4 epochs", {"data": "voc", "imgsz": 192, "epochs": 4, "seed": 0})]
    runs += [("bccd, 320 px, 10 epochs", {"data": "bccd", "imgsz": 320, "epochs": 10, "seed": seed}) for seed in (0, 1)]
    return _table(
        bench, [(name, column, own | {"overrides": change}) for column, own in runs for name, change in WITHOUT.items()]
    )


def against_stock(bench: Bench) -> list[Row]:
    run = {"data": "bccd", "imgsz": 160, "epochs": 200, "overrides": ["scoring.multi_label=false"]}
    name = "a long run: bccd, 160 px, 200 epochs"
    return _table(bench, [(name, recipe, run | {"config": f"recipes/{recipe}"}) for recipe in ("default", "stock")])
