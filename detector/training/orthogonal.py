"""Making many matrices of different shapes nearly orthogonal, which is the heart of Muon."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_LEAST_ROWS = 32  # Padding to this costs next to nothing, and saves a group.


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Bring the singular values of (N, rows, columns) matrices near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, steps).mT
    a, b, c = 3.4445, -4.7750, 2.0315  # These give the steepest rise from zero that stays near 1.
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def orthogonalise_by_shape(matrices: Sequence[Tensor], steps: int, precision: torch.dtype) -> list[Tensor]:
    """Those of one shape go together. This does the least arithmetic, which suits a CPU."""
    by_shape = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_shape[matrix.shape].append(index)
    results = list(matrices)
    for members in by_shape.values():
        stacked = torch.stack([matrices[index] for index in members])
        done = orthogonalise(stacked.to(precision), steps).to(stacked.dtype)
        for index, matrix in zip(members, done, strict=True):
            results[index] = matrix
    return results


class PaddedGroups:
    """The same in few operations, which suits a GPU. Rows and columns of zeros change nothing in the iteration.

    So the matrices are padded into a few groups, which lie end to end in one buffer. A tall matrix lies transposed.
    """

    def __init__(self, shapes: Sequence[torch.Size], device: torch.device) -> None:
        by_rows = defaultdict(list)  # by the next power of two
        for index, shape in enumerate(shapes):
            by_rows[max(1 << (min(shape) - 1).bit_length(), _LEAST_ROWS)].append(index)

        self.groups = []  # the (N, rows, columns) of each
        places, start = {}, 0
        for members in by_rows.values():
            rows = max(min(shapes[index]) for index in members)
            columns = max(max(shapes[index]) for index in members)
            self.groups.append(torch.Size([len(members), rows, columns]))
            for index in members:
                height, width = shapes[index]
                slot = torch.arange(start, start + rows * columns, dtype=torch.int32).view(rows, columns)
                places[index] = (slot.T if height > width else slot)[:height, :width].flatten()
                start += rows * columns
        self.length = start
        # This is the place in the buffer of every entry of the matrices, when those are laid end to end.
        self.places = torch.cat([places[index] for index in range(len(shapes))]).to(device)

    def orthogonalise(self, matrices: Sequence[Tensor], steps: int, precision: torch.dtype) -> list[Tensor]:
        entries = end_to_end(matrices)
        buffer = entries.new_zeros(self.length, dtype=precision)
        buffer[self.places] = entries.to(precision)
        done = end_to_end([orthogonalise(group, steps) for group in divided(buffer, self.groups)])
        return divided(done.index_select(0, self.places).to(entries.dtype), [matrix.shape for matrix in matrices])


def end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def divided(entries: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """The inverse of `end_to_end`, as views."""
    parts = entries.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
