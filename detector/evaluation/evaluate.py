"""Scoring a model or anyone's detections. With detections, torch is never imported."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from detector import log, registry
from detector.data.clean import summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.errors import UserError, abridge
from detector.evaluation.degrade import SWEEPS
from detector.evaluation.subject import Model, ResultsFile
from detector.files import PathLike, Paths, one_or_many, write_json
from detector.metrics import score
from detector.metrics.curves import Scores
from detector.metrics.thresholds import choose_thresholds
from detector.outputs import check_outputs
from detector.records import Detections
from detector.report.evaluation import report_files, write_report
from detector.report.submission import results_path, write_detections

Facts = dict[str, Any]


def evaluate(
    data: Paths,
    *,
    weights: PathLike | None = None,
    detections: PathLike | None = None,
    split: str | None = None,
    protocol: str = "coco",
    max_det: int | None = None,
    multi_label: bool | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    json: PathLike | None = None,
    out: PathLike | None = None,
    save: Sequence[str] = (),
    overwrite: bool = False,
    robustness: bool = False,
    plugins: Iterable[PathLike] = (),
    **predictor_options: Any,
) -> Facts:
    """Score `weights` or `detections`. The figures are returned, and written to `json` if that is given.

    `out` receives the report, and the detections in each format of `save`. `predictor_options` are `imgsz`,
    `tile`, `batch` and `device`. The figures hold each class's threshold for the best F1, or for `min_precision` or
    `min_recall`.
    """
    if (weights is None) == (detections is None):
        raise UserError("Give either weights or detections to score.")
    save = list(dict.fromkeys(one_or_many(save)))
    if save and not out:
        raise UserError("--save writes into --out; give that too.")
    if detections and (robustness or predictor_options.get("tile") or predictor_options.get("imgsz")):
        raise UserError("--robustness, --tile and --imgsz run a model, so they need --weights.")
    aims = [aim for aim in (min_precision, min_recall) if aim is not None]
    if len(aims) > 1 or not all(0 < aim <= 1 for aim in aims):
        raise UserError("Give one of --min-precision and --min-recall, as a share above 0 and up to 1.")
    registry.load_plugins(plugins)
    dataset = Dataset(data)

    subject: Model | ResultsFile
    if weights:
        subject = Model(dataset, weights, split, max_det, multi_label, bool(save), **predictor_options)
    else:
        subject = ResultsFile(dataset, detections or "", split)
    name, chosen = subject.split_name, subject.split
    outputs = [json]
    if out:
        refuse_writing_into(out, [chosen])
        outputs += [*report_files(Path(out), protocol, robustness), *(results_path(own, Path(out)) for own in save)]
    check_outputs(outputs, chain([weights, detections], registry.LOADED_PLUGINS, dataset.files()), overwrite)
    scorer = partial(score, chosen, protocol=protocol, max_det=max_det)

    scorer(Detections.of())  # If the protocol cannot run, say so before the slow part.
    found, facts = subject.detect()
    scores = scorer(found)
    facts |= _thresholds(scores, min_precision, min_recall)
    if robustness and isinstance(subject, Model):
        facts["robustness"] = list(_sweep(subject, scorer, scores))
    facts["notes"] += [*scores.notes, *summarise(note for note in chosen.problems if note.severity == "warning")]
    if not len(chosen.boxes.image):
        facts["notes"].append("This split has no labels, so no figure is defined.")
    figures = scores.figures | {"split": name, "images": len(chosen)} | facts
    if json:
        write_json(json, figures)
    if out:
        for format in save:
            log.info("Wrote %s", write_detections(format, Path(out), chosen, name, found))
        title = f"{Path(weights or detections or '').name} on {dataset.path.name}"
        log.info("Wrote %s", write_report(Path(out), title, chosen, found, figures, scores.curves))
    return figures


def _thresholds(scores: Scores, precision: float | None, recall: float | None) -> Facts:
    """`thresholds` holds those for the aim, if there is one, and is what `conf` reads."""
    points = {"best F1": choose_thresholds(scores.curves)}
    unfound = [name for name, curve in scores.curves.items() if len(curve.score) and name not in points["best F1"]]
    if unfound:
        scores.notes.append(f"No detection of these is right, so they are given no threshold: {abridge(unfound)}.")
    if precision is not None or recall is not None:
        aim = f"recall {recall:g}" if precision is None else f"precision {precision:g}"
        points[aim] = choose_thresholds(scores.curves, precision, recall)
        if short := [name for name, point in points[aim].items() if not point["reached"]]:
            scores.notes.append(f"No threshold gives {aim} for these, so they have the nearest: {abridge(short)}.")
    chosen = list(points.values())[-1]
    return {"thresholds": {name: point["confidence"] for name, point in chosen.items()}, "operating_points": points}


def _sweep(model: Model, scorer: Callable[[Detections], Scores], plain: Scores) -> Iterator[Facts]:
    from detector.evaluation.detect_split import detect_split

    for sweep, (degrade, neutral, strengths) in SWEEPS.items():
        for strength in sorted([neutral, *strengths]):
            scores = plain
            if strength != neutral:
                scores = scorer(detect_split(model.predictor, model.split, partial(degrade, strength))[0])
            yield {"sweep": sweep, "strength": strength, "map50": scores.figures["map50"], "map": scores.figures["map"]}
