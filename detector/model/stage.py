"""The unit that backbone and neck are made of: `down → block → attention`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from detector import registry
from detector.errors import UserError, suggest
from detector.schema import Scale

Slots = Mapping[str, Any] | None
Features = dict[str, Tensor]  # (B, C, H, W) maps by level name

BASE_WIDTHS = {"p1": 64, "p2": 128, "p3": 256, "p4": 512, "p5": 1024}


def level_width(level: str, scale: Scale) -> int:
    return math.ceil(min(BASE_WIDTHS[level], scale.max_channels) * scale.width / 8) * 8


def scaled_depth(base: int, scale: Scale) -> int:
    return max(round(base * scale.depth), 1)


@torch.no_grad()
def dry_run(module: nn.Module, example: Any) -> Any:
    """Run a new module once to learn its output's shape, so that no piece has to declare its channels."""
    output = module.eval()(example)
    module.train()
    return output


class Stage(nn.Module):
    """`down → block → attention`. In the neck, a lateral map of `lateral` channels joins before the block."""

    def __init__(
        self, slots: Slots, where: str, channels: int, width: int, depth: int, down_width: int | None, lateral: int = 0
    ) -> None:
        """With `down_width=None` the stage has no `down` slot."""
        super().__init__()
        specs = {"block": "c2f", "attention": None} | ({"down": "conv"} if down_width else {})
        if not isinstance(slots or {}, Mapping):
            raise UserError(f"{where} takes slots, such as {{block: {slots}}}.")
        for key, spec in (slots or {}).items():
            if key not in specs:
                raise UserError(f"Unknown key '{where}.{key}'. {suggest(key, specs)}")
            specs[key] = spec or specs[key]

        def fill(slot: str, in_channels: int, out_channels: int, stride: int = 1) -> tuple[nn.Module, int]:
            if (spec := specs.get(slot)) is None:
                return nn.Identity(), in_channels
            sizes = {"channels": in_channels, "in_channels": in_channels, "out_channels": out_channels}
            module = registry.build(slot, spec, f"{where}.{slot}", **sizes, depth=depth, shortcut=not lateral)
            output = dry_run(module, torch.zeros(1, in_channels, 8, 8))
            if output.shape[2:] != (8 // stride, 8 // stride):
                raise UserError(f"{where}.{slot} must have stride {stride}; it made {list(output.shape[2:])} of 8×8.")
            return module, output.shape[1]

        self.down, channels = fill("down", channels, down_width or channels, stride=2)
        self.block, channels = fill("block", channels + lateral, width)
        self.attention, self.out_channels = fill("attention", channels, channels)

    def forward(self, x: Tensor, lateral: Tensor | None = None) -> Tensor:
        x = self.down(x)
        if lateral is not None:
            x = torch.cat([x, lateral], 1)
        return self.attention(self.block(x))
