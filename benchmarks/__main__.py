"""python -m benchmarks --data FOLDER [NAME ...]"""

import argparse
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import cv2
import torch

from benchmarks import (
    accuracy,
    baselines,
    commands,
    finetuning,
    gpu,
    indexing,
    inference,
    levels,
    operations,
    recipe,
    resizing,
    scoring,
    suspects,
    training,
)
from benchmarks.common import Bench
from detector.files import write_text
from detector.machine import cores
from detector.report.tables import to_markdown

BENCHMARKS = {
    "finetune": finetuning.equal_epochs,
    "finetune-race": finetuning.quarter_time,
    "finetune-known": finetuning.known_classes,
    "finetune-few": finetuning.few_images,
    "finetune-long": finetuning.long_run,
    "keep-classes": finetuning.kept_classes,
    "imagenet": finetuning.imagenet_start,
    "loader": training.loader,
    "loss": training.loss,
    "step": training.step,
    "blocks": training.blocks,
    "scoring": scoring.coco,
    "indexing": indexing.indexing,
    "inference": inference.speed,
    "sparse": inference.sparse,
    "exports": inference.exports,
    "tiles": inference.tiles,
    "resizing": resizing.bilinear,
    "bccd": accuracy.bccd,
    "voc": accuracy.voc,
    "baselines": baselines.race,
    "parity": baselines.parity,
    "suspects": suspects.planted_errors,
    "commands": commands.whole_commands,
    "operations": operations.one_step,
    "levels": levels.shares_by_size,
    "recipe": recipe.shares,
    "stock": recipe.against_stock,
    "gpu": gpu.speed,
    "gpu-accuracy": gpu.accuracy,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(BENCHMARKS)} (default: all for the CPU)")
    parser.add_argument("--data", type=Path, required=True, help="holds the datasets, scored and weights")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="tables, plots and trained models")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = f"torch {version('torch')}, OpenCV {cv2.__version__}, ultralytics {version('ultralytics')}"
    machine = f"{cores()} {platform.machine()} cores ({torch.backends.cpu.get_cpu_capability()}), {device}; {versions}"
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(arguments.data.resolve(), Path(work), arguments.out.resolve())
        for name in arguments.names or [name for name in BENCHMARKS if not name.startswith("gpu")]:
            text = f"## {name}\n\n{machine}\n\n{to_markdown(BENCHMARKS[name](bench))}"
            write_text(arguments.out / f"{name}.md", text)
            print(text, flush=True)


if __name__ == "__main__":
    main()
