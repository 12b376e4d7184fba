"""A study's tables and plot."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detector.files import write_text
from detector.metrics.paired import paired_difference
from detector.report.evaluation import TITLES
from detector.report.plots import plot_differences
from detector.report.tables import Rows, to_csv, to_latex, to_markdown, to_text

Seeds = Mapping[int, Mapping[str, Any]]  # each seed's figures

_ACCURACY = ("precision", "recall", "map50", "map", "map_small")
_PER_CLASS = ("precision", "map50", "map")
_COSTS = {"parameters": ("parameters (M)", 1e-6), "gflops": ("GFLOPs", 1), "latency_ms": ("latency (ms)", 1)}
_METHOD = (
    "Figures are points, as mean ± standard deviation over the seeds. A difference is paired by seed with the "
    "first variant, and followed by its 95% interval (Student's t)."
)


def write_study(out: Path, study: Mapping[str, Any], results: Mapping[str, Mapping[str, Seeds]]) -> str:
    """`results` goes by dataset, variant and seed. Returns the tables as text."""
    numbers, tables, charts = [], {}, {}
    for index, (dataset, variants) in enumerate(results.items()):
        rows = _numbers(study, variants, with_published=index == 0)
        numbers += [{"dataset": dataset, "protocol": study["protocol"]} | row for row in rows]
        for name, table in _tables(rows, variants).items():
            tables[f"{dataset}: {name} ({study['protocol']} protocol)"] = table
        for key in ("map50", "map"):
            own = [row for row in rows if row["figure"] == TITLES[key] and row["difference"] is not None]
            charts[f"{dataset}: {TITLES[key]}"] = {
                row["variant"]: (row["difference"], row["half_width"]) for row in own
            }
    sections = [f"## {title}\n\n{to_markdown(table)}" for title, table in tables.items()]
    write_text(out / "results.md", "\n".join([f"# {study['title']}\n\n{_METHOD}\n", *sections]))
    write_text(
        out / "results.tex", "\n".join(f"% {' '.join(title.split())}\n{to_latex(own)}" for title, own in tables.items())
    )
    write_text(out / "results.csv", to_csv(numbers))
    plot_differences(charts, out / "results.png")
    return "\n".join(f"\n{title}\n{to_text(table)}" for title, table in tables.items())


def _values(seeds: Seeds, key: str) -> dict[int, float]:
    """A figure by seed, in the table's units. `boat.map50` is one class's."""
    name, _, figure = key.rpartition(".")
    found = {seed: (own["per_class"].get(name, {}) if name else own).get(figure) for seed, own in seeds.items()}
    return {
        seed: value * (_COSTS[key][1] if key in _COSTS else 100) for seed, value in found.items() if value is not None
    }


def _numbers(study: Mapping[str, Any], variants: Mapping[str, Seeds], with_published: bool) -> list[dict[str, Any]]:
    """One row for each variant and figure."""
    titles = {key: TITLES[key] for key in _ACCURACY} | {key: title for key, (title, _) in _COSTS.items()}
    titles |= {f"{name}.{key}": f"{name} {TITLES[key]}" for name in study["classes"] for key in _PER_CLASS}
    baseline, rows = next(iter(variants.values())), []
    for variant, seeds in variants.items():
        for key, title in titles.items():
            values = _values(seeds, key)
            paired = None if seeds is baseline or key in _COSTS else paired_difference(values, _values(baseline, key))
            row = {"variant": variant, "figure": title, "seeds": len(values)}
            row["mean"] = statistics.mean(values.values()) if values else None
            row["spread"] = statistics.stdev(values.values()) if len(values) > 1 else None
            row["difference"], row["half_width"] = paired or (None, None)
            row["published"] = study["variants"][variant]["published"].get(key) if with_published else None
            rows.append(row)
    return rows


def _tables(rows: list[dict[str, Any]], variants: Mapping[str, Seeds]) -> dict[str, Rows]:
    means: dict[str, dict[str, Any]] = {
        name: {"variant": name, "seeds": len(seeds) or "failed"} for name, seeds in variants.items()
    }
    differences: dict[str, dict[str, Any]] = {}
    published: dict[str, dict[str, Any]] = {}
    for row in rows:
        variant, title, mean, change, width = (
            row[key] for key in ("variant", "figure", "mean", "difference", "half_width")
        )
        digits = 2 if title in ("parameters (M)", "GFLOPs") else 1
        spread = f" ± {row['spread']:.1f}" if row["spread"] is not None and digits == 1 else ""
        means[variant][title] = text = None if mean is None else f"{mean:.{digits}f}{spread}"
        if change is not None:
            interval = "" if width is None else f" ({change - width:+.1f} to {change + width:+.1f})"
            differences.setdefault(variant, {"variant": variant})[title] = f"{change:+.1f}{interval}"
        if row["published"] is not None:
            published.setdefault(variant, {"variant": variant})[title] = f"{text or '-'} / {row['published']:g}"
    named = {
        "results": means,
        "differences from the baseline": differences,
        "ours / published, on the paper's data": published,
    }
    return {name: list(table.values()) for name, table in named.items() if table}
