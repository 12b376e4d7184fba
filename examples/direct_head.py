"""A head that regresses the four distances directly, with no bins and no DFL.

Try it with: --plugin examples/direct_head.py model.head=direct
"""

from torch import Tensor

from detector import register
from detector.boxes import decode_distances
from detector.loss.branch import BranchLoss
from detector.model.heads import DecoupledHead
from detector.structures import Candidates, Predictions


@register("head", "direct")
class DirectHead(DecoupledHead):
    """YOLOv8's branches, with one output for each side."""

    loss_name = "direct"

    def __init__(self, channels: dict[str, int], classes: int, class_width: int = 0, box_width: int = 64) -> None:
        super().__init__(channels, classes, bins=1, class_width=class_width, box_width=box_width)

    def decode(self, predictions: Predictions) -> Candidates:
        boxes = decode_distances(predictions.box_logits, predictions.points, predictions.strides)
        return Candidates(boxes, predictions.class_logits.float().sigmoid())


@register("head_loss", "direct")
class DirectLoss(BranchLoss):
    """The usual `box` and `class` terms, which need only to know how the boxes are read."""

    def decode(self, box_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        return decode_distances(box_logits, points, strides)
