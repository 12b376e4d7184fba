"""A study's tables and plot."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detector.files import write_text
from detector.metrics.paired import RESAMPLES, bootstrap_half_width, paired_difference
from detector.report.evaluation import figure_titles
from detector.report.plots import plot_differences
from detector.report.tables import markdown_text, to_csv, to_latex, to_markdown, to_text

Seeds = dict[int, dict[str, Any]]  # each seed's figures

_METHOD = (
    "Figures are points, as mean ± standard deviation over the seeds. A difference is paired by seed with the "
    "first variant, and followed by its 95% interval (Student's t)."
)
_BOOTSTRAP = (
    "An interval marked * has fewer than two seeds behind it, and is a paired bootstrap over the scored images. It "
    "shows how much the difference depends on which images those are. It does not cover the noise of training, which "
    "is often larger, and it is too narrow if the images resemble one another, as a video's frames do."
)


class Column(NamedTuple):
    title: str
    unit: float = 100  # what the value is multiplied by
    paired: bool = True  # is compared with the baseline
    exact: bool = False  # is the same for every seed


def study_columns(protocol: str, classes: Sequence[str]) -> dict[str, Column]:
    """By key. `boat.map50` is one class's figure."""
    titles = figure_titles(protocol)
    columns = {key: Column(titles[key]) for key in ("precision", "recall", "map50", "map", "map_small")}
    columns["parameters"] = Column("parameters (M)", 1e-6, paired=False, exact=True)
    columns["gflops"] = Column("GFLOPs", 1, paired=False, exact=True)
    columns["latency_ms"] = Column("latency (ms)", 1, paired=False)
    by_class = product(classes, ("precision", "map50", "map"))
    return columns | {f"{name}.{key}": Column(f"{name} {titles[key]}") for name, key in by_class}


class _Figure(NamedTuple):
    """One figure of one variant, as a row of results.csv."""

    variant: str
    figure: str
    seeds: int
    mean: float | None
    spread: float | None
    difference: float | None
    half_width: float | None
    published: float | None
    interval_over: str | None  # seeds or images


def write_study(out: Path, study: Mapping[str, Any], results: Mapping[str, Mapping[str, Seeds]]) -> str:
    """`results` goes by dataset, variant and seed. Returns the tables as text."""
    numbers, tables, charts, notes = [], {}, {}, list[str]()
    columns = study_columns(study["protocol"], study["classes"])
    for index, (dataset, variants) in enumerate(results.items()):
        # The published figures are those of the first dataset.
        published: Any = {name: study["variants"][name]["published"] if index == 0 else {} for name in variants}
        figures, runs = list(_figures(variants, columns, published)), [*chain(*map(dict.values, variants.values()))]
        numbers += [{"dataset": dataset, "protocol": study["protocol"]} | figure._asdict() for figure in figures]
        notes += dict.fromkeys(f"Note on {dataset}: {note}" for run in runs for note in run["notes"])
        if any(figure.interval_over == "images" for figure in figures) and _BOOTSTRAP not in notes:
            notes.append(_BOOTSTRAP)
        subject = f"{dataset} {runs[0]['split']}" if runs else dataset
        for name, table in _tables(figures, variants, columns).items():
            tables[f"{subject}: {name} ({study['protocol']} protocol)"] = list(table.values())
        for title in (columns["map50"].title, columns["map"].title):
            paired = (row for row in figures if row.figure == title and row.difference is not None)
            charts[f"{subject}: {title}"] = {
                row.variant + _mark(row): (row.difference or 0, row.half_width) for row in paired
            }
    sections = [f"## {markdown_text(title)}\n\n{to_markdown(table)}" for title, table in tables.items()]
    sections += [f"{markdown_text(note)}\n" for note in notes]
    write_text(out / "results.md", "\n".join([f"# {markdown_text(study['title'])}\n\n{_METHOD}\n", *sections]))
    sections = [f"% {' '.join(title.split())}\n{to_latex(table)}" for title, table in tables.items()]
    write_text(out / "results.tex", "\n".join(sections))
    write_text(out / "results.csv", to_csv(numbers))
    plot_differences(charts, out / "results.png")
    return "\n".join([*(f"\n{title}\n{to_text(table)}" for title, table in tables.items()), "", *notes])


def figure_of(figures: Mapping[str, Any], key: str) -> float | None:
    """The value of one of `study_columns` among an evaluation's figures."""
    name, _, figure = key.rpartition(".")
    return (figures["per_class"].get(name, {}) if name else figures).get(figure)


def _values(seeds: Seeds, key: str, unit: float) -> dict[int, float]:
    found = {seed: figure_of(run, key) for seed, run in seeds.items()}
    return {seed: value * unit for seed, value in found.items() if value is not None}


def _figures(variants: Mapping[str, Seeds], columns: dict[str, Column], published: dict[str, Any]) -> Iterator[_Figure]:
    baseline = next(iter(variants.values()))
    for (variant, seeds), (key, column) in product(variants.items(), columns.items()):
        values = _values(seeds, key, column.unit)
        mean = statistics.mean(values.values()) if values else None
        spread = statistics.stdev(values.values()) if len(values) > 1 else None
        against = _values(baseline, key, column.unit) if column.paired and seeds is not baseline else {}
        difference, width = paired_difference(values, against)
        over = None if width is None else "seeds"
        if width is None and mean is not None and against:
            difference = mean - statistics.mean(against.values())
            width = bootstrap_half_width(_on_draws(seeds, key, column.unit), _on_draws(baseline, key, column.unit))
            over = None if width is None else "images"
        expected = published[variant].get(key)
        yield _Figure(variant, column.title, len(values), mean, spread, difference, width, expected, over)


def _on_draws(seeds: Seeds, key: str, unit: float) -> np.ndarray:
    """A figure on each draw of the images, as the mean over the seeds. It is NaN where there is none."""
    by_seed = [run.get("draws", {}).get(key, [None] * RESAMPLES) for run in seeds.values()]
    return unit * np.array(by_seed, float).mean(0)


def _mark(figure: _Figure) -> str:
    return " *" if figure.interval_over == "images" else ""


def _tables(figures: list[_Figure], variants: Mapping[str, Seeds], columns: dict[str, Column]) -> dict[str, Any]:
    """Each table's rows by variant."""
    means: dict[str, Any] = {name: {"variant": name, "seeds": len(runs) or "failed"} for name, runs in variants.items()}
    differences, beside = dict[str, Any](), dict[str, Any]()
    exact = {column.title for column in columns.values() if column.exact}
    for figure in figures:
        variant, title, _, mean, spread, change, width, published, _ = figure
        ours = "-" if mean is None else f"{mean:.2f}" if title in exact else f"{mean:.1f}"
        means[variant][title] = ours = ours if spread is None or title in exact else f"{ours} ± {spread:.1f}"
        if change is not None:
            interval = "" if width is None else f" ({change - width:+.1f} to {change + width:+.1f})"
            differences.setdefault(variant, {"variant": variant})[title] = f"{change:+.1f}{interval}{_mark(figure)}"
        if published is not None:
            beside.setdefault(variant, {"variant": variant})[title] = f"{ours} / {published:g}"
    named = {"results": means, "differences from the baseline": differences}
    named["ours / published, on the paper's data"] = beside
    return {name: table for name, table in named.items() if table}
