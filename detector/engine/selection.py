"""From candidates to detections: a confidence threshold, then class-wise suppression if the head needs it."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from detector.errors import UserError
from detector.metrics.caps import kept_per_image
from detector.records import Detections, Split
from detector.structures import Candidates

SCORING_CONFIDENCE = 0.001
_COMPARED_PER_DETECTION = 100  # the most boxes that suppression looks at, for each one that is wanted


@dataclass(frozen=True)
class Selection:
    confidence: float | tuple[float, ...] = 0.25  # that a score must exceed: one for all classes, or one for each
    iou: float = 0.7
    max_det: int | None = None  # None keeps every box that survives
    multi_label: bool = False  # whether a point may give several classes, and not only its best

    def __post_init__(self) -> None:
        shares = np.append(self.confidence, self.iou)
        if not ((shares >= 0) & (shares <= 1)).all() or (self.max_det is not None and self.max_det < 1):
            raise UserError("conf and iou must be from 0 to 1, and max-det at least 1.")

    @property
    def lowest_confidence(self) -> float:
        return float(np.min(self.confidence))


def scoring_selection(split: Split, max_det: int | None = None, multi_label: bool = False) -> Selection:
    return Selection(SCORING_CONFIDENCE, max_det=max_det or kept_per_image(split), multi_label=multi_label)


def confident(batch: Candidates, confidence: float) -> list[Candidates]:
    """Each image's points whose best score is above `confidence`, on the CPU. The host waits for a device twice."""
    image, point = (batch.scores.amax(2) > confidence).nonzero().unbind(1)
    table = torch.cat([image[:, None].float(), batch.boxes[image, point], batch.scores[image, point]], 1).cpu()
    return by_image(table[:, 0].long(), Candidates(table[:, 1:5], table[:, 5:]), len(batch.boxes))


def by_image(image: Tensor, points: Candidates, images: int) -> list[Candidates]:
    """Deal out N points by their (N,) images' numbers."""
    return [Candidates(points.boxes[image == index], points.scores[image == index]) for index in range(images)]


def select(candidates: Candidates, selection: Selection, needs_nms: bool) -> Detections:
    """One image's detections, best first, from its (N, 4) boxes and (N, K) scores."""
    every_score = candidates.scores.numpy()
    passing = every_score > np.asarray(selection.confidence, every_score.dtype)  # (N, K)
    if not selection.multi_label:
        passing &= every_score.argmax(1)[:, None] == np.arange(every_score.shape[1])
    point, classes = passing.nonzero()
    scores = every_score[point, classes]

    wanted = selection.max_det or len(scores)
    best_first = np.argsort(-scores, kind="stable")[: _COMPARED_PER_DETECTION * wanted]
    boxes, classes, scores = candidates.boxes.numpy()[point[best_first]], classes[best_first], scores[best_first]
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])  # A head with no bins can turn a box inside out.
    kept = _survivors(boxes, classes, selection.iou, wanted) if needs_nms and wanted else slice(wanted)
    return Detections.of_one_image(boxes[kept], classes[kept], scores[kept])


def _survivors(boxes: np.ndarray, classes: np.ndarray, iou: float, wanted: int) -> np.ndarray:
    """The indices of the first `wanted` boxes that class-wise suppression leaves. The boxes are best first.

    A box is only ever suppressed by a better one, so the best few decide alone if enough of them survive.
    """
    count = 3 * wanted
    while True:
        kept = suppress(boxes[:count], classes[:count], iou)
        if len(kept) >= wanted or count >= len(boxes):
            return kept[:wanted]
        count *= 3


def suppress(boxes: np.ndarray, classes: np.ndarray, iou: float) -> np.ndarray:
    """The indices that class-wise NMS leaves, of boxes that are best first.

    OpenCV does it, since importing torchvision takes longer than a whole prediction.
    """
    rectangles: Any = boxes.astype(np.float64)
    rectangles[:, 2:] -= rectangles[:, :2]  # x, y, width, height
    rank: Any = np.arange(len(boxes), 0, -1, dtype=np.float32)
    survives = np.zeros(len(boxes), bool)
    for label in np.unique(classes):
        own = np.flatnonzero(classes == label)
        survives[own[cv2.dnn.NMSBoxes(rectangles[own], rank[own], 0, iou) if len(own) > 1 else 0]] = True
    return np.flatnonzero(survives)
