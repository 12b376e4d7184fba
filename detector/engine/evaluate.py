"""Scoring a model or anyone's detections. With detections, torch is never imported."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detector import registry
from detector.data.clean import refuse_errors, summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.degrade import SWEEPS
from detector.data.index import BAD_IMAGE
from detector.data.results import read_detections, write_detections
from detector.data.splits import image_keys, scoring_split, short_keys
from detector.errors import UserError
from detector.files import BadFile, PathLike
from detector.metrics.protocols import score
from detector.records import Detections, Kind, Split
from detector.report.evaluation import write_report

if TYPE_CHECKING:
    from detector.engine.predictor import Predictor

log = logging.getLogger("detector")


def evaluate(
    data: PathLike,
    *,
    weights: PathLike | None = None,
    detections: PathLike | None = None,
    split: str | None = None,
    protocol: str = "coco",
    max_det: int | None = None,
    out: PathLike | None = None,
    save: Sequence[str] = (),
    robustness: bool = False,
    plugins: Iterable[PathLike] = (),
    **predictor_options: Any,
) -> dict[str, Any]:
    """Score `weights` or `detections`, and return the figures that `evaluate --json` writes.

    `out` receives the report, and the detections in each format of `save`. `predictor_options` are `imgsz`,
    `tile`, `multi_label` and `device`.
    """
    if (weights is None) == (detections is None):
        raise UserError("Give either weights or detections to score.")
    if save and not out:
        raise UserError("--save writes into --out; give that too.")
    if detections and (robustness or predictor_options.get("tile") or predictor_options.get("imgsz")):
        raise UserError("--robustness, --tile and --imgsz run a model, so they need --weights.")
    registry.load_plugins(plugins)
    dataset = Dataset(data)

    predictor = None
    if weights:
        from detector.engine.predictor import open_for_scoring

        predictor = open_for_scoring(weights, max_det, **predictor_options)
    record = (predictor.runtime.info.val_split, predictor.runtime.info.held_out) if predictor else ()
    name, chosen = scoring_split(dataset, split, *record)
    if not len(chosen):
        raise BadFile(dataset.path, f"the split '{name}' is empty")
    refuse_errors(problem for problem in chosen.problems if predictor or problem.kind != BAD_IMAGE)
    if (detections or save) and dataset.layout.name != "coco":
        chosen = chosen.with_classes(dataset.classes())
    if out:
        refuse_writing_into(out, [chosen])

    if predictor:
        found, facts = _run_model(predictor, chosen, protocol, max_det, robustness)
    else:
        found, facts = read_detections(detections or "", chosen, dataset.layout.name in ("yolo", "coco")), {"notes": []}
    scores = score(chosen, found, protocol, max_det)
    facts["notes"] += [*scores.notes, *summarise(own for own in chosen.problems if own.severity == "warning")]
    figures = scores.figures | {"split": name, "images": len(chosen)} | facts
    if out:
        for format in save:
            log.info("Wrote %s", write_detections(format, Path(out), chosen, name, found))
        subject = f"{Path(weights or detections or '').name} on {dataset.path.name}"
        log.info("Wrote %s", write_report(Path(out), subject, chosen, found, figures, scores.curves))
    return figures


def _run_model(
    predictor: "Predictor", split: Split, protocol: str, max_det: int | None, robustness: bool
) -> tuple[Detections, dict[str, Any]]:
    from detector.engine.detect_split import detect_split

    score(split, Detections.of([], [], [], []), protocol)  # if the protocol cannot run, say so before the slow part
    found, ms_per_image, notes = detect_split(predictor, split)
    cap, objects = predictor.selection.max_det, np.bincount(split.boxes.image[split.boxes.kind == Kind.OBJECT])
    if (objects > cap).any() and not predictor.tile:
        notes.append(
            f"{(objects > cap).sum():,} images hold more objects than the {cap} detections kept. Raise --max-det."
        )
    if seen := int(np.isin(short_keys(image_keys(split)), predictor.runtime.info.trained_on).sum()):
        notes.append(f"The model was trained on {seen:,} of these {len(split):,} images, so the figures flatter it.")
    if predictor.runtime.info.nms:
        notes.append("This export drops low scores itself, so its AP is lower than the checkpoint's.")
    facts: dict[str, Any] = predictor.cost() | {
        "ms_per_image": ms_per_image,
        "multi_label": predictor.selection.multi_label,
        "notes": notes,
    }
    if robustness:
        facts["robustness"] = []
        for sweep, (degrade, neutral, strengths) in SWEEPS.items():
            for strength in sorted([neutral, *strengths]):
                own = (
                    found
                    if strength == neutral
                    else detect_split(predictor, split, partial(degrade, strength)).detections
                )
                figures = score(split, own, protocol, max_det).figures
                facts["robustness"].append(
                    {"sweep": sweep, "strength": strength} | {k: figures[k] for k in ("map50", "map")}
                )
    return found, facts
