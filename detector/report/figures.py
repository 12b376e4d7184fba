"""An evaluation's curves and confusion matrix, as figures for a paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from detector.report.colours import PALETTE
from detector.report.plots import new_figure, save_for_print

MEAN = "mean of the classes"
_STYLES = ("-", "--")  # With these, the lines can be told apart in two ways.
_MOST_NUMBERED = 30  # classes in a matrix whose cells still have room for their counts


def plot_by_class(
    out: Path, name: str, title: str, axis_names: tuple[str, str], xs: np.ndarray, lines: Mapping[str, np.ndarray]
) -> None:
    """A line for each class, and their mean. With more classes than colours, the lines are grey and have no names."""
    figure, (axes,) = new_figure(1, 1, (7.5, 4.8))
    named, few = {}, len(lines) <= len(PALETTE)
    for index, (label, ys) in enumerate(lines.items()):
        if few:
            (named[label],) = axes.plot(xs, ys, _STYLES[index * 2 // len(PALETTE)], color=PALETTE[index], linewidth=1.2)
        else:
            axes.plot(xs, ys, color="#b5bcc6", linewidth=0.6)
    if len(lines) > 1:
        (named[MEAN],) = axes.plot(xs, np.mean(list(lines.values()), 0), color="black", linewidth=2.5)
    axes.set(title=title, xlabel=axis_names[0], ylabel=axis_names[1], xlim=(0, xs[-1]), ylim=(0, 1.01))
    if named:
        axes.legend(
            named.values(), map(short, named), loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False
        )
    save_for_print(figure, out, name)


def plot_confusion(out: Path, title: str, names: Sequence[str], counts: np.ndarray) -> None:
    """Each cell is shaded by its share of its row."""
    side = float(np.clip(3.5 + 0.28 * len(names), 5, 16))
    figure, (axes,) = new_figure(1, 1, (side + 1, side))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.grid(False)
    shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    figure.colorbar(shading, ax=axes, shrink=0.7, label="share of the row")
    size = min(9, 50 * side / len(names))
    if size >= 3:
        axes.set_xticks(range(len(names)), map(short, names), rotation=90, fontsize=size)
        axes.set_yticks(range(len(names)), map(short, names), fontsize=size)
    for row, column in np.argwhere(counts) if len(names) <= _MOST_NUMBERED else ():
        ink = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=ink, fontsize=7)
    axes.set(title=title, xlabel="predicted", ylabel="true")
    save_for_print(figure, out, "confusion")


def short(name: str, most: int = 32) -> str:
    return name if len(name) <= most else f"{name[: most - 3]}..."
