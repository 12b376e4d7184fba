"""Boxes and their names on pictures, and pictures side by side."""

import math
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detector.data.images import fitted_size, resize
from detector.records import Boxes, Detections, Kind
from detector.report.colours import Colour, class_colour, ink_on

PANEL_SIDE = 480
_MOST_CAPTIONS = 30
_WHITE = (255, 255, 255)
_GAP, _TITLE_SIZE = 4, 15


def draw_boxes(
    image: np.ndarray, boxes: np.ndarray, classes: np.ndarray, names: Sequence[str], scores: np.ndarray | None = None
) -> np.ndarray:
    """A copy of an RGB image with captioned boxes. The first box lies on top, and captions lie over all outlines."""
    picture, side = np.array(image, order="C"), max(image.shape[:2])
    captions = []
    for index in reversed(range(len(boxes))):
        x1, y1, x2, y2 = boxes[index].clip(-side, 2 * side).round().astype(int).tolist()
        colour = class_colour(int(classes[index]))
        for inset in range(max(round(side / 400), 2)):
            cv2.rectangle(picture, (x1 + inset, y1 + inset), (x2 - 1 - inset, y2 - 1 - inset), colour)
        if text := names[index] + ("" if scores is None else f" {scores[index]:.2f}"):
            captions.append((_caption(text, colour, max(round(side / 55), 10)), x1, y1))
    for caption, x1, y1 in captions:
        _paste(picture, caption, min(x1, picture.shape[1] - caption.shape[1]), y1 - len(caption))
    return picture


def _paste(picture: np.ndarray, patch: np.ndarray, left: int, top: int) -> None:
    left, top = max(left, 0), max(top, 0)
    window = picture[top : top + patch.shape[0], left : left + patch.shape[1]]
    window[:] = patch[: window.shape[0], : window.shape[1]]


def panel(image: np.ndarray, boxes: Boxes | Detections, names: Sequence[str]) -> np.ndarray:
    """The picture at a handy size, under its labels or its detections. A crowd of boxes goes without captions."""
    size = np.array(image.shape[1::-1])
    fitted = fitted_size(size, PANEL_SIDE)
    classes, scores = boxes.classes, None
    if isinstance(boxes, Boxes):
        classes = np.where(boxes.kind == Kind.OBJECT, classes, -1)
    elif len(classes) <= _MOST_CAPTIONS:
        scores = boxes.score
    captions = _captions(classes, names) if len(classes) <= _MOST_CAPTIONS else [""] * len(classes)
    return draw_boxes(resize(image, fitted), boxes.xyxy * np.tile(fitted / size, 2), classes, captions, scores)


def _captions(classes: np.ndarray, names: Sequence[str]) -> list[str]:
    return [names[index] if index >= 0 else "ignored" for index in classes]


def sample_sheet(
    images: Sequence[np.ndarray], labels: Sequence[tuple[np.ndarray, ...]], names: Sequence[str]
) -> np.ndarray:
    """Training samples with their `Labels`, in a grid."""
    drawn = []
    for image, (boxes, classes, ignore) in zip(images, labels, strict=True):
        shown = np.where(ignore, -1, classes)
        drawn.append(("", draw_boxes(image, boxes, shown, _captions(shown, names))))
    across = math.ceil(math.sqrt(len(drawn)))
    return grid([drawn[start : start + across] for start in range(0, len(drawn), across)])


def grid(rows: Sequence[Sequence[tuple[str, np.ndarray]]]) -> np.ndarray:
    """Rows of (title, picture) on white."""
    width = max(picture.shape[1] for row in rows for _, picture in row) + _GAP
    across, strips = max(map(len, rows)), []
    for row in rows:
        top = 2 * _TITLE_SIZE if any(title for title, _ in row) else 0
        strip = np.full((top + max(len(picture) for _, picture in row) + _GAP, across * width, 3), 255, np.uint8)
        for place, (title, picture) in enumerate(row):
            cell = strip[:, place * width : (place + 1) * width - _GAP]
            if title:
                _paste(cell, _caption(title, _WHITE, _TITLE_SIZE), 0, _TITLE_SIZE // 2)
            _paste(cell, picture, 0, top)
        strips.append(strip)
    return np.vstack(strips)


@lru_cache(maxsize=4096)
def _caption(text: str, colour: Colour, size: int) -> np.ndarray:
    text = " ".join(text.split())
    font = _font(font_for(text), size)
    caption = Image.new("RGB", (math.ceil(font.getlength(text)) + 4, round(1.25 * size)), colour)
    ImageDraw.Draw(caption).text((2, caption.height / 2), text, fill=ink_on(colour), font=font, anchor="lm")
    return np.asarray(caption)


@lru_cache(maxsize=256)
def _font(file: str | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def font_for(text: str) -> str | None:
    """The file of an installed font that has the text's non-ASCII letters, if it has any and there is one."""
    return None if text.isascii() else _font_with(frozenset(letter for letter in text if not letter.isascii()))


@lru_cache(maxsize=256)
def _font_with(letters: frozenset[str]) -> str | None:
    from matplotlib import font_manager

    plain = (font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight == 400)
    usual = font_manager.findfont("DejaVu Sans")
    for file in dict.fromkeys([str(usual), *(font.fname for font in plain if "Last Resort" not in font.name)]):
        if all(font_manager.get_font(file).get_char_index(ord(letter)) for letter in letters):
            return file
    return None
