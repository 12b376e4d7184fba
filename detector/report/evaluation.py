"""An evaluation's tables, for the terminal, and its report: one self-contained page, with the tables as CSV."""

import os
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.images import read_image
from detector.files import BadFile, write_text
from detector.metrics.confusion import confusion, lost_ap
from detector.metrics.curves import Curve, sampled_precision
from detector.records import Detections, Kind, Split, rows
from detector.report import svg
from detector.report.tables import Rows, to_csv, to_text

Figures = Mapping[str, Any]

TITLES = {"precision": "precision", "recall": "recall", "map50": "mAP50", "map75": "mAP75", "map": "mAP50-95"}
TITLES |= {"map_small": "small", "map_medium": "medium", "map_large": "large"}
_ERRORS = {
    "class": "the right place, and the wrong class",
    "location": "the right class, at an IoU from 0.1 to 0.5",
    "duplicate": "an object that a better detection has found",
    "background": "any other false detection",
    "missed": "an object that no class or location error is near",
}
_WORST_IMAGES, _MOST_DRAWN, _MOST_CLASSES_IN_GRID = 8, 300, 120


def figure_tables(figures: Figures) -> dict[str, Rows]:
    protocol, per_class = figures["protocol"], figures["per_class"]
    titles = TITLES | ({"map": "moderate R40"} if protocol == "kitti" else {})
    shown = [key for key in titles if figures[key] is not None] or ["map"]
    overall = {"objects": sum(own["objects"] for own in per_class.values())} | dict(figures)
    tables: dict[str, Rows] = {
        "per_class": [
            {"class": name, "protocol": protocol, "objects": own["objects"]} | {titles[key]: own[key] for key in shown}
            for name, own in (("all", overall), *per_class.items())
            if own["objects"] or own is overall
        ]
    }
    if "kitti" in figures:
        tables["kitti"] = [
            {"class": name, "protocol": f"kitti {points.upper()}"}
            | {level: own[points] for level, own in levels.items()}
            for points in ("r40", "r11")
            for name, levels in figures["kitti"].items()
        ]
    if "robustness" in figures:
        tables["robustness"] = [
            {"sweep": own["sweep"], "strength": f"{own['strength']:g}", "protocol": protocol}
            | {titles[key]: own[key] for key in ("map50", "map") if key in shown}
            for own in figures["robustness"]
        ]
    return tables


def _facts(figures: Figures) -> list[str]:
    facts = [f"Split '{figures['split']}', {figures['images']:,} images, scored by the {figures['protocol']} protocol."]
    if figures["confidence"] is not None:
        facts.append(f"Precision and recall are at confidence {figures['confidence']:.3f}, where the mean F1 is best.")
    if "parameters" in figures:
        facts.append(
            "{parameters:,} parameters, {gflops:.2f} GFLOPs, {ms_per_image:.1f} ms per image.".format(**figures)
        )
        facts.append(f"Each point gives {'several classes' if figures['multi_label'] else 'its best class'}.")
    return facts


def describe(figures: Figures) -> str:
    notes = [f"Note: {note}" for note in figures["notes"]]
    return "\n\n".join([*map(to_text, figure_tables(figures).values()), "\n".join([*_facts(figures), *notes])])


