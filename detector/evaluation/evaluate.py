"""Scoring a model or anyone's detections. With detections, torch is never imported."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from detector import log, registry
from detector.data.clean import refuse_errors, summarise
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.index import BAD_IMAGE, numbered
from detector.data.results import read_detections
from detector.data.splits import scoring_split
from detector.data.unread import missed_labels
from detector.errors import BadFile, UserError
from detector.evaluation.degrade import SWEEPS
from detector.files import PathLike, Paths, one_or_many, write_json
from detector.metrics import score
from detector.metrics.curves import Scores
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
    `tile`, `batch` and `device`.
    """
    if (weights is None) == (detections is None):
        raise UserError("Give either weights or detections to score.")
    save = list(dict.fromkeys(one_or_many(save)))
    if save and not out:
        raise UserError("--save writes into --out; give that too.")
    if detections and (robustness or predictor_options.get("tile") or predictor_options.get("imgsz")):
        raise UserError("--robustness, --tile and --imgsz run a model, so they need --weights.")
    registry.load_plugins(plugins)
    dataset = Dataset(data)

    if weights:
        from detector.engine.predictor import load
        from detector.engine.selection import scoring_selection
        from detector.evaluation.detect_split import caveats, detect_split

        predictor = load(weights, **predictor_options)
        name, chosen = scoring_split(dataset, split, predictor.info.val_split, predictor.info.held_out)
        multi_label = predictor.info.multi_label if multi_label is None else multi_label
        predictor.selection = scoring_selection(chosen, max_det, multi_label)
    else:
        name, chosen = scoring_split(dataset, split)
    if not len(chosen):
        raise BadFile(dataset.path, f"the split '{name}' is empty")
    refuse_errors(error for error in chosen.errors if weights or error.kind != BAD_IMAGE)
    refuse_errors(missed_labels(dataset, chosen))
    if (detections or save or not chosen.classes) and dataset.layout.name != "coco":
        chosen = chosen.with_classes(dataset.classes())  # results files go by the whole dataset's numbering
    if weights and not chosen.classes:
        chosen = chosen.with_classes(numbered(predictor.classes))  # unlabelled photos have none of their own
    outputs = [json]
    if out:
        refuse_writing_into(out, [chosen])
        outputs += [*report_files(Path(out), protocol, robustness), *(results_path(own, Path(out)) for own in save)]
    check_outputs(outputs, chain([weights, detections], registry.LOADED_PLUGINS, dataset.files()), overwrite)
    scorer = partial(score, chosen, protocol=protocol, max_det=max_det)

    if weights:
        scorer(Detections.of())  # if the protocol cannot run, say so before the slow part
        found, ms_per_image = detect_split(predictor, chosen)
        facts: Facts = predictor.cost() | {"ms_per_image": ms_per_image, "multi_label": multi_label}
        facts |= {"kept_per_image": predictor.selection.max_det, "notes": list(caveats(predictor, chosen, name))}
    else:
        found, facts = read_detections(detections or "", chosen, dataset.layout.name), {"notes": []}
    scores = scorer(found)
    if robustness:
        facts["robustness"] = list(_sweep(lambda how: scorer(detect_split(predictor, chosen, how)[0]), scores))
    facts["notes"] += [*scores.notes, *summarise(note for note in chosen.problems if note.severity == "warning")]
    if not len(chosen.boxes.image):
        facts["notes"].append("This split has no labels, so no figure is defined.")
    figures = scores.figures | {"split": name, "images": len(chosen)} | facts
    if json:
        write_json(json, figures)
    if out:
        for format in save:
            log.info("Wrote %s", write_detections(format, Path(out), chosen, name, found))
        subject = f"{Path(weights or detections or '').name} on {dataset.path.name}"
        log.info("Wrote %s", write_report(Path(out), subject, chosen, found, figures, scores.curves))
    return figures


def _sweep(score_degraded: Callable[[Any], Scores], plain: Scores) -> Iterator[Facts]:
    for sweep, (degrade, neutral, strengths) in SWEEPS.items():
        for strength in sorted([neutral, *strengths]):
            figures = (plain if strength == neutral else score_degraded(partial(degrade, strength))).figures
            yield {"sweep": sweep, "strength": strength, "map50": figures["map50"], "map": figures["map"]}
