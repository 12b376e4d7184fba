"""Boxes and their names on pictures."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

IGNORED = (160, 160, 160)


def class_colour(index: int) -> tuple[int, ...]:
    """Golden-ratio steps around the colour circle keep neighbouring classes apart. A negative index is grey."""
    hue = (0.33 + index * 0.618034) % 1
    return IGNORED if index < 0 else tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))


def draw_boxes(
    image: np.ndarray, boxes: np.ndarray, classes: np.ndarray, names: Sequence[str], scores: np.ndarray | None = None
) -> np.ndarray:
    """A copy of an RGB image with captioned boxes. The first box lies on top."""
    picture = Image.fromarray(np.ascontiguousarray(image))
    pen, side = ImageDraw.Draw(picture), max(picture.size)
    for index in reversed(range(len(boxes))):
        x1, y1, x2, y2 = boxes[index].tolist()
        colour = class_colour(int(classes[index]))
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=max(round(side / 400), 1))
        text = names[index] + ("" if scores is None else f" {scores[index]:.2f}")
        caption = _caption(text, colour, max(round(side / 55), 10))
        picture.paste(caption, (int(max(min(x1, picture.width - caption.width), 0)), int(max(y1 - caption.height, 0))))
    return np.array(picture)


def contact_sheet(images: Sequence[np.ndarray]) -> np.ndarray:
    """Images of one size, in a grid."""
    across = math.ceil(math.sqrt(len(images)))
    framed = [cv2.copyMakeBorder(image, 0, 4, 0, 4, cv2.BORDER_CONSTANT, value=(255,) * 3) for image in images]
    framed += [np.full_like(framed[0], 255)] * (-len(framed) % across)
    return np.vstack([np.hstack(framed[start : start + across]) for start in range(0, len(framed), across)])


@lru_cache(maxsize=4096)
def _caption(text: str, colour: tuple[int, ...], size: int) -> Image.Image:
    text = " ".join(text.split())
    font = _font(frozenset(letter for letter in text if not letter.isascii()), size)
    caption = Image.new("RGB", (math.ceil(font.getlength(text)) + 4, round(1.25 * size)), colour)
    ImageDraw.Draw(caption).text((2, caption.height / 2), text, fill="black", font=font, anchor="lm")
    return caption


@lru_cache(maxsize=256)
def _font(letters: frozenset[str], size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font, or an installed one that has these non-ASCII letters."""
    if letters:
        from matplotlib import font_manager

        plain = (font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight == 400)
        for file in dict.fromkeys(font.fname for font in plain if "Last Resort" not in font.name):
            if all(font_manager.get_font(file).get_char_index(ord(letter)) for letter in letters):
                return ImageFont.truetype(file, size)
    return ImageFont.load_default(size)
