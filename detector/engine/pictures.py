"""From a path, a PIL image or an array to the RGB bytes that a model takes."""

import os

import cv2
import numpy as np
from PIL import Image, ImageOps

from detector.data.depth import AUTO, PixelRange, to_8_bits
from detector.data.images import read_image
from detector.errors import UserError
from detector.files import PathLike

Picture = PathLike | np.ndarray | Image.Image


def to_rgb(picture: Picture, pixel_range: PixelRange = AUTO) -> np.ndarray:
    if isinstance(picture, str | os.PathLike):
        return read_image(picture, pixel_range)
    if isinstance(picture, Image.Image):
        picture = ImageOps.exif_transpose(picture)
        picture = np.asarray(picture if picture.mode[0] in "IF" else picture.convert("RGB"))
    if not _is_picture(picture, pixel_range):
        given = f"{picture.dtype} of shape {picture.shape}" if hasattr(picture, "shape") else type(picture).__name__
        raise UserError(f"Expected a path, a PIL image or an (H, W, 3) uint8 RGB array; got {given}.")
    is_colour = picture.shape[2:] in ((3,), (4,))
    picture = picture.astype(picture.dtype.newbyteorder("="), copy=False)
    picture = to_8_bits(picture[..., :3] if is_colour else picture, pixel_range)
    return picture if is_colour else cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB)


def _is_picture(array: object, pixel_range: PixelRange) -> bool:
    if not isinstance(array, np.ndarray) or not array.size or array.ndim < 2 or array.dtype.kind not in "uif":
        return False
    if array.shape[2:] in ((), (1,)):
        return True
    # A colour array of floats is nearly always a photo that was scaled by mistake, unless the model expects such.
    is_expected = (array.dtype.kind == "u" and array.itemsize <= 2) or not isinstance(pixel_range, str)
    return array.shape[2:] in ((3,), (4,)) and is_expected
