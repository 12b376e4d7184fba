"""The one way that pixels are read and fitted to the network, for training, scoring and prediction alike."""

import io
import os
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from detector.errors import BadFile
from detector.files import PathLike, read_bytes
from detector.schema import SIZE_STEP

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"})
MAX_PIXELS = 150_000_000
PAD_VALUE = 114

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_END_MARKERS = {"JPEG": _JPEG_END, "PNG": b"IEND\xaeB`\x82"}
# For each EXIF orientation: whether to transpose, then whether to flip x and y, to stand the picture upright.
UPRIGHT = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}


class Header(NamedTuple):
    width: int  # upright
    height: int
    orientation: int
    complete: bool  # false when the file's end marker is missing, so that only decoding can tell


def read_header(path: PathLike, data: bytes | None = None) -> Header:
    try:
        with io.BytesIO(data) if data is not None else open(path, "rb") as file, Image.open(file) as image:
            width, height = image.size
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
            if image.format == "TIFF":
                orientation = 1  # Pillow and OpenCV both turn a TIFF themselves
            marker = _END_MARKERS.get(image.format or "", b"")
            file.seek(-len(marker), os.SEEK_END)
            complete = file.read() == marker
    except Image.DecompressionBombError as error:
        raise BadFile(path, f"more than the limit of {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise BadFile(path, getattr(error, "strerror", None) or "not an image, or a damaged one") from error
    if width * height > MAX_PIXELS:
        raise BadFile(path, f"{width}×{height} is more than the limit of {MAX_PIXELS:,} pixels")
    if orientation in UPRIGHT and UPRIGHT[orientation][0]:
        width, height = height, width
    return Header(width, height, orientation, complete)


def read_image(path: PathLike) -> np.ndarray:
    """Upright (H, W, 3) uint8 RGB, whatever the file's mode and depth."""
    data = read_bytes(path)
    header = read_header(path, data)
    open_ended = not header.complete and data.startswith(_JPEG_START)
    buffer = np.frombuffer(data + _JPEG_END if open_ended else data, np.uint8)
    try:
        image = cv2.imdecode(buffer, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error:
        image = None
    # Where a JPEG's data runs out, the decoder fills in with exact mid-grey.
    if image is None or (open_ended and (image[-1, -8:] == 128).all() and not (image[0] == 128).all()):
        raise BadFile(path, "the image is damaged or cut short")
    transpose, flip_x, flip_y = UPRIGHT.get(header.orientation, (0, 0, 0))
    if transpose:
        image = cv2.transpose(image)
    if flip_x or flip_y:
        image = cv2.flip(image, -1 if flip_x and flip_y else flip_x)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def encode_image(image: np.ndarray, suffix: str = ".jpg") -> bytes:
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def fitted_size(size: np.ndarray, limit: int | np.ndarray) -> np.ndarray:
    """(..., 2) widths and heights, scaled to just fit a square or a (width, height) of `limit`."""
    scale = (limit / size).min(-1, keepdims=True)
    return np.maximum(np.round(size * scale), 1).astype(np.int64)


def padded_size(size: np.ndarray) -> np.ndarray:
    return -(-size // SIZE_STEP) * SIZE_STEP


def resize(image: np.ndarray, size: np.ndarray) -> np.ndarray:
    width, height = size.tolist()
    if image.shape[:2] == (height, width):
        return image
    # Below half size, bilinear sampling skips pixels, and small objects with them.
    method = cv2.INTER_AREA if 2 * width < image.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=method)


class Letterbox(NamedTuple):
    """Where a picture sits in the network's input. Every field is (2,): along x, then y."""

    original: np.ndarray
    fitted: np.ndarray
    canvas: np.ndarray

    @classmethod
    def plan(cls, size: np.ndarray, imgsz: int | np.ndarray, fixed: bool = False) -> "Letterbox":
        """Pad to the next multiple of 32, or with `fixed` to all of `imgsz`."""
        fitted = fitted_size(size, imgsz)
        return cls(size, fitted, np.broadcast_to(imgsz, 2) if fixed else padded_size(fitted))

    @property
    def corner(self) -> np.ndarray:
        return (self.canvas - self.fitted) // 2

    def paint(self, image: np.ndarray) -> np.ndarray:
        (left, top), (right, bottom) = self.corner.tolist(), (self.canvas - self.fitted - self.corner).tolist()
        image = resize(image, self.fitted)
        return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)

    def to_input(self, boxes: np.ndarray) -> np.ndarray:
        return (boxes.reshape(-1, 2) * (self.fitted / self.original) + self.corner).reshape(-1, 4)

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        corners = (boxes.reshape(-1, 2) - self.corner) * (self.original / self.fitted)
        return corners.clip(0, self.original).reshape(-1, 4)
