"""Markup for the report. The browser draws all text, so any script works and nothing is taken for a formula."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.images import encode_image, fitted_size, read_image, resize
from detector.errors import BadFile
from detector.report.colours import PALETTE
from detector.report.tables import Rows, grid

StyledBox = tuple[str, np.ndarray, str]  # a class of the style sheet, xyxy, and a label

_WIDTH, _HEIGHT, _PICTURE_SIDE = 400, 280, 640


def page(title: str, body: str) -> str:
    """A whole page that needs no other file."""
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">'
    )
    return (
        f"{head}\n<title>{escape(title)}</title>\n<style>\n{style}</style>\n<h1>{escape(title)}</h1>\n{body}</html>\n"
    )


def table(rows: Rows) -> str:
    header, *body = grid(rows)
    lines = ["".join(f"<th>{escape(text)}</th>" for text in header)]
    lines += ["".join(f"<td>{escape(text)}</td>" for text in line) for line in body]
    return f"<div class=scroll><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"


def line_chart(x_label: str, xs: np.ndarray, y_label: str, lines: dict[str, Any], with_mean: bool = False) -> str:
    """y runs from 0 to 1. With more lines than colours, they are grey and named on hover."""
    top, parts = float(xs.max()) or 1, []
    for share in np.linspace(0, 1, 5).tolist():
        x, y = share * _WIDTH, (1 - share) * _HEIGHT
        parts.append(f'<path class="grid" d="M{x} 0V{_HEIGHT}M0 {y}H{_WIDTH}"/>')
        parts.append(f'<text x="{x}" y="{_HEIGHT + 18}">{share * top:.3g}</text>')
        parts.append(f'<text x="-20" y="{y + 4}">{share:g}</text>')
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 38}">{escape(x_label)}</text>')
    parts.append(f'<text transform="translate(-42 {_HEIGHT / 2}) rotate(-90)">{escape(y_label)}</text>')
    few = len(lines) <= len(PALETTE)
    drawn = [(name, line, PALETTE[index] if few else "#b5bcc6") for index, (name, line) in enumerate(lines.items())]
    if with_mean:
        drawn.append(("mean of the classes", np.mean(list(lines.values()), 0), "#111"))
    for name, ys, colour in drawn:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs / top * _WIDTH, (1 - ys) * _HEIGHT, strict=True))
        parts.append(f'<polyline points="{points}" stroke="{colour}"><title>{escape(name)}</title></polyline>')
    keys = [f'<span><i style="background:{colour}"></i>{escape(name)}</span>' for name, _, colour in drawn]
    legend = " ".join(keys if few else [keys[-1], "<span>Point at a grey line for its class.</span>"])
    drawing = f'<svg class="chart" viewBox="-58 -12 {_WIDTH + 78} {_HEIGHT + 58}">{"".join(parts)}</svg>'
    return f"<figure>{drawing}<figcaption>{legend}</figcaption></figure>"


def heat_map(names: Sequence[str], counts: np.ndarray) -> str:
    """Each cell is shaded by its share of its row."""

    def cell(name: str, other: str, count: int, total: int) -> str:
        shade = f"background:rgba(66,150,230,{0.1 + 0.9 * count / max(total, 1):.2f})"
        return f'<td title="{name} → {other}" style="{shade}">{count}</td>' if count else "<td></td>"

    names = list(map(escape, names))
    lines = [f"<tr><th></th>{''.join(f'<th><span>{name}</span></th>' for name in names)}</tr>"]
    for name, line, total in zip(names, counts.tolist(), counts.sum(1).tolist(), strict=True):
        cells = (cell(name, other, count, total) for other, count in zip(names, line, strict=True))
        lines.append(f"<tr><th>{name}</th>{''.join(cells)}</tr>")
    style = "heat dense" if len(names) > 25 else "heat"
    return f'<div class=scroll><table class="{style}">{"".join(lines)}</table></div>'


def annotated(file: str, size: np.ndarray, boxes: Sequence[StyledBox], caption: str) -> str:
    image = None
    with suppress(BadFile):
        image = read_image(file)
    return f"<figure>{boxes_over(image, size, boxes, _PICTURE_SIDE)}<figcaption>{escape(caption)}</figcaption></figure>"


def boxes_over(image: np.ndarray | None, size: np.ndarray, boxes: Sequence[StyledBox], side: int) -> str:
    """A picture of `size` under boxes, with its longer side scaled to `side`. Without pixels, the boxes lie on grey."""
    width, height = fitted = fitted_size(size, side)
    parts = [f'<rect class="blank" width="{width}" height="{height}"/>']
    if image is not None:
        data = base64.b64encode(encode_image(resize(image, fitted))).decode()
        parts.append(f'<image width="{width}" height="{height}" href="data:image/jpeg;base64,{data}"/>')
    for style, box, label in boxes:
        x1, y1, x2, y2 = (box * np.tile(fitted / size, 2)).round(1).tolist()
        y = min(y2 - 4, height - 4) if style == "predicted" else max(y1, 0) + 13
        outline = f'<rect x="{x1}" y="{y1}" width="{abs(x2 - x1):.1f}" height="{abs(y2 - y1):.1f}"/>'
        parts.append(
            f'<g class="{style}">{outline}<text x="{max(x1, 0) + 3:.1f}" y="{y:.1f}">{escape(label)}</text></g>'
        )
    return f'<svg viewBox="0 0 {width} {height}">{"".join(parts)}</svg>'
