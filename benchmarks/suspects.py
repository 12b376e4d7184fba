"""Finding planted label errors with a model that was trained on them, beside cleanlab on the same predictions."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from benchmarks.common import Bench, Row, write_yolo
from benchmarks.lanes import code_digest, on_one_core_each, remembered
from benchmarks.planting import Planted, iou, plant
from detector.data.dataset import Dataset
from detector.records import Detections, Split, rows

SETS = ("cards", "bccd", "aerial")
SEED = 1  # The ranking was written against seed 0.

Ranking = list[tuple[int, list[float]]]  # image and box, likeliest first


def found_share(ranking: Ranking, planted: list[Planted]) -> float:
    """The share of the N errors that one of the first 2N suspects points at, by an IoU of at least a half."""
    first = ranking[: 2 * len(planted)]
    images, boxes = np.array([image for image, _ in first]), np.reshape([box for _, box in first], (-1, 4))
    hits = [
        any((iou(np.array(place), boxes[images == own.image]) >= 0.5).any() for place in own.places) for own in planted
    ]
    return float(np.mean(hits))


def cleanlab_ranking(split: Split, found: Detections) -> tuple[Ranking, list[int]]:
    """Its scores for single boxes, of all three sorts together and each box at its worst; and its order of images."""
    from cleanlab.object_detection import rank

    truth = [rows(split.boxes, split.boxes.image == image) for image in range(len(split))]
    labels = [{"bboxes": own.xyxy, "labels": own.classes} for own in truth]
    predictions = []
    for image in range(len(split)):
        by_class = np.empty(len(split.classes), object)
        for label in range(len(by_class)):
            own = rows(found, (found.image == image) & (found.classes == label))
            by_class[label] = np.column_stack([own.xyxy, own.score])
        predictions.append(by_class)
    given = {"labels": labels, "predictions": predictions}
    of_labels = map(np.fmin, rank.compute_badloc_box_scores(**given), rank.compute_swap_box_scores(**given))
    scored = []
    for image, (label_scores, overlooked) in enumerate(
        zip(of_labels, rank.compute_overlooked_box_scores(**given), strict=True)
    ):
        boxes = np.vstack([truth[image].xyxy, np.vstack(list(predictions[image]))[:, :4]]).tolist()
        scored += [
            (score, image, box) for score, box in zip([*label_scores, *overlooked], boxes, strict=True) if score < 1
        ]
    images = np.argsort(rank.get_label_quality_scores(labels, predictions, verbose=False), kind="stable")
    return [(image, box) for _, image, box in sorted(scored)], images.tolist()


def _one_set(bench: Bench, name: str) -> Row:
    import detector
    from detector.evaluation.opinion import form_opinion

    source, folder = Dataset(bench.data / name), Path(tempfile.mkdtemp(dir=bench.work))
    train, val = (source.split(part).with_classes(source.classes()) for part in ("train", "val"))
    wrong, planted = plant(train, SEED)
    write_yolo(wrong, folder / "data", "train")
    write_yolo(val, folder / "data", "val")
    (folder / "data/data.yaml").write_text(
        yaml.safe_dump({"train": "images/train", "val": "images/val", "names": train.names})
    )
    start, weights = bench.data / "weights/ultralytics-yolov8n-coco.pt", folder / "run/best.pt"
    bench.run(
        "train.py",
        "--weights",
        start,
        "--data",
        folder / "data",
        "--out",
        weights.parent,
        "--imgsz",
        256,
        "--epochs",
        20,
    )
    bench.run(
        "-m", "detector", "check-data", "--data", folder / "data", "--weights", weights, "--json", folder / "r.json"
    )

    places = {Path(file).name: image for image, file in enumerate(train.images.file)}
    suspects = json.loads((folder / "r.json").read_text())["suspects"]
    everywhere = [(places.get(own["image"], -1), own["box"]) for own in suspects]
    ours = [entry for entry in everywhere if entry[0] >= 0]
    theirs, their_images = cleanlab_ranking(wrong, form_opinion(detector.load(weights), wrong))
    row: Row = {"set": name, "planted": len(planted), "ours": found_share(ours, planted)}
    row |= {"ours, with val in the list": found_share(everywhere, planted), "cleanlab": found_share(theirs, planted)}
    # cleanlab's own ranking is of whole images. This is the share of the M images with an error among the first M.
    with_errors = {own.image for own in planted}
    for side, order in (("ours", dict.fromkeys(image for image, _ in ours)), ("cleanlab", their_images)):
        row[f"images, {side}"] = len(with_errors & set(list(order)[: len(with_errors)])) / len(with_errors)
    return row


def planted_errors(bench: Bench) -> list[Row]:
    kept = bench.out / f"suspects-{code_digest()}"
    return on_one_core_each(
        [partial(remembered, kept / f"{name}.json", partial(_one_set, bench, name)) for name in SETS]
    )
