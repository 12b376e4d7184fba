"""`explain`: heat maps of where one or several models look."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from detector import log
from detector.data.images import Letterbox, encode_image, fitted_size, read_image, resize
from detector.engine.checkpoint import load_checkpoint
from detector.engine.confidence import USUAL_CONFIDENCE, Conf, only_classes, resolve_confidence
from detector.engine.gradcam import find_layer, grad_cam
from detector.engine.runtimes import is_exported
from detector.engine.selection import Selection
from detector.engine.sources import Source
from detector.errors import BadFile, UserError, blaming
from detector.files import short_names, write_bytes
from detector.hardware import choose_device
from detector.outputs import check_outputs
from detector.report.drawing import PANEL_SIDE, grid, panel
from detector.schema import check_imgsz
from detector.tools.predict_outputs import refuse_writing_among
from detector.traps import naming_view_errors

_OPACITY = 0.6


class _Explainer:
    def __init__(
        self, weights: Path, layer: str, conf: Conf, classes: Sequence[str], imgsz: int | None, device: str
    ) -> None:
        if is_exported(weights):
            raise BadFile(weights, "an export has no gradients; give the checkpoint that it was made from")
        saved = load_checkpoint(weights)
        self.model = saved.build_model().channels_last(choose_device(device)).requires_grad_(False)
        self.layer, self.names, self.pixel_range = layer, saved.classes, saved.config.data.pixel_range
        self.imgsz = imgsz or saved.config.train.imgsz
        check_imgsz(self.imgsz)
        confidence = resolve_confidence(conf, self.names)
        with blaming(weights):
            find_layer(self.model, layer)
            self.selection = Selection(only_classes(confidence, classes, self.names) if classes else confidence)

    def __call__(self, file: str, pooled: bool) -> tuple[np.ndarray, bool]:
        """The heat map, and whether anything was detected."""
        image = read_image(file, self.pixel_range)
        size = np.array(image.shape[1::-1])
        heat, found = grad_cam(self.model, self.layer, image, Letterbox.plan(size, self.imgsz), self.selection, pooled)
        shown = fitted_size(size, PANEL_SIDE)
        colours = cv2.applyColorMap(cv2.resize((255 * heat).astype(np.uint8), shown.tolist()), cv2.COLORMAP_INFERNO)
        grey = cv2.cvtColor(cv2.cvtColor(resize(image, shown), cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        blend = cv2.addWeighted(grey, 1 - _OPACITY, cv2.cvtColor(colours, cv2.COLOR_BGR2RGB), _OPACITY, 0)
        boxes = found.with_boxes(found.xyxy * np.tile(shown / size, 2))
        return panel(blend, boxes, self.names), len(found.score) > 0


@naming_view_errors()
def explain(
    weights: Sequence[Path],
    sources: Sequence[Source],
    out: Path,
    layer: str = "neck",
    pooled: bool = False,
    conf: Conf = USUAL_CONFIDENCE,
    classes: Sequence[str] = (),
    imgsz: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """Write one picture for each source: the image, and beside it each model's heat map with its detections."""
    if videos := [source.name for source in sources if source.is_video]:
        raise BadFile(videos[0], "is a video, and `explain` takes pictures")
    files = [str(source.place) for source in sources]
    refuse_writing_among(out, files)
    paths = [out / f"{source.name}.png" for source in sources]
    check_outputs(paths, [*files, *weights], overwrite)
    explainers = [_Explainer(file, layer, conf, classes, imgsz, device) for file in weights]
    threshold = f"conf {conf:g}" if isinstance(conf, float) else "conf by class"
    failures = 0
    for source, file, path in zip(sources, files, paths, strict=True):
        try:
            image = read_image(file, explainers[0].pixel_range)
        except BadFile as error:
            log.error("%s", error)
            failures += 1
            continue
        row = [(source.name, resize(image, fitted_size(np.array(image.shape[1::-1]), PANEL_SIDE)))]
        for name, explainer in zip(short_names(weights), explainers, strict=True):
            picture, has_detections = explainer(file, pooled)
            row.append(
                (f"{name}: {layer}, {threshold if has_detections else f'best guess, below {threshold}'}", picture)
            )
        write_bytes(path, encode_image(grid([row]), ".png"))
    log.info("Wrote %s heat maps to %s", f"{len(paths) - failures:,}", out)
    if failures:
        raise UserError(f"{failures} of {len(sources)} sources failed; the others were processed.")
