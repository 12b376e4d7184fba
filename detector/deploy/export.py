"""From a checkpoint to a checked export."""

import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import torch

from detector import log, registry
from detector.data.clean import refuse_errors
from detector.data.dataset import Dataset
from detector.data.images import Letterbox, read_image
from detector.data.splits import scoring_split
from detector.deploy import exporters
from detector.deploy.exportable import Exportable
from detector.deploy.quantise import quantise
from detector.engine.checkpoint import load_checkpoint
from detector.engine.confidence import USUAL_CONFIDENCE, Conf, resolve_confidence
from detector.engine.fast.fusing import fused
from detector.engine.info import ModelInfo
from detector.engine.predictor import Predictor
from detector.engine.runtimes import ExportRuntime, open_exported
from detector.engine.selection import Selection, scoring_selection
from detector.errors import BadFile, UserError, check_name
from detector.evaluation.detect_split import detect_split, latency_ms
from detector.files import PathLike, Paths
from detector.metrics.coco import score_coco
from detector.model import to_input
from detector.model.cost import stage_costs
from detector.outputs import check_outputs
from detector.records import Split
from detector.schema import SIZE_STEP, check_imgsz
from detector.traps import naming_view_errors

CALIBRATION_IMAGES = 128
MAX_INT8_LOSS = 0.05  # of AP; beyond this the export is broken, not just coarser


@naming_view_errors()
def export(
    weights: PathLike,
    out: PathLike,
    format: str = "onnx",
    *,
    imgsz: int | Sequence[int] | None = None,
    fixed: bool = False,
    nms: bool = False,
    conf: Conf = USUAL_CONFIDENCE,
    half: bool = False,
    int8: bool = False,
    data: Paths | None = None,
    plugins: Iterable[PathLike] = (),
    overwrite: bool = False,
) -> Path:
    """Write the model, run the file against PyTorch, and only then move it to `out`.

    `imgsz` is one side, or (height, width). `conf` is one threshold, or one for each class as a mapping or a JSON
    file. It goes into the file's metadata, and `nms` also puts suppression at it inside the graph.
    """
    path = _destination(Path(out), format)
    _check_options(format, nms, half, int8, data)
    exporters.require_format(format)
    registry.load_plugins(plugins)
    checkpoint, dataset = load_checkpoint(weights), Dataset(data) if data else None
    files = exporters.output_files(path)
    check_outputs(files, chain([weights], dataset.files() if dataset else ()), overwrite)
    confidence = resolve_confidence(conf, checkpoint.classes)
    model, selection = checkpoint.build_model(), Selection(confidence) if nms else None
    height, width = _sides(checkpoint.config.train.imgsz if imgsz is None else imgsz)
    cost = stage_costs(model, height, width)["total"]
    info = replace(checkpoint.info(model), imgsz=[width, height], fixed=fixed, nms=nms, **cost)
    if nms or confidence != USUAL_CONFIDENCE:
        each = np.broadcast_to(confidence, len(info.classes)).tolist()
        info = replace(info, thresholds=dict(zip(info.classes, each, strict=True)))
    pictures = _training_pictures(dataset) if dataset else []

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as scratch:
        onnx, staged = Path(scratch, "float.onnx"), Path(scratch, "staged", path.name)
        staged.parent.mkdir()
        program = exporters.trace(Exportable(fused(model), selection, half), info)
        if format == "pt2":
            exporters.write_pt2(program, info, staged)
        else:
            exporters.write_onnx(program, info, onnx)
            exporters.convert(onnx, info, staged)
        batches = _test_batches(info, pictures)
        difference = exporters.verify(_open(staged), Exportable(model, selection), batches, half)
        log.info("The export agrees with PyTorch: boxes differ by at most %.2g px.", difference)
        if int8 and dataset:
            _to_int8(onnx, info, staged, format, dataset, pictures)
        if path.with_name(exporters.SIDECAR) in files:
            exporters.write_sidecar(info, staged.with_name(exporters.SIDECAR))
        for file in sorted(staged.parent.iterdir()):
            os.replace(file, path.with_name(file.name))
    log.info("Wrote %s", path)
    return path


