"""The one predictor: any checkpoint or exported file, behind the same pre- and post-processing."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from detector import log, registry
from detector.data.images import Letterbox
from detector.engine.checkpoint import load_checkpoint
from detector.engine.confidence import USUAL_CONFIDENCE, Classes, Conf, listed, only_classes, resolve_confidence
from detector.engine.inference import infer
from detector.engine.pictures import Picture, to_rgb
from detector.engine.result import NamedDetections
from detector.engine.runtimes import ModelRuntime, TorchRuntime, open_exported
from detector.engine.selection import Selection
from detector.engine.sources import Source, ahead, find_sources, holds_many
from detector.engine.tiles import merge_views, tile_windows
from detector.errors import BadFile, UserError
from detector.files import PathLike, Paths, one_or_many
from detector.hardware import choose_device
from detector.records import Detections
from detector.schema import SIZE_STEP, check_imgsz
from detector.text import one_line

if TYPE_CHECKING:
    from detector.report.video import Frame

_MOST_DECODED = 1 << 26  # pixels of the pictures that wait for one batch


class Predictor:
    """A loaded model. Call it on a picture, a list of them, a folder or a video."""

    def __init__(
        self, runtime: ModelRuntime, selection: Selection, imgsz: int | None = None, tile: int | None = None
    ) -> None:
        self.runtime, self.selection, self.tile = runtime, selection, tile
        self.info = runtime.info
        self.classes = self.info.classes
        self.wanted: list[str | int] | None = None  # the only classes to report
        self.imgsz = np.broadcast_to(imgsz or self.info.imgsz, 2)  # width, height
        check_imgsz(*self.imgsz.tolist())
        if self.info.fixed and self.imgsz.tolist() != self.info.imgsz:
            raise UserError("This export only takes {}×{} images; leave imgsz out.".format(*self.info.imgsz))
        if tile is not None and tile < SIZE_STEP:
            raise UserError(f"tile must be at least {SIZE_STEP} pixels; got {tile}.")

    def __call__(self, source: Picture | list[Any], conf: Conf | None = None, classes: Classes | None = None) -> Any:
        """Detect objects in a file, a PIL image or an (H, W, 3) uint8 **RGB** array, or in a list of them.

        A folder, a glob, a video or a stream gives an iterator of results instead, as `stream` does. `conf` and
        `classes` take the place of those that the model was loaded with.
        """
        if isinstance(source, str | os.PathLike) and holds_many(source):
            return self.stream(source, conf, classes)
        if not isinstance(source, list):
            return self([source], conf, classes)[0]
        names = [Path(picture).name if isinstance(picture, str | os.PathLike) else "" for picture in source]
        return self._results(list(map(self.read, source)), names, self.selecting(conf, classes))

    def stream(
        self, source: Paths | int, conf: Conf | None = None, classes: Classes | None = None
    ) -> Iterator[NamedDetections]:
        """A result for each picture or frame of whatever `detector predict` takes, made as it is asked for."""
        sources = find_sources([str(source)] if isinstance(source, int) else one_or_many(source))
        return self._stream(sources, self.selecting(conf, classes))

    def _stream(self, sources: Sequence[Source], selection: Selection) -> Iterator[NamedDetections]:
        for _, result in self.of_images([own for own in sources if not own.is_video], selection):
            if isinstance(result, BadFile):
                raise result
            yield result
        for video in (own for own in sources if own.is_video):
            yield from (result for _, result in self.of_video(video, selection))

    def of_images(
        self, sources: Sequence[Source], selection: Selection
    ) -> Iterator[tuple[Source, NamedDetections | BadFile]]:
        """Each file's result, or the reason that it cannot be read. The next files are read meanwhile."""
        for group in ahead(self._read_groups(sources)):
            good = {source: image for source, image in group.items() if not isinstance(image, BadFile)}
            results = iter(self._results(list(good.values()), [source.name for source in good], selection))
            yield from ((source, own if isinstance(own, BadFile) else next(results)) for source, own in group.items())

    def of_video(self, source: Source, selection: Selection) -> Iterator[tuple["Frame", NamedDetections]]:
        from detector.engine.video import open_video  # This loads FFmpeg, which still images have no need of.

        video = open_video(source)
        frames = tqdm(ahead(video), one_line(source.name), video.length, leave=False, disable=None)
        for index, frame in enumerate(frames):
            yield frame, replace(self._results([frame.image], [source.name], selection)[0], frame=index)

    def selecting(self, conf: Conf | None = None, classes: Classes | None = None) -> Selection:
        """The model's own selection, or that for another `conf` or other `classes`."""
        confidence = self.selection.confidence if conf is None else resolve_confidence(conf, self.classes)
        wanted = self.wanted if classes is None else classes
        if wanted is not None:
            confidence = only_classes(confidence, wanted, self.classes)
        return replace(self.selection, confidence=confidence)

    def read(self, picture: Picture) -> np.ndarray:
        """The picture as (H, W, 3) uint8 RGB, brought to 8 bits as the model's training images were."""
        return to_rgb(picture, self.info.pixel_range)

    def detect(self, images: Sequence[np.ndarray], selection: Selection | None = None) -> list[Detections]:
        """The detections in RGB arrays, without the names."""
        selection = selection or self.selecting()
        if not self.tile:
            return self._detect_whole(images, selection)
        found = []
        for image in images:
            windows = tile_windows(image.shape[1], image.shape[0], self.tile)
            views = [image[y1:y2, x1:x2] for x1, y1, x2, y2 in windows]
            found.append(merge_views(self._detect_whole(views, selection), windows))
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

    def _read_groups(self, sources: Sequence[Source]) -> Iterator[dict[Source, np.ndarray | BadFile]]:
        """A CPU gains little from batches, so it gets them only if the user asks."""
        unasked = self.runtime.device.type == "cpu" and not self.runtime.at_once.most
        group: dict[Source, np.ndarray | BadFile] = {}
        for source in sources:
            try:
                group[source] = self.read(str(source.place))
            except BadFile as error:
                group[source] = error
            pixels = sum(image.size // 3 for image in group.values() if isinstance(image, np.ndarray))
            is_full = unasked or len(group) >= self.runtime.batch_size(self.imgsz) or pixels > _MOST_DECODED
            if is_full or source is sources[-1]:
                yield group
                group = {}

    def _results(
        self, images: Sequence[np.ndarray], sources: Sequence[str], selection: Selection
    ) -> list[NamedDetections]:
        results = []
        for image, source, found in zip(images, sources, self.detect(images, selection), strict=True):
            names, scores = [self.classes[index] for index in found.classes], found.score.astype(np.float32)
            results.append(NamedDetections(found.xyxy, scores, found.classes, names, source=source, image=image))
        return results

    def _detect_whole(self, images: Sequence[np.ndarray], selection: Selection) -> list[Detections]:
        frames = [self.frame(np.array([image.shape[1], image.shape[0]])) for image in images]
        return infer(self.runtime, frames, images.__getitem__, selection)


def load(
    weights: PathLike,
    *,
    conf: Conf | None = None,
    classes: Classes | None = None,
    iou: float = 0.7,
    max_det: int | None = None,
    imgsz: int | None = None,
    tile: int | None = None,
    batch: int | None = None,
    device: str = "auto",
    precision: str = "float32",
    cuda_graph: bool | None = False,
    plugins: Iterable[PathLike] = (),
) -> Predictor:
    """Open a checkpoint or an exported file. Call what it returns on an image, from any thread.

    `conf` is one threshold, or one for each class as a mapping or a JSON file. By default it is 0.25, or what an export
    carries. `classes` are the only ones to report.
    """
    registry.load_plugins(plugins)
    runtime: ModelRuntime | None = open_exported(Path(weights), device, precision)
    if runtime is None:
        saved = load_checkpoint(weights)
        model = saved.build_model()
        runtime = TorchRuntime(model, saved.info(model), choose_device(device), precision, cuda_graph)
    if batch is not None and batch < 1:
        raise UserError(f"batch must be at least 1; got {batch}.")
    runtime.at_once.most = runtime.at_once.most or batch
    info = runtime.info
    carried = resolve_confidence(info.thresholds or USUAL_CONFIDENCE, info.classes)
    confidence = carried if conf is None else resolve_confidence(conf, info.classes)
    if info.nms and info.thresholds and np.less(confidence, carried).any():
        log.warning("This export suppresses in its graph, and finds nothing below the conf that it was made with.")
    predictor = Predictor(runtime, Selection(confidence, iou, max_det), imgsz, tile)
    if classes is not None:
        predictor.wanted = listed(classes)
        predictor.selecting()  # This refuses a name that the model lacks.
    return predictor
