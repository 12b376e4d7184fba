"""The one predictor: any checkpoint or exported file, behind the same pre- and post-processing."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np
from PIL import Image, ImageOps

from detector import registry
from detector.data.depth import AUTO, PixelRange, to_8_bits
from detector.data.images import Letterbox, read_image
from detector.engine.checkpoint import load_checkpoint
from detector.engine.inference import infer
from detector.engine.runtimes import ModelRuntime, TorchRuntime, open_exported
from detector.engine.selection import Selection
from detector.engine.tiles import merge_views, tile_windows
from detector.errors import UserError
from detector.files import PathLike
from detector.hardware import choose_device
from detector.records import Detections
from detector.report.drawing import draw_boxes
from detector.schema import SIZE_STEP, check_imgsz

Picture = PathLike | np.ndarray | Image.Image


@dataclass(frozen=True)
class NamedDetections:
    """One image's detections as a user gets them: best first, in the image's own pixels, and with class names."""

    boxes: np.ndarray  # (D, 4) x1, y1, x2, y2
    scores: np.ndarray  # (D,)
    classes: np.ndarray  # (D,) indices into the model's classes
    names: list[str]  # (D,)

    @classmethod
    def of(cls, detections: Detections, class_names: Sequence[str]) -> "NamedDetections":
        names = [class_names[index] for index in detections.classes]
        return cls(detections.xyxy, detections.score.astype(np.float32), detections.classes, names)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for box, score, name in zip(self.boxes.tolist(), self.scores.tolist(), self.names, strict=True):
            yield {"box": [round(value, 3) for value in box], "score": round(score, 6), "class": name}

    def draw(self, image: Picture) -> np.ndarray:
        """A copy of the image, as RGB, with the boxes drawn."""
        return draw_boxes(to_rgb(image), self.boxes, self.classes, self.names, self.scores)


class Predictor:
    """A loaded model. Call it on a picture, or on a list of them."""

    def __init__(
        self, runtime: ModelRuntime, selection: Selection, imgsz: int | None = None, tile: int | None = None
    ) -> None:
        self.runtime, self.selection, self.tile = runtime, selection, tile
        self.info = runtime.info
        self.classes = self.info.classes
        self.imgsz = np.broadcast_to(imgsz or self.info.imgsz, 2)  # width, height
        check_imgsz(*self.imgsz.tolist())
        if self.info.fixed and self.imgsz.tolist() != self.info.imgsz:
            raise UserError("This export only takes {}×{} images; leave imgsz out.".format(*self.info.imgsz))
        if tile is not None and tile < SIZE_STEP:
            raise UserError(f"tile must be at least {SIZE_STEP} pixels; got {tile}.")

    @overload
    def __call__(self, source: Picture) -> NamedDetections: ...
    @overload
    def __call__(self, source: list[Any]) -> list[NamedDetections]: ...
    def __call__(self, source: Picture | list[Any]) -> NamedDetections | list[NamedDetections]:
        """Detect objects in a file, a PIL image or an (H, W, 3) uint8 **RGB** array, or in a list of them."""
        if not isinstance(source, list):
            return self([source])[0]
        found = self.detect([self.read(picture) for picture in source])
        return [NamedDetections.of(detections, self.classes) for detections in found]

    def read(self, picture: Picture) -> np.ndarray:
        """The picture as (H, W, 3) uint8 RGB, brought to 8 bits as the model's training images were."""
        return to_rgb(picture, self.info.pixel_range)

    def detect(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """The same for RGB arrays, without the names."""
        if not self.tile:
            return self._detect_whole(images)
        found = []
        for image in images:
            windows = tile_windows(image.shape[1], image.shape[0], self.tile)
            views = [image[y1:y2, x1:x2] for x1, y1, x2, y2 in windows]
            found.append(merge_views(self._detect_whole(views), windows))
        return found

    def cost(self) -> dict[str, Any]:
        """Parameters, and GFLOPs on one image that fills `imgsz`."""
        from detector.model.cost import stage_costs  # Its imports would slow every prediction's start.

        info, (width, height) = self.info, self.imgsz.tolist()
        if isinstance(self.runtime, TorchRuntime):
            return stage_costs(self.runtime.unfused, height, width)["total"]
        return {"parameters": info.parameters, "gflops": (info.gflops or 0) * width * height / math.prod(info.imgsz)}

    def frame(self, size: np.ndarray) -> Letterbox:
        """Where a picture of this (width, height) sits in the network's input."""
        return Letterbox.plan(size, self.imgsz, self.info.fixed)

    def _detect_whole(self, images: Sequence[np.ndarray]) -> list[Detections]:
        frames = [self.frame(np.array([image.shape[1], image.shape[0]])) for image in images]
        return infer(self.runtime, frames, images.__getitem__, self.selection)


def load(
    weights: PathLike,
    *,
    conf: float = 0.25,
    iou: float = 0.7,
    max_det: int | None = None,
    imgsz: int | None = None,
    tile: int | None = None,
    batch: int | None = None,
    device: str = "auto",
    precision: str = "float32",
    cuda_graph: bool = False,
    plugins: Iterable[PathLike] = (),
) -> Predictor:
    """Open a checkpoint or an exported file. Call what it returns on an image, from any thread."""
    registry.load_plugins(plugins)
    selection = Selection(conf, iou, max_det)
    runtime: ModelRuntime | None = open_exported(Path(weights), device)
    if runtime is None:
        saved = load_checkpoint(weights)
        model = saved.build_model()
        runtime = TorchRuntime(model, saved.info(model), choose_device(device), precision, cuda_graph)
    if batch is not None and batch < 1:
        raise UserError(f"batch must be at least 1; got {batch}.")
    runtime.at_once.most = runtime.at_once.most or batch
    return Predictor(runtime, selection, imgsz, tile)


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
