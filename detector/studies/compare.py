"""`compare`: several runs on the same images, as a paper's tables and figures."""

import csv
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from detector import log
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.images import encode_image
from detector.engine.selection import Selection
from detector.errors import BadFile, UserError
from detector.evaluation.detect_split import latency_ms
from detector.evaluation.subject import Model
from detector.files import Paths, read_lines, short_names, write_bytes
from detector.metrics import score
from detector.metrics.confusion import confusion
from detector.outputs import check_outputs
from detector.records import Detections, rows
from detector.report import comparison
from detector.report.colours import PALETTE
from detector.report.drawing import grid, panel
from detector.training.run_folder import recorded_data

_PICTURES = 6


def compare(
    runs: Sequence[Path],
    out: Path,
    data: Paths | None = None,
    split: str | None = None,
    overwrite: bool = False,
    **predictor_options: Any,
) -> str:
    """Each of `runs` is a run's folder, whose best.pt is scored, or a model's file. Returns the tables as text."""
    if not 2 <= len(set(map(Path.resolve, runs))) == len(runs) <= len(PALETTE):
        raise UserError(f"Give from 2 to {len(PALETTE)} different runs to compare.")
    if missing := [run for run in runs if not run.exists()]:
        raise BadFile(missing[0], "no such file or folder")
    named = dict(zip(short_names(runs), runs, strict=True))
    weights = {name: run / "best.pt" if (run / "best.pt").exists() else run for name, run in named.items()}
    folders = {name: run if run.is_dir() else run.parent for name, run in named.items()}
    if (out / "run.json").exists():
        raise BadFile(out, "is a run's folder, which has curves of its own. Choose another --out.")
    histories = {name: _history(own / "metrics.csv") for name, own in folders.items() if (own / "metrics.csv").exists()}
    dataset = Dataset(data or recorded_data(next(iter(folders.values()))))
    models = {name: Model(dataset, file, split, **predictor_options) for name, file in weights.items()}
    first = next(iter(models.values()))
    if any(not np.array_equal(model.split.images.file, first.split.images.file) for model in models.values()):
        raise UserError("These runs were validated on different images. Name one split for all with --split.")
    if not len(first.split.boxes.image):
        raise BadFile(dataset.path, f"the split '{first.split_name}' has no labels to score")
    refuse_writing_into(out, [first.split])
    inputs = chain(weights.values(), (own / "metrics.csv" for own in folders.values()), dataset.files())
    check_outputs(comparison.comparison_files(out), inputs, overwrite)

    figures, found = {}, {}
    for name, model in models.items():
        log.info("Scoring %s", weights[name])
        found[name], facts = model.detect()
        model.predictor.selection = Selection()
        facts |= {"latency_ms": latency_ms(model.predictor, first.split), "imgsz": int(model.predictor.imgsz.max())}
        figures[name] = score(first.split, found[name]).figures | facts
    write_bytes(out / comparison.PICTURES, encode_image(_differences(first, found, figures), ".png"))
    subject = f"{dataset.path.name} {first.split_name}, {len(first.split):,} images"
    return comparison.write_comparison(out, subject, str(first.predictor.runtime.device), figures, histories)


def _history(file: Path) -> list[dict[str, float]]:
    try:
        table = csv.DictReader(line for _, line in read_lines(file))
        history = [{key: float(value) for key, value in row.items() if value} for row in table]
    except (TypeError, ValueError) as error:
        raise BadFile(file, f"is not as training wrote it: {error}") from error
    return history


def _differences(first: Model, found: dict[str, Detections], figures: dict[str, Any]) -> np.ndarray:
    """The images on which the models' numbers of mistakes lie farthest apart. Each model is at its best confidence."""
    split = first.split
    confidences = {name: own["confidence"] or 0.0 for name, own in figures.items()}
    mistakes = {name: confusion(split, found[name], confidences[name]).mistakes for name in found}
    counts = np.array(list(mistakes.values()))  # (models, images)
    table = []
    for index in np.lexsort((-counts.max(0), -np.ptp(counts, axis=0)))[:_PICTURES]:
        image, file = first.predictor.read(str(split.images.file[index])), Path(split.images.file[index])
        row = [(f"labels of {file.name}", panel(image, rows(split.boxes, split.boxes.image == index), split.names))]
        for name, own in found.items():
            confident = rows(own, (own.image == index) & (own.score >= confidences[name]))
            title = f"{name}: {mistakes[name][index]} wrong at conf {confidences[name]:.2f}, IoU 0.5"
            row.append((title, panel(image, confident, split.names)))
        table.append(row)
    return grid(table)
