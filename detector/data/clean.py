"""Getting labels fit to train on, with every change accounted for. Scoring takes them as written."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from detector.errors import UserError
from detector.records import Problem, Split, first_of_each, rows

_ROUNDING = 1.0  # pixels; VOC files that count from 0 lie this far outside, which is not worth a line


def clean(split: Split) -> Split:
    """Order corners, clip to the image, and drop empty and repeated boxes. Each change adds a problem."""
    boxes, images, problems = split.boxes, split.images, list(split.problems)

    def note(kind: str, mask: Any) -> None:
        for index in np.flatnonzero(mask).tolist():
            image, corners = boxes.image[index], ", ".join(f"{value:.1f}" for value in boxes.xyxy[index])
            file, line, picture = str(images.label_file[image]), int(boxes.line[index]), str(images.file[image])
            problems.append(Problem("warning", kind, file, line, f"({corners}) in {picture}", picture))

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
    return ~first_of_each(whole_rows)


def refuse_errors(problems: Iterable[Problem], advice: str = "") -> None:
    errors = list(dict.fromkeys(str(problem) for problem in problems if problem.severity == "error"))
    if len(errors) > 5:
        errors[5:] = [f"... and {len(errors) - 5:,} more; `detector check-data` lists them all."]
    if errors:
        raise UserError("\n".join([*errors, advice]).strip())


def summarise(problems: Iterable[Problem]) -> list[str]:
    """One line for each kind of problem: how many, and the first."""
    problems = list(dict.fromkeys(problems))
    first = {problem.kind: problem for problem in reversed(problems)}
    counts = Counter(problem.kind for problem in problems)
    return [f"{count:,} × {kind} (first: {first[kind].place})" for kind, count in counts.most_common()]
