"""Markup for the report. The browser draws all text, so any script works and nothing is taken for a formula."""

import base64
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from detector.data.images import encode_image, fitted_size, resize
from detector.report.tables import Rows, grid

Line = tuple[np.ndarray, np.ndarray]

_PALETTE = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#7f7f7f",
    "#bcbd22",
    "#17becf",
)
_WIDTH, _HEIGHT, _PICTURE_SIDE = 400, 280, 640


def table(rows: Rows) -> str:
    header, *body = grid(rows)
    lines = ["".join(f"<th>{escape(text)}</th>" for text in header)]
    lines += ["".join(f"<td>{escape(text)}</td>" for text in line) for line in body]
    return f"<div class=scroll><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"


def line_chart(x_label: str, y_label: str, lines: Mapping[str, Line], mean: Line | None = None) -> str:
    """y runs from 0 to 1. With more lines than colours, they are grey and named on hover."""
    top = max((float(x.max()) for x, _ in lines.values()), default=1) or 1
    parts = []
    for share in np.linspace(0, 1, 5).tolist():
        x, y = share * _WIDTH, (1 - share) * _HEIGHT
        parts.append(f'<path class="grid" d="M{x} 0V{_HEIGHT}M0 {y}H{_WIDTH}"/>')
        parts.append(
            f'<text x="{x}" y="{_HEIGHT + 18}">{share * top:.3g}</text><text x="-20" y="{y + 4}">{share:g}</text>'
        )
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 38}">{escape(x_label)}</text>')
    parts.append(f'<text transform="translate(-42 {_HEIGHT / 2}) rotate(-90)">{escape(y_label)}</text>')
    few = len(lines) <= len(_PALETTE)
    drawn = [(name, line, _PALETTE[index] if few else "#b5bcc6") for index, (name, line) in enumerate(lines.items())]
    drawn += [("mean of the classes", mean, "#111")] if mean and len(lines) > 1 else []
    for name, (xs, ys), colour in drawn:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs / top * _WIDTH, (1 - ys) * _HEIGHT, strict=True))
        parts.append(f'<polyline points="{points}" stroke="{colour}"><title>{escape(name)}</title></polyline>')
    keys = [f'<span><i style="background:{colour}"></i>{escape(name)}</span>' for name, _, colour in drawn]
    legend = " ".join(keys if few else [keys[-1], "<span>Point at a grey line for its class.</span>"])
    view = f"-58 -12 {_WIDTH + 78} {_HEIGHT + 58}"
    drawing = f'<svg class="chart" viewBox="{view}">{"".join(parts)}</svg>'
    return f"<figure>{drawing}<figcaption>{legend}</figcaption></figure>"


def heat_map(names: Sequence[str], counts: np.ndarray) -> str:
    """Each cell is shaded by its share of its row."""
    header = "".join(f"<th><span>{escape(name)}</span></th>" for name in names)
    lines = [f"<tr><th></th>{header}</tr>"]
    for name, line in zip(names, counts.tolist(), strict=True):
        cells = []
        for other, count in zip(names, line, strict=True):
            shade = f"background:rgba(66,150,230,{0.1 + 0.9 * count / max(sum(line), 1):.2f})"
            cells.append(
                f'<td title="{escape(name)} → {escape(other)}" style="{shade}">{count}</td>' if count else "<td></td>"
            )
        lines.append(f"<tr><th>{escape(name)}</th>{''.join(cells)}</tr>")
    return f'<div class=scroll><table class="heat{" dense" * (len(names) > 25)}">{"".join(lines)}</table></div>'


def annotated(
    image: np.ndarray | None, size: np.ndarray, boxes: Sequence[tuple[str, np.ndarray, str]], caption: str
) -> str:
    """A picture under boxes given as (style, xyxy, label). Without pixels, the boxes lie on grey."""
    width, height = fitted = fitted_size(size, _PICTURE_SIDE)
    parts = [f'<rect class="blank" width="{width}" height="{height}"/>']
    if image is not None:
        data = base64.b64encode(encode_image(resize(image, fitted))).decode()
        parts.append(f'<image width="{width}" height="{height}" href="data:image/jpeg;base64,{data}"/>')
    for style, box, label in boxes:
        x1, y1, x2, y2 = (box * np.tile(fitted / size, 2)).round(1).tolist()
        y = min(y2 - 4, height - 4) if style == "predicted" else max(y1, 0) + 13
        parts.append(
            f'<g class="{style}"><rect x="{x1}" y="{y1}" width="{abs(x2 - x1):.1f}" height="{abs(y2 - y1):.1f}"/>'
        )
        parts.append(f'<text x="{max(x1, 0) + 3:.1f}" y="{y:.1f}">{escape(label)}</text></g>')
    drawing = f'<svg viewBox="0 0 {width} {height}">{"".join(parts)}</svg>'
    return f"<figure>{drawing}<figcaption>{escape(caption)}</figcaption></figure>"
