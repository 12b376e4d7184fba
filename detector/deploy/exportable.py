"""The computation that every export holds."""

import copy

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from detector.boxes import from_centre_size, to_centre_size
from detector.engine.selection import Selection
from detector.model import Detector


class Exportable(nn.Module):
    """(B, 3, H, W) RGB in 0..1 to (B, 4 + K, A): centre, size and class scores, as YOLOv8's consumers read them.

    With `selection`, that output comes second, after the (D, 7) detections that are chosen from it.
    """

    def __init__(self, model: Detector, selection: Selection | None = None, half: bool = False) -> None:
        super().__init__()
        self.dtype, self.selection = torch.float16 if half else torch.float32, selection
        self.needs_nms = model.needs_nms
        self.model = copy.deepcopy(model).eval().requires_grad_(False).to(self.dtype)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        boxes, scores = self.model.detect(images.to(self.dtype))  # Decoding is always float32.
        points = torch.cat([to_centre_size(boxes), scores], 2).transpose(1, 2)
        return (choose(points, self.selection, self.needs_nms), points) if self.selection else (points,)


def choose(points: Tensor, selection: Selection, needs_nms: bool) -> Tensor:
    """Rows of (image, x1, y1, x2, y2, score, class), best first."""
    scores, classes = points[:, 4:].max(1)
    limits = points.new_tensor(selection.confidence)
    image, point = (scores > (limits[classes] if limits.ndim else limits)).nonzero().unbind(1)
    boxes = from_centre_size(points[:, :4].transpose(1, 2))[image, point]
    found = torch.stack([image.float(), *boxes.unbind(1), scores[image, point], classes[image, point].float()], 1)
    # torch.export assumes that NMS keeps at least two boxes, so two of no image go in, and come out again.
    rows = torch.cat([found, found.new_tensor([[-2, 0, 0, 1, 1, 1, 0], [-4, 0, 0, 1, 1, 1, 0]])])
    if needs_nms:
        # Images are moved apart along x and classes along y, so that float32 still has room for the boxes.
        apart = rows[:, 1:5] + rows[:, [0, 6, 0, 6]] * 2 * rows[:, 1:5].abs().max()
        rows = rows[nms(apart, rows[:, 5], selection.iou)]
    else:
        rows = rows[rows[:, 5].argsort(descending=True)]
    return rows[rows[:, 0] >= 0]
