"""Painting a whole batch of plans on the device that trains, from a store kept there."""

import math

import numpy as np
import torch
from torch import Tensor

from detector import log
from detector.data.images import PAD_VALUE
from detector.loader.batches import Batches, Request
from detector.loader.store import ImageStore
from detector.structures import Batch, Targets, upload

_TILES = 4
_SHARE_OF_FREE_MEMORY = 0.5


def plan_batch(source: Batches, request: Request) -> tuple[list[Tensor], Targets]:
    """The loader's half: the tensors that `paint_batch` takes, and the targets. No pixels."""
    store, plans = source.store, [draw.plan for draw in source.draws(request)]
    images = np.stack([np.resize(plan.images, _TILES) for plan in plans])  # a single tile is repeated
    matrices = np.stack([np.resize(plan.matrices, (_TILES, 2, 3)) for plan in plans])
    linear, gains = np.linalg.inv(matrices[..., :2]), np.stack([plan.gains for plan in plans])
    inverses = np.concatenate([linear, -linear @ matrices[..., 2:]], -1)
    numbers = [torch.from_numpy(array).float() for array in (store.sizes[images], inverses, gains)]
    targets = source.pack([plan.labels for plan in plans], (request.size, request.size))
    return [torch.from_numpy(store.starts[images] // 3), *numbers], targets


def why_not_on_device(source: Batches, device: torch.device) -> str | None:
    room = torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE_MEMORY if device.type == "cuda" else math.inf
    if source.augmentations:
        return "augment.extra works on painted images"
    return "the images don't fit there" if source.store.pixels is None or source.store.bytes > room else None


class DevicePainter:
    def __init__(self, store: ImageStore, device: torch.device, compiled: bool = False) -> None:
        assert store.pixels is not None
        self.pixels = store.pixels.to(device).view(-1, 3)
        self.paint = torch.compile(paint_batch, dynamic=False) if compiled else paint_batch

    def __call__(self, tensors: list[Tensor], targets: Targets, size: int) -> Batch:
        on_device = [upload(tensor, self.pixels.device) for tensor in tensors]
        try:
            return Batch(self.paint(self.pixels, size, *on_device), targets)
        except torch._dynamo.exc.TorchDynamoException:
            log.warning("Compiling the painter failed, so it goes on without.")
            self.paint = paint_batch
            return self(tensors, targets, size)


def paint_batch(pixels: Tensor, size: int, starts: Tensor, sizes: Tensor, inverses: Tensor, gains: Tensor) -> Tensor:
    """(B, size, size, 3) uint8. Each output pixel finds the tile that it lies in, and samples it bilinearly.

    Each tile has its first pixel in `starts` (B, 4), its width and height in `sizes` (B, 4, 2), and the matrix from
    the output to it in `inverses` (B, 4, 2, 3). `gains` is (B, 3).
    """
    centres = torch.arange(size, device=pixels.device) + 0.5
    x = y = width = height = centres.new_ones(len(starts), size, size)
    start = torch.full_like(x, -1, dtype=torch.int64)
    for tile in range(_TILES):
        matrix, extent = inverses[:, tile, :, :, None, None], sizes[:, tile, :, None, None]
        place = matrix[:, :, 0] * centres + matrix[:, :, 1] * centres[:, None] + matrix[:, :, 2]  # (B, xy, size, size)
        inside = ((place >= 0) & (place < extent)).all(1)
        x, y = torch.where(inside, place[:, 0], x), torch.where(inside, place[:, 1], y)
        width, height = torch.where(inside, extent[:, 0], width), torch.where(inside, extent[:, 1], height)
        start = torch.where(inside, starts[:, tile, None, None], start)
    x, y = (x - 0.5).clamp(min=0).minimum(width - 1), (y - 0.5).clamp(min=0).minimum(height - 1)

    def row(at: Tensor) -> Tensor:
        first = start.clamp(min=0) + at.long() * width.long()
        left, right = pixels[first + x.floor().long()], pixels[first + x.ceil().long()]
        return left.float().lerp(right.float(), x.frac()[..., None])

    colours = torch.where(start[..., None] >= 0, row(y.floor()).lerp(row(y.ceil()), y.frac()[..., None]), PAD_VALUE)
    return _shift_colours(colours, gains).round().to(torch.uint8)


def _shift_colours(rgb: Tensor, gains: Tensor) -> Tensor:
    """`paint.shift_colours` for (B, H, W, 3) floats from 0 to 255, without its 8-bit steps."""
    hue_shift, saturation_gain, value_gain = gains[:, None, None].unbind(-1)
    (red, green, blue), value = rgb.unbind(-1), rgb.amax(-1)
    chroma = value - rgb.amin(-1)
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, others) / chroma.clamp(min=1e-6) + 6 * hue_shift
    saturation = (chroma / value.clamp(min=1e-6) * saturation_gain).clamp(max=1)
    value = (value * value_gain).clamp(max=255)
    sector = (sixths[..., None] + torch.arange(5, 0, -2, device=rgb.device)) % 6
    return value[..., None] * (1 - saturation[..., None] * torch.minimum(sector, 4 - sector).clamp(0, 1))
