"""Rows of cells as text, CSV, Markdown and LaTeX. Users' text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from detector.files import PathLike, write_text
from detector.text import one_line

Rows = Sequence[Mapping[str, Any]]

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "Δ": r"$\Delta$", "[": "{[}", "]": "{]}"}
_LATEX |= {"|": r"\textbar{}", '"': "''", "*": "{*}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


def columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def grid(rows: Rows) -> list[list[str]]:
    """The header, then each row's cells."""
    header = columns(rows)
    return [header, *([cell(row.get(key)) for key in header] for row in rows)]


def to_text(rows: Rows) -> str:
    def width(text: str) -> int:
        return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)

    lines = [["".join(c if c.isprintable() else " " for c in text) for text in line] for line in grid(rows)]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    gaps = [[" " * (most - width(text)) for text, most in zip(line, widths, strict=True)] for line in lines]
    return "\n".join(
        "  ".join([line[0] + gap[0], *(space + text for space, text in zip(gap[1:], line[1:], strict=True))])
        for line, gap in zip(lines, gaps, strict=True)
    )


def to_csv(rows: Rows, first: Sequence[str] = ()) -> str:
    """The columns in `first` lead, and the others follow as they appear."""

    def inert(value: Any) -> Any:
        # A spreadsheet would run a cell that starts like a formula. In many countries a semicolon starts a cell too.
        return re.sub(r'(^|;)(?=[\s"]*[=+\-@])', r"\1'", one_line(value)) if isinstance(value, str) else value

    header, text = list(dict.fromkeys([*first, *columns(rows)])), io.StringIO()
    lines: list[list[Any]] = [header, *([row.get(key) for key in header] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows([inert(value) for value in line] for line in lines)
    return text.getvalue()


def write_csv(path: PathLike, rows: Rows) -> None:
    write_text(path, "\ufeff" + to_csv(rows))  # Without the mark, Excel misreads other scripts.


def markdown_text(text: str) -> str:
    return re.sub(r"([\\|<>*_`\[\]&])", r"\\\1", one_line(" ".join(text.split())))


def to_markdown(rows: Rows) -> str:
    header, *body = (list(map(markdown_text, line)) for line in grid(rows))
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))


def to_latex(rows: Rows) -> str:
    lines, escapes = grid(rows), str.maketrans(_LATEX)
    header, *body = (" & ".join(one_line(text).translate(escapes) for text in line) + r" \\" for line in lines)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
