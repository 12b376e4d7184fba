"""Which anchor points answer for which box. Every shape here follows from the shapes of the inputs."""

import torch
from torch import Tensor, nn

from detector.boxes import BoxPair
from detector.loss.targets import ROW_WIDTH
from detector.registry import register
from detector.structures import Assignment, Targets

# An untrained prediction barely overlaps a tiny box, and a target score of zero would teach nothing.
TINY_OVERLAP_FLOOR = 0.1
ROWS_AT_ONCE = 1 << 14  # bounds the memory that thousands of large boxes take


@register("assigner", "task_aligned")
class TaskAlignedAssigner(nn.Module):
    """Each box takes the `top_k` points inside it by score^alpha × max(CIoU, 0)^beta (TOOD, Feng et al. 2021)."""

    def __init__(self, top_k: int = 10, alpha: float = 0.5, beta: float = 6.0) -> None:
        super().__init__()
        if not 1 <= top_k <= ROW_WIDTH:
            raise ValueError(f"top_k must be from 1 to {ROW_WIDTH}")
        self.top_k, self.alpha, self.beta = top_k, alpha, beta

    def forward(self, boxes: Tensor, class_logits: Tensor, targets: Targets) -> Assignment:
        """`boxes` (B, A, 4) and `class_logits` (B, A, K) are the model's predictions."""
        points, metric, overlap = self._best_candidates(boxes, class_logits, targets)
        # A tiny box has few points to choose from, so its claim outranks the others.
        claim = torch.where(metric > 0, overlap + targets.tiny[:, None], -1.0)
        won = _strongest_claims(points, claim, boxes.shape[0] * boxes.shape[1])
        metric, overlap = metric * won, overlap * won
        best_metric = metric.amax(1, keepdim=True).clamp(min=torch.finfo(metric.dtype).tiny)
        return Assignment(points, metric / best_metric * overlap.amax(1, keepdim=True))

    def _best_candidates(self, boxes: Tensor, class_logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """The points, metrics and overlaps, each (G, k), of every box's best candidates."""
        sides = boxes.flatten(0, 1).t().contiguous()  # (4, B × A): arithmetic is faster on one coordinate at a time
        chunks = zip(targets.candidates.split(ROWS_AT_ONCE), targets.row_box.split(ROWS_AT_ONCE), strict=True)
        per_chunk = [self._best_of_rows(sides, class_logits, targets, *chunk) for chunk in chunks]
        points, metric, overlap = (torch.cat(parts).flatten() for parts in zip(*per_chunk, strict=True))
        # Sorting the rows' best by box, and within that by metric, moves a box's best into its first row.
        order = metric.argsort(descending=True, stable=True)
        order = order[targets.row_box[order // self.top_k].argsort(stable=True)]
        chosen = order.view(-1, self.top_k)[targets.first_row]
        return points[chosen], metric[chosen], overlap[chosen]

    def _best_of_rows(
        self, sides: Tensor, class_logits: Tensor, targets: Targets, candidates: Tensor, owner: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        points = candidates.clamp(min=0).long()
        predicted = sides.gather(1, points.view(1, -1).expand(4, -1)).unflatten(1, points.shape).movedim(0, -1)
        floor = targets.tiny[owner, None] * TINY_OVERLAP_FLOOR
        overlap = torch.maximum(BoxPair(predicted, targets.boxes[owner, None]).ciou(), floor)
        score = class_logits.flatten()[points * class_logits.shape[2] + targets.classes[owner, None]].sigmoid()
        metric = torch.where(candidates >= 0, score**self.alpha * overlap**self.beta, 0.0)
        best, column = metric.topk(self.top_k, sorted=False)
        return points.gather(1, column), best, overlap.gather(1, column)


def _strongest_claims(points: Tensor, claim: Tensor, point_count: int) -> Tensor:
    """Whether each (G, k) claim wins its point. A tie goes to the earlier box, and a negative claim never wins."""
    strongest = claim.new_zeros(point_count).scatter_reduce(0, points.flatten(), claim.flatten(), "amax")
    entry = torch.arange(points.numel(), device=points.device).view_as(points)
    contender = torch.where(claim == strongest[points], entry, points.numel())
    earliest = points.new_full((point_count,), points.numel())
    return entry == earliest.scatter_reduce(0, points.flatten(), contender.flatten(), "amin")[points]
