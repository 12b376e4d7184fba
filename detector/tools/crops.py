"""Saving each detected object as a picture of its own, in a folder for its class."""

import math
import re
from pathlib import Path

from detector.data.images import encode_image
from detector.engine.result import NamedDetections
from detector.files import write_bytes
from detector.tools.labelling import unused_stem


class Cropper:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stems: set[str] = set()

    def add(self, result: NamedDetections) -> None:
        assert result.image is not None
        stem = unused_stem(result, self.stems)
        for number, (name, (x1, y1, x2, y2)) in enumerate(zip(result.names, result.boxes, strict=True), 1):
            crop = result.image[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
            if crop.size:
                write_bytes(self.folder / _folder_name(name) / f"{stem}-{number}.jpg", encode_image(crop))


def _folder_name(name: str) -> str:
    """A class may be called anything, `../x` included."""
    return re.sub(r'[/\\:*?"<>|\x00-\x1f]|^[. ]|[. ]$', "_", name[:100]) or "_"
