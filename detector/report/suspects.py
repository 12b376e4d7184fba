"""The page that shows each suspect label beside the model's opinion."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from detector.records import Split, rows
from detector.report import svg

MOST_SHOWN = 200

_SIDE, _MARGIN = 360, 0.75  # of each picture in pixels, and around its boxes as a share of their longer side
_TITLES = {"missing": "missing box", "wrong_class": "wrong class", "misplaced": "misplaced box"}
_TITLES |= {"spurious": "box on nothing"}
_INTRODUCTION = (
    "<p>Likeliest first. The label in question is solid green, other labels are grey, and the model's opinion is "
    "dashed pink. Its score is the mean over four views of the image. The model can be the one that is wrong.</p>"
)


def suspects_page(
    title: str, split: Split, suspects: Sequence[Mapping[str, Any]], read: Callable[[str], np.ndarray]
) -> str:
    """`suspects` are as `check-data --json` has them, and `read` decodes an image."""
    places = {file: index for index, file in enumerate(split.images.file.tolist())}
    figures = []
    for rank, suspect in enumerate(suspects[:MOST_SHOWN], 1):
        labels = rows(split.boxes, split.boxes.image == places[suspect["file"]]).xyxy
        figures.append(_figure(rank, suspect, labels, read(suspect["file"])))
    more = f"<p>These are the first {MOST_SHOWN} of {len(suspects):,}. suspects.csv has all.</p>"
    body = f"<div class=row>{''.join(figures)}</div>" if figures else "<p>No label is suspect.</p>"
    return svg.page(title, _INTRODUCTION + body + (more if len(suspects) > MOST_SHOWN else ""))


def _figure(rank: int, suspect: Mapping[str, Any], labels: np.ndarray, image: np.ndarray) -> str:
    own = [] if suspect["kind"] == "missing" else [("true", np.array(suspect["box"]), suspect["class"])]
    opinion = "The model sees nothing here."
    if model := suspect["model"]:
        own.append(("predicted", np.array(model["box"]), f"{model['class']} {model['score']:.2f}"))
        opinion = f"The model sees {model['class']}."

    corners, size = np.reshape([box for _, box, _ in own], (-1, 2)), np.array(image.shape[1::-1])
    side = np.minimum(max(np.ptp(corners, axis=0).max() * (1 + 2 * _MARGIN), 96), size).astype(int)
    low = ((corners.min(0) + corners.max(0) - side) / 2).clip(0, size - side).astype(int)
    near = labels[(labels[:, 2:] > low).all(1) & (labels[:, :2] < low + side).all(1)]
    boxes = [
        (style, box - np.tile(low, 2), text) for style, box, text in [*(("ignored", box, "") for box in near), *own]
    ]
    crop = image[low[1] : low[1] + side[1], low[0] : low[0] + side[0]]

    place = f"{suspect['label_file']}:{suspect['line']}" if suspect["line"] else suspect["label_file"]
    caption = f"<b>{rank}. {_TITLES[suspect['kind']]}</b> in {escape(suspect['image'])}. {escape(opinion)}"
    drawing = svg.boxes_over(crop, side, boxes, _SIDE)
    return f"<figure>{drawing}<figcaption>{caption}<br>{escape(place)}</figcaption></figure>"
