"""An evaluation's tables, for the terminal, and its report: one self-contained page, with the tables as CSV."""

import os
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from itertools import product
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np

from detector.files import write_json, write_text
from detector.metrics.confusion import confusion, lost_ap
from detector.metrics.curves import Curve
from detector.records import Detections, Kind, Split, rows
from detector.report import svg
from detector.report.figures import plot_by_class, plot_confusion
from detector.report.plots import for_print
from detector.report.tables import Rows, to_text, write_csv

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
    for aim, by_class in figures["operating_points"].items():
        for name, point in by_class.items():
            numbers = {"threshold": point["confidence"], "precision": point["precision"], "recall": point["recall"]}
            tables["thresholds"].append({"class": name, "aim": aim} | numbers | {"F1": point["f1"]})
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
    if figures["thresholds"]:
        facts.append("Thresholds are chosen on these images, so expect a little less of them on others.")
    if "parameters" in figures:
        facts += ["{parameters:,} parameters, {gflops:.2f} GFLOPs, {ms_per_image:.1f} ms per image.".format(**figures)]
        facts += [f"Each point gives {'several classes' if figures['multi_label'] else 'its best class'}."]
    return facts


def describe(figures: Figures) -> str:
    notes = [f"Note: {note}" for note in figures["notes"]]
    return "\n\n".join([*map(to_text, figure_tables(figures).values()), "\n".join([*_facts(figures), *notes])])


def report_files(out: Path, protocol: str, robustness: bool) -> list[Path]:
    """What `write_report` will write."""
    tables = ["per_class", "errors", "confusion", "thresholds", "pr", "f1"]
    if protocol == "kitti":
        tables.append("kitti")
    if robustness:
        tables.append("robustness")
    plots = [path for name in ("pr", "f1", "confusion") for path in for_print(out, name)]
    return [out / "report.html", out / "thresholds.json", *plots, *(out / f"{name}.csv" for name in tables)]


def write_report(
    out: Path, subject: str, split: Split, detections: Detections, figures: Figures, curves: Mapping[str, Curve]
) -> Path:
    tables, confidence, names = figure_tables(figures), figures["confidence"] or 0.0, [*split.classes, "(background)"]
    matrix, mistakes = confusion(split, detections, confidence)
    tables.setdefault("thresholds", [])
    tables["errors"] = [
        {"error": name, "protocol": _RULE, "meaning": _ERRORS[name], "count": count, "mAP50 lost": lost}
        for name, (count, lost) in lost_ap(split, detections).items()
    ]
    tables["confusion"] = [
        {"true": names[row], "predicted": names[column], "protocol": _RULE, "count": int(matrix[row, column])}
        for row, column in sorted(np.argwhere(matrix).tolist(), key=lambda cell: -matrix[*cell])
    ]
    curve_rule = "moderate difficulty" if "kitti" in tables else "IoU 0.5"
    charts = _charts(curves)
    for name, (title, axis_names, xs, lines) in charts.items():
        plot_by_class(out, name, f"{title}, at {curve_rule}", axis_names, xs, lines)
        tables[name] = [
            {"class": label, axis_names[0]: round(x, 6), axis_names[1]: y}
            for label, ys in lines.items()
            for x, y in zip(xs.tolist(), ys.tolist(), strict=True)
        ]
    write_json(out / "thresholds.json", figures["thresholds"])
    for name, table in tables.items():
        write_csv(out / f"{name}.csv", table)

    present, confident = np.flatnonzero(matrix.any(0) | matrix.any(1)), rows(detections, detections.score >= confidence)
    present = present if len(present) else np.array([len(names) - 1])
    shown, counts = [names[index] for index in present], matrix[np.ix_(present, present)]
    plot_confusion(out, f"At confidence {confidence:.3f} and IoU 0.5", shown, counts)
    grid = svg.heat_map(shown, counts)
    worst = [index for index in np.argsort(-mistakes, kind="stable")[:_WORST_IMAGES] if mistakes[index]]
    body = Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).substitute(
        {"facts": escape(" ".join(_facts(figures))), "confidence": f"{confidence:.3f}"},
        rule=_RULE,
        notes="".join(f"<p class=note>{escape(note)}</p>" for note in figures["notes"]),
        figures="".join(svg.table(tables[name]) for name in ("kitti", "per_class") if name in tables),
        curve_rule=curve_rule,
        curves="".join(
            svg.line_chart(x_name, xs, y_name, lines, with_mean=len(lines) > 1)
            for _, (x_name, y_name), xs, lines in charts.values()
            if lines
        ),
        thresholds=svg.table(tables["thresholds"]) if tables.get("thresholds") else "",
        errors=svg.table(tables["errors"]),
        confusion=grid if len(present) <= _MOST_IN_GRID else svg.table(tables["confusion"][:_MOST_IN_GRID]),
        robustness=_robustness(tables["robustness"]) if "robustness" in tables else "",
        pictures="".join(_picture(split, confident, i, mistakes[i]) for i in worst) or "No image has a mistake.",
    )
    write_text(out / "report.html", svg.page(subject, body))
    return out / "report.html"


class _Chart(NamedTuple):
    title: str
    axis_names: tuple[str, str]
    xs: np.ndarray
    lines: dict[str, np.ndarray]  # by class


def _charts(curves: Mapping[str, Curve]) -> dict[str, _Chart]:
    recalls = np.linspace(0, 1, 101)
    # Some detectors' scores are not probabilities.
    confidences = recalls * max((float(curve.score.max(initial=1)) for curve in curves.values()), default=1)
    precision = {name: curve.precision_at(recalls) for name, curve in curves.items()}
    f1 = {name: curve.at(confidences)[2] for name, curve in curves.items()}
    return {
        "pr": _Chart("Precision over all confidences", ("recall", "precision"), recalls, precision),
        "f1": _Chart("F1 by confidence", ("confidence", "F1"), confidences, f1),
    }


def _robustness(table: Rows) -> str:
    charts = []
    for sweep in dict.fromkeys(row["sweep"] for row in table):
        points = [row for row in table if row["sweep"] == sweep]
        strengths = np.array([float(row["strength"]) for row in points])
        lines = {key: np.array([row[key] or 0 for row in points]) for key in list(points[0])[3:]}
        charts.append(svg.line_chart(sweep, strengths, "mAP", lines))
    return f"<h2>Robustness</h2><p>AP over all confidences.</p><div class=row>{''.join(charts)}</div>{svg.table(table)}"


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
