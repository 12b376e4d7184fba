"""A study's tables and plot."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from detector.files import write_text
from detector.metrics.paired import paired_difference
from detector.report.evaluation import TITLES
from detector.report.plots import plot_differences
from detector.report.tables import to_csv, to_latex, to_markdown, to_text

Seeds = Mapping[int, Mapping[str, Any]]  # each seed's figures

_ACCURACY = ("precision", "recall", "map50", "map", "map_small")
_PER_CLASS = ("precision", "map50", "map")
_COSTS = {"parameters": ("parameters (M)", 1e-6), "gflops": ("GFLOPs", 1), "latency_ms": ("latency (ms)", 1)}
_METHOD = (
    "Figures are points, as mean ± standard deviation over the seeds. A difference is paired by seed with the "
    "first variant, and followed by its 95% interval (Student's t)."
)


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


def write_study(out: Path, study: Mapping[str, Any], results: Mapping[str, Mapping[str, Seeds]]) -> str:
    """`results` goes by dataset, variant and seed. Returns the tables as text."""
    numbers, tables, charts = [], {}, {}
    for index, (dataset, variants) in enumerate(results.items()):
        figures = list(_figures(study, variants, with_published=index == 0))
        numbers += [{"dataset": dataset, "protocol": study["protocol"]} | own._asdict() for own in figures]
        for name, table in _tables(figures, variants).items():
            tables[f"{dataset}: {name} ({study['protocol']} protocol)"] = list(table.values())
        for title in (TITLES["map50"], TITLES["map"]):
            paired = (own for own in figures if own.figure == title and own.difference is not None)
            charts[f"{dataset}: {title}"] = {own.variant: (own.difference or 0, own.half_width) for own in paired}
    sections = [f"## {title}\n\n{to_markdown(table)}" for title, table in tables.items()]
    write_text(out / "results.md", "\n".join([f"# {study['title']}\n\n{_METHOD}\n", *sections]))
    sections = [f"% {' '.join(title.split())}\n{to_latex(table)}" for title, table in tables.items()]
    write_text(out / "results.tex", "\n".join(sections))
    write_text(out / "results.csv", to_csv(numbers))
    plot_differences(charts, out / "results.png")
    return "\n".join(f"\n{title}\n{to_text(table)}" for title, table in tables.items())


def _values(seeds: Seeds, key: str) -> dict[int, float]:
    """A figure by seed, in the table's units. `boat.map50` is one class's."""
    (name, _, figure), unit = key.rpartition("."), _COSTS[key][1] if key in _COSTS else 100
    found = {seed: (own["per_class"].get(name, {}) if name else own).get(figure) for seed, own in seeds.items()}
    return {seed: value * unit for seed, value in found.items() if value is not None}


def _figures(study: Mapping[str, Any], variants: Mapping[str, Seeds], with_published: bool) -> Iterator[_Figure]:
    titles = {key: TITLES[key] for key in _ACCURACY} | {key: title for key, (title, _) in _COSTS.items()}
    titles |= {f"{name}.{key}": f"{name} {TITLES[key]}" for name in study["classes"] for key in _PER_CLASS}
    baseline = next(iter(variants.values()))
    for (variant, seeds), (key, title) in product(variants.items(), titles.items()):
        values = _values(seeds, key)
        mean = statistics.mean(values.values()) if values else None
        spread = statistics.stdev(values.values()) if len(values) > 1 else None
        paired = paired_difference(values, {} if seeds is baseline or key in _COSTS else _values(baseline, key))
        published = study["variants"][variant]["published"].get(key) if with_published else None
        yield _Figure(variant, title, len(values), mean, spread, *paired, published)


def _tables(figures: list[_Figure], variants: Mapping[str, Seeds]) -> dict[str, dict[str, Any]]:
    """Each table's rows by variant."""
    tables = defaultdict[str, dict[str, Any]](dict)
    tables["results"] = {name: {"variant": name, "seeds": len(seeds) or "failed"} for name, seeds in variants.items()}
    for variant, title, _, mean, spread, change, width, published in figures:
        digits = 2 if title in ("parameters (M)", "GFLOPs") else 1
        ours = "-" if mean is None else f"{mean:.{digits}f}"
        cells = {"results": ours if spread is None or digits == 2 else f"{ours} ± {spread:.1f}"}
        if change is not None:
            interval = "" if width is None else f" ({change - width:+.1f} to {change + width:+.1f})"
            cells["differences from the baseline"] = f"{change:+.1f}{interval}"
        if published is not None:
            cells["ours / published, on the paper's data"] = f"{cells['results']} / {published:g}"
        for table, text in cells.items():
            tables[table].setdefault(variant, {"variant": variant})[title] = text
    return tables
