"""Grad-CAM (Selvaraju et al. 2017): which places of a layer's map speak for a model's detections."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from detector.data.images import Letterbox
from detector.engine.selection import Selection, select
from detector.errors import UserError, suggest
from detector.model import Detector, to_input
from detector.records import Detections
from detector.structures import Candidates


class Explanation(NamedTuple):
    heat: np.ndarray  # (H, W) from 0 to 1, over the picture at the size that the model saw it
    detections: Detections  # those that it explains, in the original's pixels


def find_layer(model: Detector, path: str) -> torch.nn.Module:
    layers = dict(model.named_modules())
    path = path.removeprefix("model.")
    if not path or path not in layers:
        stages = [name for name in layers if name and name.count(".") < 3]
        raise UserError(f"The model has no layer '{path}'. {suggest(path, stages)}")
    return layers[path]


def grad_cam(
    model: Detector, layer: str, image: np.ndarray, frame: Letterbox, selection: Selection, pooled: bool = False
) -> Explanation:
    """heat = ReLU(Σₖ αₖ Aᵏ), over the channels k of a map A. αₖ is the positive part of the target's gradient.

    Each place has its own αₖ (Jiang et al. 2021). With `pooled` they all share the mean, as in the first paper. That
    was made for classifiers, and on a detector it lights up places that have no bearing on the target.

    The target is the sum of the logits that pass the selection's confidence, or else the best logit of a class that
    it allows. A layer that gives several maps, as the neck does, has their heat added up.
    """
    maps: list[Tensor] = []

    def keep(module: Any, inputs: Any, output: Any) -> None:
        maps.extend(own for own in tree_leaves(output) if isinstance(own, Tensor) and own.ndim == 4)

    device = next(model.parameters()).device
    pictures = to_input(torch.from_numpy(frame.paint(image))[None].to(device)).requires_grad_()
    with find_layer(model, layer).register_forward_hook(keep):
        boxes, scores = (part[0] for part in model.detect(pictures))
    # A head's own output holds box logits of four dimensions, which are no map.
    maps = [own for own in maps if own.shape[2] * pictures.shape[3] == own.shape[3] * pictures.shape[2]]
    if not maps:
        raise UserError(f"The layer '{layer}' gives no map when the model predicts. Name one inside it or before it.")

    heat = pictures.new_zeros(pictures.shape[2:])
    gradients = torch.autograd.grad(_target(scores, selection), maps, allow_unused=True)
    for activation, gradient in zip(maps, gradients, strict=True):
        if gradient is not None:
            # The sum is the mean up to a factor, and lets maps of different sizes compare.
            weights = gradient.sum((2, 3), keepdim=True) if pooled else gradient.relu()
            own = (weights * activation.detach()).sum(1, keepdim=True).relu()
            heat += F.interpolate(own, pictures.shape[2:], mode="bilinear")[0, 0]

    (left, top), (width, height) = frame.corner, frame.fitted
    heat = heat[top : top + height, left : left + width].cpu()
    found = select(Candidates(boxes.detach().cpu(), scores.detach().cpu()), selection, model.needs_nms)
    return Explanation((heat / heat.max().clamp(min=1e-12)).numpy(), found.with_boxes(frame.to_original(found.xyxy)))


def _target(scores: Tensor, selection: Selection) -> Tensor:
    limits = scores.new_tensor(selection.confidence)
    allowed = scores * (limits < 1)
    chosen = (scores > limits) | (allowed == allowed.max())
    return scores[chosen].clamp(max=1 - 1e-7).logit().sum()
