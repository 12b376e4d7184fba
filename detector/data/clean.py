"""Getting labels fit to train on, with every change accounted for. Scoring takes them as written."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from detector.errors import UserError
from detector.records import Problem, Split, rows

_ROUNDING = 1.0  # pixels; VOC files that count from 0 lie this far outside, which is not worth a line


def clean(split: Split) -> Split:
    """Order corners, clip to the image, and drop empty and repeated boxes. Each change adds a problem."""
    boxes, problems = split.boxes, list(split.problems)

    def note(kind: str, mask: Any) -> None:
        for index in np.flatnonzero(mask).tolist():
            image, corners = boxes.image[index], ", ".join(f"{value:.1f}" for value in boxes.xyxy[index])
            file, picture = str(split.images.label_file[image]), str(split.images.file[image])
            problems.append(
                Problem("warning", kind, file, int(boxes.line[index]), f"({corners}) in {picture}", picture)
            )

    ordered = np.sort(boxes.xyxy.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    limit = np.tile(split.images.size[boxes.image], 2)
    known = limit.all(1)  # an unreadable image has its own problem
    clipped = ordered.clip(0, limit)
    empty = (clipped[:, 2:] <= clipped[:, :2]).any(1)
    repeated = _repeats(np.column_stack([boxes.image, boxes.classes, boxes.kind, clipped])) & ~empty
    note("box with its corners swapped, put in order", (ordered != boxes.xyxy).any(1) & ~empty)
    note("box partly outside its image, clipped", (np.abs(clipped - ordered) > _ROUNDING).any(1) & ~empty)
    note("box with no area inside its image, left out", empty & known)
    note("repeated box, left out", repeated)
    return replace(split, boxes=rows(boxes._replace(xyxy=clipped), ~empty & ~repeated), problems=problems)


def _repeats(table: np.ndarray) -> np.ndarray:
    whole_rows = np.ascontiguousarray(table + 0.0).view(f"V{table.shape[1] * 8}").ravel()  # + 0.0 turns −0 into 0
    repeated = np.ones(len(table), bool)
    repeated[np.unique(whole_rows, return_index=True)[1]] = False
    return repeated


def refuse_errors(problems: Iterable[Problem], advice: str = "") -> None:
    errors = list(dict.fromkeys(problem for problem in problems if problem.severity == "error"))
    if errors:
        more = [f"... and {len(errors) - 5:,} more; `detector check-data` lists them all."] * (len(errors) > 5)
        raise UserError("\n".join([*map(str, errors[:5]), *more, advice]).strip())


def summarise(problems: Iterable[Problem]) -> list[str]:
    """One line for each kind of problem: how many, and the first."""
    problems = list(dict.fromkeys(problems))
    first = {problem.kind: problem for problem in reversed(problems)}
    lines = []
    for kind, count in Counter(problem.kind for problem in problems).most_common():
        example = first[kind]
        lines.append(f"{count:,} × {kind} (first: {example.file}{f':{example.line}' if example.line else ''})")
    return lines
