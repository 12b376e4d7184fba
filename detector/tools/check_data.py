"""`check-data`: what a dataset holds, what is wrong with it, and whether training could go ahead."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detector.data.clean import clean
from detector.data.dataset import Dataset, refuse_writing_into
from detector.data.duplicates import group_copies, signatures
from detector.data.images import choose_pixel_range, encode_image, fitted_size
from detector.data.index import BAD_IMAGE
from detector.data.splits import TrainingData, training_data
from detector.data.unread import missed_labels, unread_files
from detector.errors import UserError
from detector.files import Paths, write_bytes, write_json, write_text
from detector.outputs import check_outputs
from detector.records import Kind, Problem, Split
from detector.report.drawing import sample_sheet
from detector.report.plots import plot_box_sizes
from detector.report.tables import to_csv, to_text
from detector.schema import STRIDES, Config

if TYPE_CHECKING:
    from detector.engine.predictor import Predictor

_SHOWN_PER_KIND, _SHEET_SAMPLES = 5, 16
_FILES = ("problems.csv", "box_sizes.png", "augmented.jpg")
_SUSPECT_FILES = ("suspects.html", "suspects.csv")
_SHOWN_SUSPECTS = 10


def check_data(
    paths: Paths,
    config: Config,
    out: Path | None = None,
    json: Path | None = None,
    overwrite: bool = False,
    model: "Predictor | None" = None,
) -> dict[str, Any]:
    dataset, splits, problems = Dataset(paths), {}, []
    for name in dataset.names:
        try:
            splits[name] = dataset.split(name)
        except UserError as error:
            file = getattr(error, "file", str(dataset.path))
            problems.append(Problem("error", "unreadable split", file, 0, f"'{name}': {error}"))
    classes = dataset.classes()
    splits = {name: split.with_classes(classes) for name, split in splits.items()}
    if model:
        from detector.evaluation.detect_split import match_classes  # This needs torch.

        match_classes(model.classes, list(classes))  # A model of other classes is refused before anything is written.
    if out:
        refuse_writing_into(out, list(splits.values()))
    names = [*_FILES, *_SUSPECT_FILES] if model else _FILES
    check_outputs([json, *(out / name for name in names)] if out else [json], dataset.files(), overwrite)
    problems += [problem for split in splits.values() for problem in clean(split).problems]
    problems += [problem for split in splits.values() for problem in missed_labels(dataset, split)]
    problems += unread_files(dataset)
    damaged, copies = _decode_all(splits, {problem.image for problem in problems if problem.severity == "error"})

    data, refusal = None, None
    try:
        data = training_data(dataset, config.data, config.train.seed)
        config.data.pixel_range = choose_pixel_range(config.data.pixel_range, data.train.images.file.tolist())
        used = {*data.train.images.file.tolist(), *data.val.images.file.tolist()}
        refusal = next((str(problem) for problem in damaged if problem.image in used), None)
    except UserError as error:
        refusal = str(error)
        if not any(problem.severity == "error" for problem in problems):
            problems.append(Problem("error", "training refused", str(dataset.path), 0, refusal))
    problems = list(dict.fromkeys([*problems, *damaged, *copies]))
    sides = _shorter_sides([data.train] if data else splits.values(), config.train.imgsz)
    if out:
        _write_pictures(out, sides, None if refusal else data, config)
        write_text(out / "problems.csv", to_csv([problem._asdict() for problem in problems]))
    report = {
        "layout": dataset.layout.name,
        "classes": list(classes),
        "splits": {name: _counts(split) for name, split in splits.items()},
        "imgsz": config.train.imgsz,
        "too_small": {level: float(np.mean(sides < stride)) for level, stride in STRIDES.items() if len(sides)},
        "problems": [problem._asdict() for problem in problems],
        "refusal": refusal,
    }
    if model:
        report["suspects"] = _suspects(model, dataset, problems, out)
    if json:
        write_json(json, report)
    return report


def _suspects(model: "Predictor", dataset: Dataset, problems: list[Problem], out: Path | None) -> list[dict[str, Any]]:
    from detector.tools.suspects import find_suspects, write_suspects  # This needs torch.

    split = dataset.everything()
    broken = [problem.image for problem in problems if problem.severity == "error"]
    split = split.take(~np.isin(split.images.file, broken))
    suspects = find_suspects(model, split) if len(split) else []
    if out:
        page, table = (out / name for name in _SUSPECT_FILES)
        write_suspects(page, table, split, suspects, model)
    return suspects


def describe(report: dict[str, Any]) -> str:
    def row(title: str, counts: Iterable[int]) -> dict[str, Any]:
        return {report["layout"]: title} | dict(zip(report["splits"], counts, strict=True))

    splits, problems = report["splits"].values(), [Problem(**problem) for problem in report["problems"]]
    table = [row(key, (counts[key] for counts in splits)) for key in ("images", "backgrounds", "boxes", "ignored")]
    table += [row(f"  {name}", (counts["per_class"][name] for counts in splits)) for name in report["classes"]]
    paragraphs = [to_text(table)]
    if shares := [f"{key.upper()} ({STRIDES[key]} px) {share:.1%}" for key, share in report["too_small"].items()]:
        paragraphs.append(f"Boxes narrower than a stride at imgsz {report['imgsz']}: {', '.join(shares)}.")
    for kind in dict.fromkeys(problem.kind for problem in problems):
        alike = [problem for problem in problems if problem.kind == kind]
        more = " (--json or --out lists them all)" if len(alike) > _SHOWN_PER_KIND else ""
        heading = f"{alike[0].severity}: {len(alike):,} × {kind}{more}"
        paragraphs.append("\n  ".join([heading, *map(str, alike[:_SHOWN_PER_KIND])]))
    if "suspects" in report:
        shown = ("kind", "image", "line", "class", "doubt")
        first = [{key: suspect[key] for key in shown} for suspect in report["suspects"][:_SHOWN_SUSPECTS]]
        heading = f"{len(report['suspects']):,} suspect labels. With --out, suspects.html shows them."
        paragraphs.append(f"{heading}\n{to_text(first)}" if first else "The model suspects no label.")
    if not report["refusal"]:
        paragraphs.append("Training can go ahead.")
    return "\n\n".join(paragraphs)


def _counts(split: Split) -> dict[str, Any]:
    boxes = split.boxes
    per_class = np.bincount(boxes.classes[boxes.classes >= 0], minlength=len(split.classes))
    return {
        "images": len(split),
        "backgrounds": len(split) - len(np.unique(boxes.image)),
        "boxes": len(boxes.image),
        "ignored": int((boxes.kind != Kind.OBJECT).sum()),
        "per_class": dict(zip(split.classes, per_class.tolist(), strict=True)),
    }


def _decode_all(splits: dict[str, Split], unusable: set[str]) -> tuple[list[Problem], list[Problem]]:
    """Images that cannot be decoded, and images with a copy in an earlier split."""
    home: dict[str, str] = {}
    # Smaller splits claim their images first, so that `trainval` is not taken for a split of its own.
    for name in sorted(splits, key=lambda name: len(splits[name])):
        home = dict.fromkeys(splits[name].images.file.tolist(), name) | home
    files = sorted(home.keys() - unusable, key=lambda file: (not home[file].startswith("train"), home[file], file))
    signed, errors = signatures(files)
    damaged = [Problem("error", BAD_IMAGE, error.file, 0, error.cause, error.file) for error in errors]
    copies = []
    for index, first in enumerate(group_copies(files, signed).tolist()):
        file, original = files[index], files[first]
        if home[file] != home[original]:
            same = signed[index].any() and np.array_equal(signed[index], signed[first])
            kind = "duplicate" if same else "near-duplicate"
            detail = f"in '{home[file]}', it resembles {original} in '{home[original]}'"
            copies.append(Problem("warning", f"{kind} image across splits", file, 0, detail, file))
    return damaged, copies


def _shorter_sides(splits: Iterable[Split], imgsz: int) -> np.ndarray:
    sides = [np.empty(0)]
    for split in splits:
        size = split.images.size[split.boxes.image]
        usable = (split.boxes.kind == Kind.OBJECT) & size.all(1)
        corners = split.boxes.xyxy[usable]
        sides.append((np.abs(corners[:, 2:] - corners[:, :2]) * fitted_size(size[usable], imgsz) / size[usable]).min(1))
    return np.concatenate(sides)


def _write_pictures(out: Path, sides: np.ndarray, data: TrainingData | None, config: Config) -> None:
    if len(sides):
        plot_box_sizes(sides, config.train.imgsz, out / "box_sizes.png")
    if data:
        from detector.loader.batches import Batches, Request
        from detector.loader.store import ImageStore

        store = ImageStore(data.train.images, config.train.imgsz, pixel_range=config.data.pixel_range)
        batches = Batches(data.train, store, config, None, range(_SHEET_SAMPLES))  # type: ignore[arg-type]
        images, labels = batches.samples(Request(0, 0, config.train.imgsz, True))
        write_bytes(out / "augmented.jpg", encode_image(sample_sheet(list(images.numpy()), labels, data.train.names)))
