"""Copying trained weights into a new model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detector.errors import abridge
from detector.model.heads import ClassOutput


class Transfer(NamedTuple):
    taken: list[str]  # the model's tensors that were copied, whole or in some rows
    fresh: list[str]  # the model's tensors that nothing fitted
    unused: list[str]  # the file's tensors that fitted nothing
    new_rows: dict[str, list[int]]  # for each class output among `taken`, the rows that were left as initialised

    def __str__(self) -> str:
        def parts(names: list[str]) -> str:
            return abridge(dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in names), 12)

        lines = [f"Took {len(self.taken)} of the model's {len(self.taken) + len(self.fresh)} tensors."]
        for title, names in (("Left as initialised", self.fresh), ("Not used", self.unused)):
            if names:
                lines.append(f"  {title} ({len(names)}), in: {parts(names)}")
        return "\n".join(lines)


def class_outputs(model: nn.Module) -> set[str]:
    """The names of the tensors that have a row for each class."""
    return {
        name
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ClassOutput)
        for name, _ in module.named_parameters(path)
    }


@torch.no_grad()
def transfer(model: nn.Module, weights: Mapping[str, Tensor], source_rows: Sequence[int | None] | None) -> Transfer:
    """Copy each tensor of the same name and shape, and the class outputs row by row.

    `source_rows` gives each of the model's classes its row in `weights`, or None if it is a new class. Without
    it, class outputs are copied whole.
    """
    state = model.state_dict()
    by_class = class_outputs(model) if source_rows is not None else set()
    carried = {row: source for row, source in enumerate(source_rows or ()) if source is not None}
    taken, new_rows = [], {}
    for name, tensor in state.items():
        old = weights.get(name)
        if old is None:
            continue
        if name in by_class and old.shape[1:] == tensor.shape[1:]:
            tensor[list(carried)] = old[list(carried.values())].to(tensor)
            new_rows[name] = [row for row in range(len(tensor)) if row not in carried]
            taken.append(name)
        elif old.shape == tensor.shape:
            tensor.copy_(old)
            taken.append(name)
    fresh, unused = ([name for name in names if name not in taken] for names in (state, weights))
    return Transfer(taken, fresh, unused, new_rows)
