"""Rows of numbers, as label files and result files hold them."""

import math
import os
import re
from collections.abc import Iterator, Sequence

from detector.files import BadFile, PathLike, read_lines

MAX_LABEL_BYTES = 1 << 24  # of a file that labels one image


def check_label_size(file: str) -> None:
    if os.path.isfile(file) and os.path.getsize(file) > MAX_LABEL_BYTES:
        raise BadFile(file, f"larger than the limit of {MAX_LABEL_BYTES:,} bytes for one image's labels")


def read_rows(file: PathLike) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields. Spaces, tabs, commas and semicolons all separate."""
    for number, line in read_lines(file):
        line = line.partition(" #")[0]
        if "," in line or ";" in line or '"' in line:
            # `0 0,5 0,25` has decimal commas: something else does the separating.
            decimal_commas = "." not in line and re.search(r"[^,\s][\s;]+[^,\s]", line)
            line = re.sub(r"(?<=\d),(?=\d)", ".", line) if decimal_commas else line
            line = re.sub('[,;"]', " ", line)
        if fields := line.split():
            yield number, fields


def to_numbers(fields: Sequence[str], file: PathLike, line: int) -> list[float]:
    try:
        numbers = list(map(float, fields))
        if math.isfinite(sum(numbers)):
            return numbers
    except ValueError:
        pass
    raise BadFile(file, f"expected finite numbers, and found '{' '.join(fields)[:80]}'", line)
