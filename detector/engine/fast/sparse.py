"""Inference that runs the box branch only at the points that pass the confidence threshold."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detector.blocks import Conv
from detector.blocks.exact import is_exactly, runs_as
from detector.boxes import decode_bins
from detector.engine.fast.packed import PackedConv, is_convolution_and_silu
from detector.engine.selection import by_image, confident
from detector.model.extended import ExtendedDetector, likeliest_boxes
from detector.model.heads import BoxOutput, DecoupledHead
from detector.model.network import Detector
from detector.schema import STRIDES
from detector.structures import Candidates

_CELLS_PER_POINT = 8  # A point computed alone costs about as much as this many cells of a whole map.


def confident_candidates(model: Detector, images: Tensor, confidence: float) -> list[Candidates]:
    """For each image, the points whose best score is above `confidence`, on the CPU. `model` is fused."""
    # Counting the points stalls a GPU for longer than the box branch takes there.
    if not images.is_cpu or not _has_stock_head(model):
        return confident(model.detect(images), confidence)
    if isinstance(model, ExtendedDetector):
        features, additions = model.features_and_additions(images)
    else:
        features, additions = model.features(images), []
    levels, first_point = [], 0
    for level, x in features.items():
        own_points = slice(first_point, first_point + x.shape[2] * x.shape[3])
        first_point = own_points.stop
        added = [(own.box_logits[:, own_points], own.class_logits[:, own_points]) for own in additions]
        levels.append(_confident_at_level(getattr(model.head, level), x, STRIDES[level], added, confidence))
    image, boxes, scores = (torch.cat(parts) for parts in zip(*levels, strict=True))
    return by_image(image, Candidates(boxes, scores), len(images))


def _has_stock_head(model: Detector) -> bool:
    return type(model.head) is DecoupledHead and runs_as(model.head, DecoupledHead, ("forward", "decode", "detect"))


def _confident_at_level(
    branches: Any, x: Tensor, stride: int, added: list[tuple[Tensor, Tensor]], confidence: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The image (N,), box (N, 4) and scores (N, K) of each confident point of the map `x`.

    `added` holds the box logits and class logits that each side branch gives for this level's points.
    """
    logits = [branches.classes(x).permute(0, 2, 3, 1).flatten(1, 2)]  # (B, H × W, K)
    logits += [class_logits for _, class_logits in added]
    best = reduce(torch.maximum, [own.amax(2) for own in logits]).float().sigmoid()
    image, cell = (best > confidence).nonzero(as_tuple=True)
    logits = [own[image, cell] for own in logits]
    scores = torch.cat(logits, 1).float().sigmoid()
    if not len(image):
        return image, scores.new_empty(0, 4), scores

    row, column = cell // x.shape[3], cell % x.shape[3]
    if len(image) * _CELLS_PER_POINT < best.numel() and _is_stock(branches.box):
        box_logits = _branch_at(branches.box, x, image, row, column)
    else:
        box_logits = branches.box(x).permute(0, 2, 3, 1)[image, row, column]
    corrections = [correction[image, cell] for correction, _ in added]
    box_logits = likeliest_boxes(box_logits.unflatten(1, (4, -1)), corrections, logits)
    points = (torch.stack([column, row], 1) + 0.5) * stride
    return image, decode_bins(box_logits, points, points.new_tensor(stride)), scores


def _is_stock(branch: nn.Module) -> bool:
    """Whether a box branch is exactly what `_branch_at` computes."""
    if not is_exactly(branch, nn.Sequential) or len(layers := list(branch.children())) != 3:
        return False
    *hidden, output = layers
    if not all(type(layer) is PackedConv or is_convolution_and_silu(layer) for layer in hidden):
        return False
    is_output = type(output) is BoxOutput and runs_as(output, BoxOutput)
    return is_output and _keeps_size(output, 1) and all(_keeps_size(layer.conv, 3) for layer in hidden)


def _keeps_size(conv: Any, kernel: int) -> bool:
    geometry = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups
    return geometry == ((kernel, kernel), (kernel // 2, kernel // 2), (1, 1), (1, 1), 1)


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
