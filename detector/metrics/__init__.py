"""Scoring detections against a split, by the official protocols. NumPy only."""

from detector.errors import check_name
from detector.metrics.coco import score_coco
from detector.metrics.curves import Scores
from detector.metrics.kitti import score_kitti
from detector.metrics.voc import score_voc
from detector.records import Detections, Split

PROTOCOLS = ("coco", "voc07", "voc12", "kitti")


def score(split: Split, detections: Detections, protocol: str = "coco", max_det: int | None = None) -> Scores:
    """Score detections that are numbered like `split`. Only COCO caps them, at `max_det` per image and class."""
    check_name("protocol", protocol, PROTOCOLS)
    if protocol == "coco":
        return score_coco(split, detections, max_det)
    return score_kitti(split, detections) if protocol == "kitti" else score_voc(split, detections, protocol)
