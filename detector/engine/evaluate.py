"""Scoring a model or anyone's detections. With detections, torch is never imported."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from detector.metrics.curves import Scores
from detector.metrics.protocols import score
from detector.records import Detections, Kind, Split
from detector.report.evaluation import write_report

if TYPE_CHECKING:
    from detector.engine.predictor import Predictor

log = logging.getLogger("detector")

Facts = dict[str, Any]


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
) -> Facts:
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
    name, chosen = _usable_split(dataset, split, record, needs_pixels=predictor is not None)
    if (detections or save or not chosen.classes) and dataset.layout.name != "coco":
        chosen = chosen.with_classes(dataset.classes())  # results files go by the whole dataset's numbering
    if out:
        refuse_writing_into(out, [chosen])

    if predictor:
        found, facts = _run_model(predictor, chosen, protocol, max_det, robustness)
    else:
        found, facts = read_detections(detections or "", chosen, dataset.layout.name in ("yolo", "coco")), {"notes": []}
    scores = score(chosen, found, protocol, max_det)
    facts["notes"] += [*scores.notes, *summarise(own for own in chosen.problems if own.severity == "warning")]
    if not len(chosen.boxes.image):
        facts["notes"].append("This split has no labels, so no figure is defined.")
    figures = scores.figures | {"split": name, "images": len(chosen)} | facts
    if out:
        for format in save:
            log.info("Wrote %s", write_detections(format, Path(out), chosen, name, found))
        subject = f"{Path(weights or detections or '').name} on {dataset.path.name}"
        log.info("Wrote %s", write_report(Path(out), subject, chosen, found, figures, scores.curves))
    return figures


def _usable_split(dataset: Dataset, wanted: str | None, record: Sequence[Any], needs_pixels: bool) -> tuple[str, Split]:
    name, split = scoring_split(dataset, wanted, *record)
    if not len(split):
        raise BadFile(dataset.path, f"the split '{name}' is empty")
    refuse_errors(error for error in split.errors if needs_pixels or error.kind != BAD_IMAGE)
    return name, split


def _run_model(
    predictor: "Predictor", split: Split, protocol: str, max_det: int | None, robustness: bool
) -> tuple[Detections, Facts]:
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
    facts = {"ms_per_image": ms_per_image, "multi_label": predictor.selection.multi_label, "notes": notes}
    if robustness:
        facts["robustness"] = list(_sweep(predictor, split, found, partial(score, protocol=protocol, max_det=max_det)))
    return found, predictor.cost() | facts


def _sweep(predictor: "Predictor", split: Split, plain: Detections, scorer: Callable[..., Scores]) -> Iterator[Facts]:
    from detector.engine.detect_split import detect_split

    for sweep, (degrade, neutral, strengths) in SWEEPS.items():
        for strength in sorted([neutral, *strengths]):
            found = plain if strength == neutral else detect_split(predictor, split, partial(degrade, strength))[0]
            figures = scorer(split, found).figures
            yield {"sweep": sweep, "strength": strength, "map50": figures["map50"], "map": figures["map"]}
