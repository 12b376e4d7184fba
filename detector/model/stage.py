"""The unit that backbone and neck are made of: `down` or `up`, then `join`, `block` and `attention`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detector import registry
from detector.errors import UserError, suggest
from detector.schema import Scale

Slots = Mapping[str, Any] | None  # a stage's part of the config, such as {"block": "c2f_dcn"}

BASE_WIDTHS = {"p1": 64, "p2": 128, "p3": 256, "p4": 512, "p5": 1024}
DEFAULT_PIECES = {"down": "conv", "up": "nearest", "join": "concat", "block": "c2f", "attention": None}
_PROBE_SIDE = 8


def level_width(level: str, scale: Scale) -> int:
    return math.ceil(min(BASE_WIDTHS[level], scale.max_channels) * scale.width / 8) * 8


def scaled_depth(base: int, scale: Scale) -> int:
    return max(round(base * scale.depth), 1)


@torch.no_grad()
def dry_run(module: nn.Module, *examples: Any) -> Any:
    """Run a new module once to learn its output's shape, so that no piece has to declare its channels."""
    output = module.eval()(*examples)
    module.train()
    return output


class Stage(nn.Module):
    """Resize the map, join the `lateral` one to it if the stage is in the neck, and then run a block and attention."""

    def __init__(
        self,
        pieces: Mapping[str, Any],
        where: str,
        channels: int,
        width: int,
        depth: int,
        down_width: int,
        lateral: int = 0,
    ) -> None:
        """`pieces` comes from `choose_pieces`, `where` is the stage's config path, and `lateral` that map's width."""
        super().__init__()

        def fill(slot: str, in_channels: int, out_channels: int) -> tuple[nn.Module, int]:
            offered = {"depth": depth, "shortcut": not lateral, "lateral_channels": lateral}
            return fill_slot(slot, pieces.get(slot), f"{where}.{slot}", in_channels, out_channels, **offered)

        self.down, channels = fill("down", channels, down_width)
        self.up, channels = fill("up", channels, channels)
        self.join, channels = fill("join", channels, channels + lateral)
        self.block, channels = fill("block", channels, width)
        self.attention, self.out_channels = fill("attention", channels, channels)

    def forward(self, x: Tensor, lateral: Tensor | None = None) -> Tensor:
        x = self.up(self.down(x))  # One of the two is empty.
        if lateral is not None:
            x = self.join(x, lateral)
        return self.attention(self.block(x))


def choose_pieces(slots: Sequence[str], own: Slots, where: str, otherwise: Mapping[str, Any]) -> dict[str, Any]:
    """The piece for each of the `slots`: the config's `own`, or else that in `otherwise`. None leaves a slot empty."""
    if not isinstance(own or {}, Mapping):
        raise UserError(f"{where} takes slots, such as {{block: {own}}}.")
    for slot in own or {}:
        if slot not in slots:
            raise UserError(f"Unknown key '{where}.{slot}'. {suggest(slot, slots)}")
    return {slot: (own or {}).get(slot) or otherwise[slot] for slot in slots}


def fill_slot(
    slot: str, spec: Any, where: str, in_channels: int, out_channels: int, **offered: Any
) -> tuple[nn.Module, int]:
    """A slot's module, and the channels that it really gives. A piece need not use `out_channels`."""
    if spec is None:
        return nn.Identity(), in_channels
    sizes = {"channels": in_channels, "in_channels": in_channels, "out_channels": out_channels}
    module = registry.build(slot, spec, where, **sizes, **offered)
    widths = [in_channels, offered["lateral_channels"]] if slot == "join" else [in_channels]
    output = dry_run(module, *(torch.zeros(1, width, _PROBE_SIDE, _PROBE_SIDE) for width in widths))
    stride = {"down": 2, "up": 0.5}.get(slot, 1)
    if output.shape[2:] != (_PROBE_SIDE / stride, _PROBE_SIDE / stride):
        raise UserError(f"{where} must have stride {stride}; it made {list(output.shape[2:])} of 8×8.")
    return module, output.shape[1]
