"""An evaluation's tables, for the terminal, and its report: one self-contained page, with the tables as CSV."""

import os
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from itertools import product
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from detector.files import write_text
from detector.metrics.confusion import confusion, lost_ap
from detector.metrics.curves import Curve
from detector.records import Detections, Kind, Split, rows
from detector.report import svg
from detector.report.tables import Rows, to_csv, to_text

Figures = Mapping[str, Any]

_ERRORS = {
    "class": "the right place, and the wrong class",
    "location": "the right class, at an IoU from 0.1 to 0.5",
    "duplicate": "an object that a better detection has found",
    "background": "any other false detection",
    "missed": "an object that no class or location error is near",
}
_RULE = "coco matching, IoU 0.5"
_WORST_IMAGES, _MOST_DRAWN, _MOST_IN_GRID = 8, 300, 120


def figure_titles(protocol: str) -> dict[str, str]:
    overall = "moderate R40" if protocol == "kitti" else "mAP50-95"
    titles = {"precision": "precision", "recall": "recall", "map50": "mAP50", "map75": "mAP75", "map": overall}
    return titles | {"map_small": "small", "map_medium": "medium", "map_large": "large"}


def figure_tables(figures: Figures) -> dict[str, Rows]:
    protocol, per_class = figures["protocol"], figures["per_class"]
    titles = figure_titles(protocol)
    shown = [key for key in titles if figures[key] is not None] or ["map"]

    def row(values: Figures, labels: dict[str, Any]) -> dict[str, Any]:
        return labels | {titles[key]: values[key] for key in shown if key in values}

    tables = defaultdict[str, Any](list)
    overall = {"objects": sum(values["objects"] for values in per_class.values()), **figures}
    for name, values in [("all", overall), *(item for item in per_class.items() if item[1]["objects"])]:
        tables["per_class"].append(row(values, {"class": name, "protocol": protocol, "objects": values["objects"]}))
    for points, (name, levels) in product(("r40", "r11"), figures.get("kitti", {}).items()):
        by_level = {level: ap[points] for level, ap in levels.items()}
        tables["kitti"].append({"class": name, "protocol": f"kitti {points.upper()}"} | by_level)
    for point in figures.get("robustness", ()):
        labels = {"sweep": point["sweep"], "strength": f"{point['strength']:g}", "protocol": protocol}
        tables["robustness"].append(row(point, labels))
    return dict(tables)


def _facts(figures: Figures) -> list[str]:
    facts = [f"Split '{figures['split']}', {figures['images']:,} images, scored by the {figures['protocol']} protocol."]
    if figures["confidence"] is not None:
        facts.append(f"Precision and recall are at confidence {figures['confidence']:.3f}, where the mean F1 is best.")
    if "parameters" in figures:
        facts += ["{parameters:,} parameters, {gflops:.2f} GFLOPs, {ms_per_image:.1f} ms per image.".format(**figures)]
        facts += [f"Each point gives {'several classes' if figures['multi_label'] else 'its best class'}."]
    return facts


def describe(figures: Figures) -> str:
    notes = [f"Note: {note}" for note in figures["notes"]]
    return "\n\n".join([*map(to_text, figure_tables(figures).values()), "\n".join([*_facts(figures), *notes])])


def report_files(out: Path, protocol: str, robustness: bool) -> list[Path]:
    """What `write_report` will write."""
    tables = ["per_class", "errors", "confusion"]
    if protocol == "kitti":
        tables.append("kitti")
    if robustness:
        tables.append("robustness")
    return [out / "report.html", *(out / f"{name}.csv" for name in tables)]


