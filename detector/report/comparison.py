"""The tables and plots that set several runs side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detector.files import write_text
from detector.report.colours import PALETTE
from detector.report.figures import short
from detector.report.plots import for_print, new_figure, save_for_print
from detector.report.tables import Rows, markdown_text, to_latex, to_markdown, to_text, write_csv

PICTURES = "differences.png"

Figures = Mapping[str, Mapping[str, Any]]  # each run's, by its name
Histories = Mapping[str, Sequence[Mapping[str, float]]]  # each run's rows of metrics.csv

_METHOD = (
    "AP is by the COCO protocol, over all confidences: mAP50 at IoU 0.5, and the others as means from 0.5 to 0.95. "
    "Precision and recall are at IoU 0.5 and each run's own confidence, where its mean F1 is best. Latency is from one "
    "decoded picture to its boxes, at confidence 0.25, on {device}. Each run is one seed, so a small gap may be noise."
)
_COLUMNS = {"map": "mAP50-95", "map50": "mAP50", "map_small": "small", "precision": "precision", "recall": "recall"}
_COLUMNS |= {"confidence": "confidence", "imgsz": "imgsz", "parameters": "parameters"}


def comparison_files(out: Path) -> list[Path]:
    tables = [out / name for name in ("comparison.md", "comparison.tex", "summary.csv", "per_class.csv")]
    return [*tables, out / PICTURES, *for_print(out, "curves"), *for_print(out, "trade-off")]


def write_comparison(out: Path, subject: str, device: str, figures: Figures, histories: Histories) -> str:
    """Returns the tables as text."""
    summary = [
        {"run": name}
        | {title: own[key] for key, title in _COLUMNS.items()}
        | {"GFLOPs": own["gflops"], "latency (ms)": own["latency_ms"]}
        for name, own in figures.items()
    ]
    tables: dict[str, Rows] = {"summary": summary, "per_class": _per_class(figures)}
    notes = [_METHOD.format(device=device)]
    notes += [f"Note on {name}: {note}" for name, own in figures.items() for note in own["notes"]]
    for name, table in tables.items():
        write_csv(out / f"{name}.csv", table)
    write_text(out / "comparison.tex", "\n".join(map(to_latex, tables.values())))

    colours = dict(zip(figures, PALETTE, strict=False))
    _plot_trade_off(out, figures, colours, device)
    pictures = ["trade-off.png", PICTURES]
    if histories:
        _plot_curves(out, histories, colours)
        pictures.insert(0, "curves.png")
    sections = [f"# {markdown_text(subject)}", *map(to_markdown, tables.values()), *map(markdown_text, notes)]
    write_text(out / "comparison.md", "\n\n".join([*sections, *(f"![]({name})" for name in pictures)]) + "\n")
    return "\n\n".join([subject, *map(to_text, tables.values()), *notes])


def _per_class(figures: Figures) -> Rows:
    classes = next(iter(figures.values()))["per_class"]
    return [
        {"class": label, "objects": own["objects"]}
        | {f"{name} mAP50-95": run["per_class"][label]["map"] for name, run in figures.items()}
        for label, own in classes.items()
        if own["objects"]
    ]


def _plot_curves(out: Path, histories: Histories, colours: Mapping[str, str]) -> None:
    charts = [("epoch", "val/map", "mAP50-95"), ("epoch", "val/map50", "mAP50"), ("seconds", "val/map", "mAP50-95")]
    losses = dict.fromkeys(key for history in histories.values() for row in history for key in row)
    charts += [("epoch", key, f"training loss: {key[6:]}") for key in losses if key.startswith("train/")]
    figure, panels = new_figure(len(charts), 3)
    lines = {}
    for axes, (x, y, title) in zip(panels, charts, strict=True):
        for name, history in histories.items():
            if points := [(row[x], row[y]) for row in history if x in row and y in row]:
                (lines[name],) = axes.plot(*zip(*points, strict=True), ".-", color=colours[name], markersize=4)
        axes.set(xlabel=x, title=title, xlim=0)
    figure.legend(lines.values(), map(short, lines), loc="outside upper center", ncols=5, frameon=False)
    save_for_print(figure, out, "curves")


def _plot_trade_off(out: Path, figures: Figures, colours: Mapping[str, str], device: str) -> None:
    figure, panels = new_figure(2, 2, (5, 4))
    costs = {f"latency on {device} (ms)": ("latency_ms", 1), "parameters (M)": ("parameters", 1e-6)}
    dots = {}
    for axes, (title, (key, unit)) in zip(panels, costs.items(), strict=True):
        for name, own in figures.items():
            (dots[name],) = axes.plot((own[key] or 0) * unit, 100 * (own["map"] or 0), "o", color=colours[name], ms=9)
        axes.set(xlabel=title, ylabel="mAP50-95 (points)")
        axes.margins(0.2)
    figure.legend(dots.values(), map(short, dots), loc="outside upper center", ncols=4, frameon=False)
    save_for_print(figure, out, "trade-off")
