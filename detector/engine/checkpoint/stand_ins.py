"""Opening a pickled model as plain attributes and tensors, without running anything that the file names."""

import io
from typing import Any

import torch


class StandIn:
    """Takes the place of every class and function that the file names. It keeps attributes and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields: dict[str, Any] = state if isinstance(state, dict) else {}

    @property
    def kind(self) -> str:
        """The name of the class that it stands in for."""
        return type(self).__name__

    def children(self) -> dict[str, "StandIn"]:
        """By name, as `nn.Module` has them."""
        return {name: child for name, child in self.fields.get("_modules", {}).items() if child is not None}


def load_with_stand_ins(data: bytes, named: list[str]) -> Any:
    """The content of a .pt file whose pickle names the globals `named`."""
    stand_ins: dict[str, Any] = {name: type(name.rpartition(".")[2], (StandIn,), {}) for name in named}
    # dill writes a built-in type as a call of this function, and then calls what it gave.
    stand_ins["dill._dill._load_type"] = lambda *_: StandIn
    allowed: list[Any] = [StandIn, *((stand_in, name) for name, stand_in in stand_ins.items())]
    with torch.serialization.safe_globals(allowed):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