def write_report(
    out: Path, subject: str, split: Split, detections: Detections, figures: Figures, curves: Mapping[str, Curve]
) -> Path:
    tables, confidence, names = figure_tables(figures), figures["confidence"] or 0.0, [*split.classes, "(background)"]
    matrix, mistakes = confusion(split, detections, confidence)
    tables["errors"] = [
        {"error": name, "protocol": _RULE, "meaning": _ERRORS[name], "count": count, "mAP50 lost": lost}
        for name, (count, lost) in lost_ap(split, detections).items()
    ]
    tables["confusion"] = [
        {"true": names[row], "predicted": names[column], "protocol": _RULE, "count": int(matrix[row, column])}
        for row, column in sorted(np.argwhere(matrix).tolist(), key=lambda cell: -matrix[*cell])
    ]
    for name, table in tables.items():
        write_text(out / f"{name}.csv", "\ufeff" + to_csv(table))  # without the mark, Excel misreads other scripts

    present, confident = np.flatnonzero(matrix.any(0) | matrix.any(1)), rows(detections, detections.score >= confidence)
    grid = svg.heat_map([names[index] for index in present], matrix[np.ix_(present, present)])
    worst = [index for index in np.argsort(-mistakes, kind="stable")[:_WORST_IMAGES] if mistakes[index]]
    page = Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).substitute(
        {"subject": escape(subject), "facts": escape(" ".join(_facts(figures))), "confidence": f"{confidence:.3f}"},
        rule=_RULE,
        notes="".join(f"<p class=note>{escape(note)}</p>" for note in figures["notes"]),
        figures="".join(svg.table(tables[name]) for name in ("kitti", "per_class") if name in tables),
        curve_rule="Moderate difficulty" if "kitti" in tables else "IoU 0.5",
        curves=_curve_charts(curves) if curves else "",
        errors=svg.table(tables["errors"]),
        confusion=grid if len(present) <= _MOST_IN_GRID else svg.table(tables["confusion"][:_MOST_IN_GRID]),
        robustness=_robustness(tables["robustness"]) if "robustness" in tables else "",
        pictures="".join(_picture(split, confident, i, mistakes[i]) for i in worst) or "No image has a mistake.",
    )
    write_text(out / "report.html", page)
    return out / "report.html"


def _curve_charts(curves: Mapping[str, Curve]) -> str:
    recalls = np.linspace(0, 1, 101)
    # Some detectors' scores are not probabilities.
    confidences = recalls * max(float(curve.score.max(initial=1)) for curve in curves.values())
    precision = {name: curve.precision_at(recalls) for name, curve in curves.items()}
    f1 = {name: curve.at(confidences)[2] for name, curve in curves.items()}
    charts = ("recall", recalls, "precision", precision), ("confidence", confidences, "F1", f1)
    return "".join(svg.line_chart(*chart, with_mean=len(curves) > 1) for chart in charts)


def _robustness(table: Rows) -> str:
    charts = []
    for sweep in dict.fromkeys(row["sweep"] for row in table):
        points = [row for row in table if row["sweep"] == sweep]
        strengths = np.array([float(row["strength"]) for row in points])
        lines = {key: np.array([row[key] or 0 for row in points]) for key in list(points[0])[3:]}
        charts.append(svg.line_chart(sweep, strengths, "mAP", lines))
    return f"<h2>Robustness</h2><div class=row>{''.join(charts)}</div>{svg.table(table)}"


def _picture(split: Split, detections: Detections, index: int, mistakes: int) -> str:
    truth = rows(split.boxes, np.flatnonzero(split.boxes.image == index)[:_MOST_DRAWN])
    found = rows(detections, np.flatnonzero(detections.image == index)[:_MOST_DRAWN])
    names, file = [*split.classes, "DontCare"], str(split.images.file[index])
    styles = np.where(truth.kind == Kind.OBJECT, "true", "ignored")
    boxes = [(style, box, names[label]) for style, box, label in zip(styles, truth.xyxy, truth.classes, strict=True)]
    labels = [f"{names[label]} {score:.2f}" for label, score in zip(found.classes, found.score, strict=True)]
    boxes += [("predicted", box, label) for box, label in zip(found.xyxy, labels, strict=True)]
    size = split.images.size[index]
    extent = size if size.all() else np.concatenate([truth.xyxy, found.xyxy])[:, 2:].max(0).clip(min=1)
    return svg.annotated(file, extent, boxes, f"{os.path.basename(file)}: {mistakes} missed or false")
