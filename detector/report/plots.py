"""Charts saved as pictures."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detector.files import PathLike, write_bytes
from detector.report.drawing import font_for
from detector.schema import STRIDES
from detector.text import printable


def new_figure(count: int, across: int, panel: tuple[float, float] = (4, 3)) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # half a second that most commands don't need

    down = math.ceil(count / across)
    figure = Figure(figsize=(panel[0] * across, panel[1] * down), layout="constrained")
    panels = [figure.add_subplot(down, across, index + 1) for index in range(count)]
    for axes in panels:
        axes.grid(alpha=0.3)
    return figure, panels


def save_figure(figure: Any, *paths: PathLike, dpi: int = 100) -> None:
    """As PNG or PDF, by each path's suffix. Users' text stays text, and is never taken for a formula."""
    import matplotlib

    for text in figure.findobj(matplotlib.text.Text):
        text.set(text=printable(text.get_text()), parse_math=False)
        if font := font_for(text.get_text()):
            text.get_fontproperties().set_file(font)
    # Publishers refuse the Type 3 fonts that matplotlib would embed.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for path in map(Path, paths):
            figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:], dpi=dpi)
            write_bytes(path, buffer.getvalue())


def for_print(out: Path, name: str) -> list[Path]:
    return [out / f"{name}.png", out / f"{name}.pdf"]


def save_for_print(figure: Any, out: Path, name: str) -> None:
    save_figure(figure, *for_print(out, name), dpi=200)


def plot_training(history: Sequence[Mapping[str, float]], path: PathLike) -> None:
    terms = [key.removeprefix("train/") for key in history[-1] if key.startswith("train/")]
    charts: dict[str, tuple[str, ...]] = {f"{term} loss": (f"train/{term}", f"val/{term}") for term in terms}
    charts |= {"mAP": ("val/map50", "val/map"), "at the best F1": ("val/precision", "val/recall")}
    charts["learning rate"] = ("lr",)
    figure, panels = new_figure(len(charts), 3)
    for axes, (title, keys) in zip(panels, charts.items(), strict=True):
        for key in keys:
            axes.plot(*zip(*((row["epoch"], row[key]) for row in history if key in row), strict=True), ".-", label=key)
        axes.set(title=title, xlabel="epoch", xlim=(0, history[-1]["epoch"] * 1.03))
        axes.legend()
    for axes, term in zip(panels, terms, strict=False):  # an early validation loss can be thousands of times larger
        if 0 < (ceiling := 2 * max(row[f"train/{term}"] for row in history if row["epoch"])) < axes.get_ylim()[1]:
            axes.set_ylim(0, ceiling)
    save_figure(figure, path)


def plot_box_sizes(sides: np.ndarray, imgsz: int, path: PathLike) -> None:
    """A histogram of the boxes' shorter sides at the network's input, against the strides."""
    figure, (axes,) = new_figure(1, 1, (8, 4))
    edges = np.geomspace(1, imgsz, 41)
    axes.hist(sides.clip(1, imgsz), edges)
    for level, stride in STRIDES.items():
        axes.axvline(stride, color="black", linestyle=":", linewidth=1)
        label = f" {level.upper()}\n {np.mean(sides < stride):.1%}\n below"
        axes.text(stride, 0.98, label, transform=axes.get_xaxis_transform(), va="top")
    axes.set(xscale="log", xlabel=f"shorter side in pixels, at imgsz {imgsz}", ylabel="boxes")
    axes.margins(y=0.25)
    ticks = [2**power for power in range(imgsz.bit_length())]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    save_figure(figure, path)


def plot_differences(studies: Mapping[str, Mapping[str, tuple[float, float | None]]], path: PathLike) -> None:
    """For each titled chart, each variant's mean difference from the baseline and its interval's half-width."""
    figure, panels = new_figure(len(studies), min(len(studies), 2), (6, 1.4 + 0.4 * max(map(len, studies.values()))))
    for axes, (title, variants) in zip(panels, studies.items(), strict=True):
        means, widths = [mean for mean, _ in variants.values()], [width or 0 for _, width in variants.values()]
        axes.errorbar(means, range(len(means)), xerr=widths, fmt="o", capsize=4 if any(widths) else 0)
        axes.axvline(0, color="black", linewidth=1)
        axes.set_yticks(range(len(means)), variants)
        axes.set_title(title)
        interval = "with 95% interval" if any(width is not None for _, width in variants.values()) else "from one seed"
        axes.set(xlabel=f"points above the baseline, {interval}", ylim=(max(len(means), 1) - 0.5, -0.5))
    save_figure(figure, path)
