"""`check-data --weights`: the labels that a model takes to be wrong."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from detector.engine.predictor import Predictor
from detector.evaluation.detect_split import match_classes
from detector.evaluation.opinion import form_opinion
from detector.files import write_text
from detector.metrics.suspects import KINDS, rank_suspects
from detector.records import Split
from detector.report.suspects import suspects_page
from detector.report.tables import write_csv

Suspect = dict[str, Any]


def find_suspects(predictor: Predictor, split: Split) -> list[Suspect]:
    """Likeliest first. `box` and `class` are the label's, or the model's where a label is missing."""
    found = form_opinion(predictor, split)
    known = np.isin(np.arange(len(split.classes)), match_classes(predictor.classes, split.names))
    ranked, suspects = rank_suspects(split, found, known), []
    for kind, doubt, image, label, detection in zip(*(column.tolist() for column in ranked), strict=True):
        model = None
        if detection >= 0:
            model = _described(found, detection, split) | {"score": round(float(found.score[detection]), 4)}
        file = str(split.images.file[image])
        suspect = {"image": os.path.basename(file), "kind": KINDS[kind], "doubt": round(doubt, 4)}
        suspect |= _described(split.boxes, label, split) if label >= 0 else _described(found, detection, split)
        line = int(split.boxes.line[label]) if label >= 0 else 0
        place = {"file": file, "label_file": str(split.images.label_file[image]), "line": line or None}
        suspects.append(suspect | place | {"model": model})
    return suspects


def _described(table: Any, row: int, split: Split) -> dict[str, Any]:
    return {"box": table.xyxy[row].round(3).tolist(), "class": split.names[table.classes[row]]}


def write_suspects(page: Path, table: Path, split: Split, suspects: list[Suspect], predictor: Predictor) -> None:
    write_text(page, suspects_page(f"{len(suspects):,} suspect labels", split, suspects, predictor.read))
    listed = []
    for suspect in suspects:
        row = {key: suspect[key] for key in ("kind", "doubt", "image", "label_file", "line", "class")}
        row |= dict(zip(("x1", "y1", "x2", "y2"), suspect["box"], strict=True))
        listed.append(row | {f"model's {key}": (suspect["model"] or {}).get(key) for key in ("class", "score")})
    write_csv(table, listed)
