"""A model's opinion of a split's images, from several views of each.

A model learns some of its training labels by heart, wrong ones too. What it has learned by heart holds less well in a
mirror or at another size than what it really sees.
"""

import numpy as np
from tqdm import tqdm

from detector.engine.predictor import Predictor
from detector.engine.selection import Selection, suppress
from detector.engine.sources import ahead
from detector.evaluation.detect_split import match_classes
from detector.metrics.caps import kept_per_image
from detector.metrics.matching import best_pairs, overlapping_pairs
from detector.records import Detections, Split, rows, stack
from detector.schema import MAX_IMGSZ, SIZE_STEP

VIEWS = ((1.0, False), (1.0, True), (0.8, True), (1.25, False))  # each a share of imgsz, and whether it is mirrored
_LOWEST_SCORE = 0.01
_SAME_OBJECT_IOU = 0.55


def form_opinion(predictor: Predictor, split: Split) -> Detections:
    """Numbered like the split. A detection's score is its mean over the views, with 0 from one that misses it."""
    lookup = match_classes(predictor.classes, split.names)
    selection = Selection(_LOWEST_SCORE, max_det=kept_per_image(split), multi_label=True)
    viewers = []
    for share, mirrored in VIEWS:
        imgsz = int(np.clip(round(share * predictor.imgsz.max() / SIZE_STEP) * SIZE_STEP, SIZE_STEP, MAX_IMGSZ))
        is_same = share == 1 or predictor.info.fixed
        viewers.append((predictor if is_same else Predictor(predictor.runtime, selection, imgsz), mirrored))

    found = {}
    images = ahead(map(predictor.read, split.images.file.tolist()))
    for index, image in enumerate(tqdm(images, "looking", len(split), leave=False, disable=None)):
        views = []
        for viewer, mirrored in viewers:
            (own,) = viewer.detect([np.ascontiguousarray(image[:, ::-1]) if mirrored else image], selection)
            views.append(_mirror(own, image.shape[1]) if mirrored else own)
        found[index] = fuse(views)
    opinion = Detections.joined(found)
    opinion = opinion._replace(classes=lookup[opinion.classes])
    return rows(opinion, opinion.classes >= 0)


def _mirror(found: Detections, width: int) -> Detections:
    x1, y1, x2, y2 = found.xyxy.T
    return found.with_boxes(np.stack([width - x2, y1, width - x1, y2], 1))


def fuse(views: list[Detections]) -> Detections:
    """One image's detections, as one for each object and class. Its box is the mean, weighted by the scores."""
    every, view = stack(views), np.repeat(np.arange(len(views)), [len(own.score) for own in views])
    order = np.argsort(-every.score, kind="stable")
    leaders = rows(every, order[suppress(every.xyxy[order], every.classes[order], _SAME_OBJECT_IOU)])
    member, leader, _ = best_pairs(overlapping_pairs(every, leaders, _SAME_OBJECT_IOU))

    by_view = np.zeros((len(leaders.score), len(views)))
    np.maximum.at(by_view, (leader, view[member]), every.score[member])
    sums, weights = np.zeros_like(leaders.xyxy), np.bincount(leader, every.score[member], len(leaders.score))
    np.add.at(sums, leader, every.xyxy[member] * every.score[member, None])
    fused = leaders._replace(score=by_view.mean(1)).with_boxes(sums / np.maximum(weights, 1e-9)[:, None])
    return rows(fused, weights > 0)
