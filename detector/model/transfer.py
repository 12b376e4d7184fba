"""Starting from another model's weights, and freezing parts by name."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detector.errors import UserError, abridge, suggest
from detector.model.heads import ClassOutput


class Transfer(NamedTuple):
    taken: list[str]
    fresh: list[str]  # the model's tensors that nothing fitted
    unused: list[str]  # the file's tensors that fitted nothing
    classes: list[str]  # those whose outputs were carried over by name

    def __str__(self) -> str:
        def parts(names: list[str]) -> str:
            return abridge(dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in names), 12)

        lines = [f"Took {len(self.taken)} of the model's {len(self.taken) + len(self.fresh)} tensors."]
        if self.classes:
            lines.append(f"  Class outputs matched by name: {abridge(self.classes)}")
        for title, names in (("Left as initialised", self.fresh), ("Not used", self.unused)):
            if names:
                lines.append(f"  {title} ({len(names)}), in: {parts(names)}")
        return "\n".join(lines)


@torch.no_grad()
def transfer(model: nn.Module, classes: Sequence[str], weights: Mapping[str, Tensor], known: Sequence[str]) -> Transfer:
    """Copy each tensor of the same name and shape. `known` names the classes that `weights` were trained on."""
    state = model.state_dict()
    taken = {name: weights[name] for name in state if name in weights and weights[name].shape == state[name].shape}
    model.load_state_dict(taken, strict=False)
    shared, carried = [name for name in classes if name in known], False
    new_rows, old_rows = ([names.index(name) for name in shared] for names in (classes, known))
    for path, module in model.named_modules():
        weight = weights.get(f"{path}.weight")
        if isinstance(module, ClassOutput) and weight is not None and weight.shape[1:] == module.weight.shape[1:]:
            carried = True
            for name, parameter in module.named_parameters(path):
                parameter[new_rows] = weights[name][old_rows].to(parameter)
    fresh, unused = ([name for name in names if name not in taken] for names in (state, weights))
    return Transfer(list(taken), fresh, unused, shared if carried else [])


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Fix the weights and batch-norm statistics of the modules whose paths match, such as `backbone` or `*.norm`."""
    modules = dict(model.named_modules())
    for pattern in patterns:
        matches = [module for path, module in modules.items() if fnmatchcase(path, pattern.removeprefix("model."))]
        if not matches:
            parts = [path for path in modules if path and path.count(".") < 3]
            raise UserError(f"train.freeze: the model has no part '{pattern}'. {suggest(pattern, parts)}")
        for module in matches:
            module.eval().requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.freeze leaves nothing to train.")