def _to_int8(onnx: Path, info: ModelInfo, staged: Path, format: str, dataset: Dataset, pictures: list[str]) -> None:
    _, split = scoring_split(dataset, None, info.val_split, info.held_out)
    refuse_errors(split.problems)
    before = _measure("float", _open(staged), split)
    inputs = (to_input(_batch([read_image(file, info.pixel_range)], info)).contiguous().numpy() for file in pictures)
    quantise(onnx, quantised := onnx.with_stem("int8"), inputs, format)
    exporters.convert(quantised, info, staged)
    if (lost := before - _measure("INT8", _open(staged), split)) > MAX_INT8_LOSS:
        raise UserError(f"INT8 loses {100 * lost:.1f} AP points with this model, so nothing was written.")


def _sides(imgsz: int | Sequence[int]) -> tuple[int, int]:
    if len(sides := np.atleast_1d(imgsz).tolist()) > 2:
        raise UserError("imgsz is one side, or a height and a width.")
    check_imgsz(*sides)
    return sides[0], sides[-1]


def _destination(out: Path, format: str) -> Path:
    check_name("format", format, exporters.SUFFIXES)
    suffix = exporters.SUFFIXES[format]
    if out.is_dir() or (format == "openvino" and out.suffix != suffix and not out.exists()):
        return out / f"model{suffix}"
    if out.suffix != suffix:
        raise BadFile(out, f"an export in the {format} format must end in {suffix}")
    return out


def _check_options(format: str, nms: bool, half: bool, int8: bool, data: Paths | None) -> None:
    if int8 and (format not in ("onnx", "openvino") or half):
        raise UserError("--int8 is for the onnx and openvino formats, without --half.")
    if int8 and not data:
        raise UserError("--int8 needs --data, to calibrate on and to measure the loss of AP.")
    if nms and format == "tensorrt":
        raise UserError("--nms is not available for TensorRT.")


def _open(path: Path) -> ExportRuntime:
    runtime = open_exported(path, "cuda" if path.suffix == ".engine" else "cpu")
    assert runtime is not None
    return runtime


def _training_pictures(dataset: Dataset) -> list[str]:
    split = dataset.split(dataset.train_name or dataset.names[0])
    refuse_errors(split.problems)
    return np.random.default_rng(0).permutation(split.images.file)[:CALIBRATION_IMAGES].tolist()


def _batch(images: list[np.ndarray], info: ModelInfo) -> torch.Tensor:
    frame = Letterbox.plan(np.array(images[0].shape[1::-1]), np.array(info.imgsz), info.fixed)
    return torch.from_numpy(np.stack([frame.paint(image) for image in images]))


def _test_batches(info: ModelInfo, pictures: list[str]) -> list[torch.Tensor]:
    """A wide batch and a tall one of coloured blobs, and two real pictures if there are any."""
    rng, long = np.random.default_rng(0), max(info.imgsz)
    short = math.ceil(long / 2 / SIZE_STEP) * SIZE_STEP

    def blobs(*size: int) -> np.ndarray:
        return cv2.resize(rng.integers(256, size=(8, 8, 3), dtype=np.uint8), size, interpolation=cv2.INTER_CUBIC)

    wide = [blobs(long, short) for _ in range(1 if info.fixed else 2)]
    real = [[read_image(file, info.pixel_range)] for file in pictures[:2]]
    return [_batch(images, info) for images in (wide, [blobs(short, long)], *real)]


def _measure(label: str, runtime: ExportRuntime, split: Split) -> float:
    ap = score_coco(split, detect_split(Predictor(runtime, scoring_selection(split)), split)[0]).figures["map"] or 0.0
    log.info("%-5s  AP %.4f  %.1f ms per image", label, ap, latency_ms(Predictor(runtime, Selection()), split))
    return ap
