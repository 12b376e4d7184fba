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
    """The boxes and scores of at least those points whose best score is above `confidence`. `model` is fused."""
    # Counting the points stalls a GPU for longer than the box branch takes there.
    if type(model.head) is not DecoupledHead or images.is_cuda:
        return list(zip(*decode(model(images)), strict=True))
    found = []
    for level, x in model.features(images).items():
        branches = getattr(model.head, level)
        scores = branches.classes(x).permute(0, 2, 3, 1).float().sigmoid()
        image, row, column = (scores.amax(3) > confidence).nonzero(as_tuple=True)
        if not len(image):
            found.append((image, scores.new_empty(0, 4), scores[image, row, column]))
            continue
        if len(image) * _CELLS_PER_POINT < scores[..., 0].numel():
            box_logits = _branch_at(branches.box, x, image, row, column)
        else:
            box_logits = branches.box(x).permute(0, 2, 3, 1)[image, row, column]
        points = (torch.stack([column, row], 1) + 0.5) * STRIDES[level]
        boxes = decode_boxes(box_logits.unflatten(1, (4, -1)), points, points.new_tensor(STRIDES[level]))
        found.append((image, boxes, scores[image, row, column]))
    image, boxes, scores = (torch.cat(parts) for parts in zip(*found, strict=True))
    return [(boxes[image == index], scores[image == index]) for index in range(len(images))]


def _branch_at(branch: nn.ModuleList, x: Tensor, image: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Conv 3, Conv 3 and a 1×1 at N cells, from the 5×5 patch around each. Returns (N, 4R)."""
    first, second, output = branch
    assert isinstance(first, Conv) and isinstance(second, Conv)
    height, width = x.shape[2:]
    rows, columns = row[:, None, None] + torch.arange(-2, 3)[:, None], column[:, None, None] + torch.arange(-2, 3)
    inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))[..., None]
    cells = (image[:, None, None] * height + rows.clamp(0, height - 1)) * width + columns.clamp(0, width - 1)
    patches = x.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, cells.flatten()).unflatten(0, cells.shape)
    hidden = _unpadded(first, patches * inside) * inside[:, 1:4, 1:4]  # each layer sees zeros beyond the map
    return F.linear(_unpadded(second, hidden).flatten(1), output.weight.flatten(1), output.bias)  # type: ignore[operator,arg-type]


def _unpadded(layer: Conv, patches: Tensor) -> Tensor:
    """(N, S, S, C) to (N, S − 2, S − 2, out)."""
    # A convolution would set itself up anew for each N. Its weights already lie in memory as this matrix.
    windows = patches.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, 5).flatten(3)
    return F.silu(F.linear(windows, layer.conv.weight.movedim(1, 3).flatten(1), layer.conv.bias))