def write_report(
    out: Path, subject: str, split: Split, detections: Detections, figures: Figures, curves: Mapping[str, Curve]
) -> Path:
    tables, confidence, names = (figure_tables(figures), figures["confidence"] or 0.0, [*split.classes, "(background)"])
    confused, rule = confusion(split, detections, confidence), "coco matching, IoU 0.5"
    tables["errors"] = [
        {"error": name, "protocol": rule, "meaning": _ERRORS[name], "count": own.errors, "mAP50 lost": own.ap}
        for name, own in lost_ap(split, detections).items()
    ]
    cells = np.argwhere(confused.matrix).tolist()
    tables["confusion"] = [
        {"true": names[row], "predicted": names[column], "protocol": rule, "count": int(confused.matrix[row, column])}
        for row, column in sorted(cells, key=lambda cell: -confused.matrix[*cell])
    ]
    for name, table in tables.items():
        write_text(out / f"{name}.csv", "\ufeff" + to_csv(table))  # without the mark, Excel misreads other scripts

    present = np.flatnonzero(confused.matrix.any(0) | confused.matrix.any(1))
    matrix = svg.heat_map([names[index] for index in present], confused.matrix[np.ix_(present, present)])
    worst = [
        index for index in np.argsort(-confused.mistakes, kind="stable")[:_WORST_IMAGES] if confused.mistakes[index]
    ]
    confident = rows(detections, detections.score >= confidence)
    pictures = "".join(_picture(split, confident, index, confused.mistakes[index]) for index in worst)
    at = f"At confidence {confidence:.3f}, by {rule}."
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(subject)}</title>',
        '<meta name="viewport" content="width=device-width">',
        f"<style>{Path(__file__).with_name('report.css').read_text(encoding='utf-8')}</style>",
        f"<h1>{escape(subject)}</h1><p>{escape(' '.join(_facts(figures)))}</p>",
        *(f"<p class=note>{escape(note)}</p>" for note in figures["notes"]),
        *(svg.table(tables[name]) for name in ("kitti", "per_class") if name in tables),
        f"<h2>Curves</h2><p>{'Moderate difficulty' if 'kitti' in tables else 'IoU 0.5'}.</p>{_curve_charts(curves)}",
        f"<h2>Where AP is lost</h2><p>The gain from mending one kind of error alone.</p>{svg.table(tables['errors'])}",
        f"<h2>Confusion</h2><p>Rows are true classes, and columns predicted ones. {at}</p>",
        matrix if len(present) <= _MOST_CLASSES_IN_GRID else svg.table(tables["confusion"][:_MOST_CLASSES_IN_GRID]),
        _robustness(tables["robustness"]) if "robustness" in tables else "",
        f"<h2>Worst images</h2><p>Truth is solid green, ignored regions grey, and predictions dashed pink. {at}</p>",
        f'<div class="row pictures">{pictures or "No image has a mistake."}</div></html>',
    ]
    write_text(out / "report.html", "\n".join(page))
    return out / "report.html"


def _curve_charts(curves: Mapping[str, Curve]) -> str:
    steps = np.linspace(0, 1, 101)
    # Some detectors' scores are not probabilities.
    confidences = steps * max([1.0, *(float(curve.score.max(initial=0)) for curve in curves.values())])
    charts = {
        ("recall", "precision"): {
            n: (steps, sampled_precision(c.recall, c.precision, steps)) for n, c in curves.items()
        },
        ("confidence", "F1"): {name: (confidences, curve.at(confidences)[2]) for name, curve in curves.items()},
    }
    drawn = (
        svg.line_chart(*axes, lines, tuple(np.mean(list(lines.values()), 0))) for axes, lines in charts.items() if lines
    )  # type: ignore[arg-type]
    return f"<div class=row>{''.join(drawn)}</div>"


def _robustness(table: Rows) -> str:
    charts = []
    for sweep in dict.fromkeys(row["sweep"] for row in table):
        own = [row for row in table if row["sweep"] == sweep]
        strengths = np.array([float(row["strength"]) for row in own])
        lines = {key: (strengths, np.array([row[key] or 0 for row in own])) for key in list(own[0])[3:]}
        charts.append(svg.line_chart(sweep, "mAP", lines))
    return f"<h2>Robustness</h2><div class=row>{''.join(charts)}</div>{svg.table(table)}"


def _picture(split: Split, detections: Detections, index: int, mistakes: int) -> str:
    truth = rows(split.boxes, np.flatnonzero(split.boxes.image == index)[:_MOST_DRAWN])
    found = rows(detections, np.flatnonzero(detections.image == index)[:_MOST_DRAWN])
    names, file = [*split.classes, "DontCare"], str(split.images.file[index])
    styles = np.where(truth.kind == Kind.OBJECT, "true", "ignored")
    boxes = [(style, box, names[own]) for style, box, own in zip(styles, truth.xyxy, truth.classes, strict=True)]
    labels = [f"{names[own]} {score:.2f}" for own, score in zip(found.classes, found.score, strict=True)]
    boxes += [("predicted", box, label) for box, label in zip(found.xyxy, labels, strict=True)]
    try:
        image = read_image(file)
    except BadFile:
        image = None
    size = split.images.size[index]
    extent = size if size.all() else np.concatenate([truth.xyxy, found.xyxy])[:, 2:].max(0).clip(min=1)
    return svg.annotated(image, extent, boxes, f"{os.path.basename(file)}: {mistakes} missed or false")
