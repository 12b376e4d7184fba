"""Inference that runs the box branch only at the points that pass the confidence threshold."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.blocks import Conv
from detector.boxes import decode, decode_boxes
from detector.model.heads import DecoupledHead
from detector.model.network import Detector
from detector.schema import STRIDES

Candidates = list[tuple[Tensor, Tensor]]  # for each image, boxes (N, 4) and class scores (N, K)

_CELLS_PER_POINT = 8  # a point computed alone costs about as much as this many cells of a whole map


def candidates(model: Detector, images: Tensor, confidence: float) -> Candidates:
    """The boxes and scores of at least those points whose best score is above `confidence`."""
    # Counting the points stalls a GPU for longer than the box branch takes there.
    if type(model.head) is not DecoupledHead or images.is_cuda:
        return list(zip(*decode(model(images)), strict=True))
    found = []
    for level, x in model.features(images).items():
        branches = getattr(model.head, level)
        logits = branches.classes(x).permute(0, 2, 3, 1).float()
        image, row, column = (logits.amax(3).sigmoid() > confidence).nonzero(as_tuple=True)
        if len(image) * _CELLS_PER_POINT < logits[..., 0].numel():
            box_logits = _branch_at(branches.box, x, image, row, column)
        else:
            box_logits = branches.box(x).permute(0, 2, 3, 1)[image, row, column]
        points = (torch.stack([column, row], 1) + 0.5) * STRIDES[level]
        boxes = decode_boxes(box_logits.unflatten(1, (4, -1)), points, points.new_tensor(STRIDES[level]))
        found.append((image, boxes, logits[image, row, column].sigmoid()))
    image, boxes, scores = (torch.cat(parts) for parts in zip(*found, strict=True))
    return [(boxes[image == index], scores[image == index]) for index in range(len(images))]


def _branch_at(branch: nn.ModuleList, x: Tensor, image: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Conv 3, Conv 3 and a 1×1 at N cells, from the 5×5 patch around each. Returns (N, 4R)."""
    first, second, output = branch
    assert isinstance(first, Conv) and isinstance(second, Conv)
    height, width = x.shape[2:]
    rows, columns = row[:, None, None] + torch.arange(-2, 3)[:, None], column[:, None, None] + torch.arange(-2, 3)
    inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))[..., None]
    patches = x.permute(0, 2, 3, 1)[image[:, None, None], rows.clamp(0, height - 1), columns.clamp(0, width - 1)]
    hidden = _unpadded(first, patches * inside) * inside[:, 1:4, 1:4]  # each layer sees zeros beyond the map
    return F.linear(_unpadded(second, hidden).flatten(1), output.weight.flatten(1), output.bias)  # type: ignore[operator,arg-type]


def _unpadded(layer: Conv, patches: Tensor) -> Tensor:
    """(N, S, S, C) to (N, S − 2, S − 2, out)."""
    y = F.conv2d(patches.permute(0, 3, 1, 2), layer.conv.weight, layer.conv.bias)
    return F.silu(layer.norm(y)).permute(0, 2, 3, 1)
