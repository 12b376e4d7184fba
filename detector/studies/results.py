"""A study's figures on one dataset: its runs', other programs', and the draws that a bootstrap needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.splits import scoring_split
from detector.engine.checkpoint import load_checkpoint
from detector.engine.predictor import load
from detector.errors import UserError
from detector.evaluation.detect_split import latency_ms
from detector.evaluation.subject import Model, ResultsFile
from detector.files import read_json, write_json
from detector.metrics import score
from detector.metrics.paired import RESAMPLES, resampled
from detector.records import Detections, Split
from detector.report.study import Seeds, figure_of, study_columns
from detector.studies.study import Run, Study

Draws = dict[str, list[float | None]]  # each figure on each draw of the images

_NEARLY_ALL = 0.95


def outside_results(study: Study, dataset: Dataset, runs: Sequence[Run], out: Path) -> dict[str, Seeds]:
    """The variants that are other programs' detections, scored on the images that the `runs` will be."""
    results: dict[str, Seeds] = {}
    for title, variant in study.variants.items():
        for seed, file in enumerate(variant.detections):
            subject = ResultsFile(dataset, file, runs[0].split if runs else study.split)
            refuse_writing_into(out, [subject.split])
            if runs and subject.split.images.file.tolist() != runs[0].scored_files:
                raise UserError(f"'{title}' would be scored on other images than the trained variants. Give a `split`.")
            found = subject.detect()[0]
            scores = score(subject.split, found, study.protocol)
            facts = {"split": subject.split_name, "notes": scores.notes, "draws": _draws(study, subject.split, found)}
            results.setdefault(title, {})[seed] = scores.figures | facts
    return results


def gather_results(study: Study, runs: Sequence[Run], outside: dict[str, Seeds], device: str) -> dict[str, Seeds]:
    """By variant, in the study's order."""
    planned = {run.variant for run in runs} | outside.keys()
    results = {title: outside.get(title, {}) for title in study.variants if title in planned}
    finished = [run for run in runs if run.scores.exists()]
    for run in finished:
        figures = read_json(run.scores) | {"latency_ms": _latency(run, device)}
        figures["notes"] += _notes_on_start(run)
        results[run.variant][run.config.train.seed] = figures

    baseline, *others = results
    unpaired = [title for title in others if len(results[title].keys() & results[baseline].keys()) < 2]
    unpaired = [title for title in unpaired if results[title] and results[baseline]]
    for run in finished:
        if unpaired and run.variant in (baseline, *unpaired):
            results[run.variant][run.config.train.seed]["draws"] = _draws_of_run(study, run, device)
    return results


def _notes_on_start(run: Run) -> list[str]:
    """A variant that few of the starting weights fit must not pass for a pretrained one."""
    last = run.folder / "run/last.pt"
    if not run.weights or not last.exists():
        return []
    start, own = load_checkpoint(run.weights).weights, load_checkpoint(last).weights
    fitting = sum(tensor.numel() for name, tensor in own.items() if name in start and start[name].shape == tensor.shape)
    share = fitting / sum(tensor.numel() for tensor in own.values())
    return [f"'{run.variant}' has {share:.0%} of its weights from {run.weights.name}."] if share < _NEARLY_ALL else []


def _latency(run: Run, device: str) -> float | None:
    """Measured once, after all training, when the device is idle."""
    path, last = run.folder / "latency.json", run.folder / "run/last.pt"
    if last.exists() and not path.exists():
        predictor = load(last, device=device)
        _, split = scoring_split(run.data, run.split, predictor.info.val_split, predictor.info.held_out)
        write_json(path, latency_ms(predictor, split))
    return read_json(path) if path.exists() else None


def _draws_of_run(study: Study, run: Run, device: str) -> Draws:
    path, last = run.scores.with_name(run.scores.name.replace("scores", "draws")), run.folder / "run/last.pt"
    draws = read_json(path) if path.exists() else {}
    if last.exists() and not draws.keys() >= set(_paired_keys(study)):
        model = Model(run.data, last, run.split, device=device)
        draws = _draws(study, model.split, model.detect()[0])
        write_json(path, draws, indent=None)
    return draws


def _paired_keys(study: Study) -> list[str]:
    return [key for key, column in study_columns(study.protocol, study.classes).items() if column.paired]


def _draws(study: Study, split: Split, found: Detections) -> Draws:
    bar: dict[str, Any] = {"desc": "resampling", "total": RESAMPLES, "leave": False, "disable": None}
    figures = [score(*draw, study.protocol).figures for draw in tqdm(resampled(split, found), **bar)]
    return {key: [figure_of(own, key) for own in figures] for key in _paired_keys(study)}
