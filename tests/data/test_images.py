import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from detector import UserError
from detector.data.dataset import Dataset
from detector.data.images import Letterbox, read_header, read_image
from detector.engine.predictor import to_rgb
from tests.helpers import picture, put, voc_xml


def save_turned(image, path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif, **({"lossless": True} if path.suffix == ".webp" else {}))
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_matches_pillow(suffix, orientation, tmp_path):
    path = save_turned(picture(), tmp_path / f"x{suffix}", orientation)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert read_header(path)[:2] == expected.size == ((48, 64) if orientation > 4 else (64, 48))
    assert np.abs(read_image(path).astype(int) - np.asarray(expected)).max() <= 2


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_drawn_before_rotation_turn_with_the_image(orientation, tmp_path):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[4:14, 8:30] = 255
    path = save_turned(Image.fromarray(pixels), tmp_path / "x.png", orientation)
    put(tmp_path / "x.xml", voc_xml([("a", 8, 4, 30, 14)]))
    assert tuple(Dataset(tmp_path).split("train").boxes.xyxy[0]) == Image.fromarray(read_image(path)).getbbox()


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("LA", "png"),
        ("RGBA", "png"),
        ("P", "png"),
        ("1", "png"),
        ("CMYK", "jpg"),
        ("CMYK", "tif"),
        ("L", "jpg"),
        ("RGB", "bmp"),
    ],
)
def test_every_mode_gives_rgb(mode, suffix, tmp_path):
    path = put(tmp_path / f"x.{suffix}", picture().convert(mode))
    assert np.abs(read_image(path).astype(int) - np.asarray(Image.open(path).convert("RGB"))).max() <= 3


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bits_are_scaled(suffix, tmp_path):
    grey = np.asarray(picture().convert("L"))
    path = put(tmp_path / f"x.{suffix}", Image.fromarray(grey.astype(np.uint16) * 257))
    assert (read_image(path) == grey[..., None]).all() and (to_rgb(Image.open(path)) == grey[..., None]).all()


def test_a_jpeg_with_no_end_marker_is_whole_and_a_cut_one_is_not(tmp_path):
    whole = put(tmp_path / "x.jpg", picture(0, 160, 120))
    data = whole.read_bytes()
    assert (read_image(put(tmp_path / "open.jpg", data[:-2])) == read_image(whole)).all()
    assert (read_image(put(tmp_path / "trailer.jpg", data + b"maker's notes")) == read_image(whole)).all()
    for name, content in (("cut.jpg", data[: len(data) // 2]), ("empty.jpg", b""), ("text.png", b"hello")):
        with pytest.raises(UserError, match=name):
            read_image(put(tmp_path / name, content))


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side, tmp_path):
    data = put(tmp_path / "x.png", picture()).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(UserError, match="limit of 150,000,000 pixels"):
        read_image(put(tmp_path / "x.png", data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]))


def test_letterbox_by_hand():
    frame = Letterbox.plan(np.array([200, 70]), 64)
    box = np.array([[50.0, 35, 200, 70]])
    assert frame.to_input(box).tolist() == [[16, 16, 64, 27]]
    np.testing.assert_allclose(frame.to_original(np.array([[16.0, 16, 70, 32]])), box)
    assert frame.paint(np.zeros((70, 200, 3), np.uint8))[:, 0, 0].tolist() == [114] * 5 + [0] * 22 + [114] * 5
