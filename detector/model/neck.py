"""Necks: feature maps by level name, in and out."""

from collections.abc import Mapping
from itertools import pairwise

from torch import nn

from detector.errors import UserError, suggest
from detector.model.stage import DEFAULT_PIECES, Slots, Stage, choose_pieces, level_width, scaled_depth
from detector.registry import register
from detector.schema import Scale
from detector.structures import Features


@register("neck", "pan")
class PAN(nn.Module):
    """A top-down pass that carries meaning to the fine levels, then a bottom-up one that carries detail back."""

    def __init__(
        self,
        channels: dict[str, int],
        scale: Scale,
        every: Slots = None,
        top_down: Slots = None,
        bottom_up: Slots = None,
    ) -> None:
        """`every` fills the slots that a node leaves open."""
        super().__init__()
        levels = list(channels)
        _check_nodes(top_down, "top_down", levels[:-1])
        _check_nodes(bottom_up, "bottom_up", levels[1:])
        usual = choose_pieces(list(DEFAULT_PIECES), every, "model.neck.every", DEFAULT_PIECES)
        self.steps = list(pairwise(levels))  # (finer, coarser)
        widths = dict(channels)  # of each level's latest map, as the passes go by

        def node(path: str, slots: Slots, source: str, level: str, resize: str) -> Stage:
            """The stage that joins the map of `source` to that of `level`."""
            where = f"model.neck.{path}.{level}"
            return Stage(
                pieces=choose_pieces((resize, "join", "block", "attention"), (slots or {}).get(level), where, usual),
                where=where,
                channels=widths[source],
                width=level_width(level, scale),
                depth=scaled_depth(3, scale),
                down_width=widths[source],
                lateral=widths[level],
            )

        self.top_down = nn.ModuleDict()
        for fine, coarse in reversed(self.steps):
            self.top_down[fine] = stage = node("top_down", top_down, coarse, fine, resize="up")
            widths[fine] = stage.out_channels

        self.bottom_up = nn.ModuleDict()
        for fine, coarse in self.steps:
            self.bottom_up[coarse] = stage = node("bottom_up", bottom_up, fine, coarse, resize="down")
            widths[coarse] = stage.out_channels

    def forward(self, features: Features) -> Features:
        maps = dict(features)
        for fine, coarse in reversed(self.steps):
            maps[fine] = self.top_down[fine](maps[coarse], maps[fine])
        for fine, coarse in self.steps:
            maps[coarse] = self.bottom_up[coarse](maps[fine], maps[coarse])
        return maps


def _check_nodes(slots: Slots, path: str, nodes: list[str]) -> None:
    if not isinstance(slots or {}, Mapping):
        raise UserError(f"model.neck.{path} takes level names, such as {{p4: {{block: c2f}}}}.")
    for level, chosen in (slots or {}).items():
        if chosen and level not in nodes:
            cure = f"{suggest('', nodes)} If another file sets it, add model.neck.{path}.{level}=null."
            raise UserError(f"model.neck.{path} has no node '{level}' with these levels. {cure}")
