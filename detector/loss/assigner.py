"""Which anchor points answer for which box, and how strongly.

1. `pack_targets` has listed the points inside each box. Those are its candidates.
2. Each box keeps its `top_k` candidates by metric = score^alpha × overlap^beta. The score is the point's for the box's
   class, and the overlap is that of the point's predicted box with the true one, by default their CIoU.
3. A point that several boxes keep goes to the one that it overlaps most.
4. A point's target score is its metric over its box's best metric, times its box's best overlap.

An example, with top_k = 2, alpha = 1 and beta = 2. Box X holds the points 0, 1 and 2, and box Y holds 1 and 3.

    box  point  score  overlap  metric   step 2    step 3     step 4
    X    0      0.5    0.6      0.18     kept      wins       0.18 / 0.18 × 0.6 = 0.6
    X    1      0.4    0.5      0.10     kept      loses      0
    X    2      0.2    0.5      0.05     dropped
    Y    1      0.5    0.8      0.32     kept      wins       0.32 / 0.32 × 0.8 = 0.8
    Y    3      0.5    0.4      0.08     kept      wins       0.08 / 0.32 × 0.8 = 0.2

Shapes: B batch, A anchor points, G boxes, K classes, k = top_k, and N rows of W = ROW_WIDTH candidates. No shape
depends on a value, so nothing here waits on the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detector import registry
from detector.loss.targets import ROW_WIDTH
from detector.structures import Assignment, Targets

# An untrained prediction barely overlaps a tiny box, and a target score of zero would teach nothing.
TINY_OVERLAP_FLOOR = 0.1
ROWS_AT_ONCE = 1 << 14  # This bounds the memory that thousands of large boxes take.


class _Kept(NamedTuple):
    """The k best candidates of each row, (N, k), or of each box, (G, k)."""

    points: Tensor  # indices into B × A
    metric: Tensor  # 0 for padding
    overlap: Tensor


@registry.register("assigner", "task_aligned")
class TaskAlignedAssigner(nn.Module):
    """Each box takes the `top_k` points inside it by score^alpha × max(overlap, 0)^beta (TOOD, Feng et al. 2021)."""

    def __init__(self, top_k: int = 10, alpha: float = 0.5, beta: float = 6.0, overlap: registry.Spec = "ciou") -> None:
        super().__init__()
        if not 1 <= top_k <= ROW_WIDTH:
            raise ValueError(f"top_k must be from 1 to {ROW_WIDTH}")
        self.top_k, self.alpha, self.beta = top_k, alpha, beta
        self.overlap = registry.build("overlap", overlap, "loss.assigner.overlap")

    def forward(self, boxes: Tensor, class_logits: Tensor, targets: Targets) -> Assignment:
        """`boxes` (B, A, 4) and `class_logits` (B, A, K) are the model's predictions."""
        # Step 2. A large box fills several rows, so it takes the best of its rows' best.
        points, metric, overlap = self._best_of_each_box(self._best_of_each_row(boxes, class_logits, targets), targets)

        # Step 3. A tiny box has few points to choose from, so 1 is added to its claim, which then outranks the others.
        claim = torch.where(metric > 0, overlap + targets.tiny[:, None], -1.0)
        won = _strongest_claims(points, claim, point_count=boxes.shape[0] * boxes.shape[1])
        metric = metric * won
        overlap = overlap * won

        # Step 4.
        best_metric = metric.amax(1, keepdim=True).clamp(min=torch.finfo(metric.dtype).tiny)  # (G, 1)
        best_overlap = overlap.amax(1, keepdim=True)  # (G, 1)
        return Assignment(points, metric / best_metric * best_overlap)

    def _best_of_each_row(self, boxes: Tensor, class_logits: Tensor, targets: Targets) -> _Kept:
        # Arithmetic is faster when each coordinate lies together in memory.
        coordinates = boxes.flatten(0, 1).t().contiguous()  # (4, B × A)
        chunks = []
        row_chunks = targets.candidates.split(ROWS_AT_ONCE)
        for candidates, row_box in zip(row_chunks, targets.row_box.split(ROWS_AT_ONCE), strict=True):
            owner = row_box[:, None]  # (N, 1)
            points = candidates.clamp(min=0).long()  # (N, W). Padding reads point 0, and is masked below.

            predicted = coordinates.gather(1, points.view(1, -1).expand(4, -1))  # (4, N × W)
            predicted = predicted.unflatten(1, points.shape).movedim(0, -1)  # (N, W, 4)
            overlap = self.overlap(predicted, targets.boxes[owner])  # (N, W)
            floor = targets.tiny[owner] * TINY_OVERLAP_FLOOR  # It is 0 for the other boxes, since CIoU can be negative.
            overlap = torch.maximum(overlap, floor)

            entries = points * class_logits.shape[2] + targets.classes[owner]  # (N, W) indices into B × A × K
            score = class_logits.flatten()[entries].sigmoid()

            metric = torch.where(candidates >= 0, score**self.alpha * overlap**self.beta, 0.0)
            best, column = metric.topk(self.top_k, sorted=False)  # (N, k)
            chunks.append(_Kept(points.gather(1, column), best, overlap.gather(1, column)))
        return _Kept(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))

    def _best_of_each_box(self, of_rows: _Kept, targets: Targets) -> _Kept:
        """Sorting the N × k entries by box, and within a box by metric, moves each box's best into its first row."""
        order = of_rows.metric.flatten().argsort(descending=True, stable=True)  # (N × k,) best first
        box_of_entry = targets.row_box[order // self.top_k]  # (N × k,)
        order = order[box_of_entry.argsort(stable=True)]  # by box, and still best first within each
        chosen = order.view(-1, self.top_k)[targets.first_row]  # (G, k)
        return _Kept(*(column.flatten()[chosen] for column in of_rows))


def _strongest_claims(points: Tensor, claim: Tensor, point_count: int) -> Tensor:
    """Whether each (G, k) claim wins its point. A tie goes to the earlier box, and a negative claim never wins."""
    strongest = claim.new_zeros(point_count).scatter_reduce(0, points.flatten(), claim.flatten(), "amax")  # (B × A,)

    # Each claim gets a number, and among a point's strongest claims the lowest number wins. The numbers are floats,
    # since MPS cannot take a minimum of integers here.
    nobody = points.numel()
    number = torch.arange(nobody, device=points.device, dtype=torch.float32).view_as(points)  # (G, k)
    contender = torch.where(claim == strongest[points], number, nobody)
    winner = number.new_full((point_count,), nobody).scatter_reduce(0, points.flatten(), contender.flatten(), "amin")
    return number == winner[points]
