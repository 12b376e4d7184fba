"""The images that were decoded last, kept where all of the loader's processes find them."""

import multiprocessing
from contextlib import nullcontext

import numpy as np
import torch

_NEVER = -(1 << 62)


class RecentImages:
    """A ring of equal slots. Each image that is put in draws the next ticket, and takes the slot `ticket % slots`."""

    def __init__(self, images: int, slots: int, slot_bytes: int, shared: bool) -> None:
        self.pixels = torch.from_numpy(np.empty((slots, slot_bytes), np.uint8))
        self.tickets = torch.full([images + 1], _NEVER)  # each image's latest, and then the next one to be drawn
        self.tickets[-1] = 0
        self.lock = multiprocessing.Lock() if shared else nullcontext()
        if shared:
            self.pixels.share_memory_()
            self.tickets.share_memory_()

    def put(self, index: int, image: np.ndarray) -> None:
        tickets = self.tickets.numpy()
        with self.lock:
            if not self._is_kept(ticket := int(tickets[index])):  # Another process may just have decoded it too.
                ticket = int(tickets[-1])
                self._slot(ticket, image.shape)[:] = image
                tickets[index], tickets[-1] = ticket, ticket + 1

    def get(self, index: int, shape: tuple[int, ...]) -> np.ndarray | None:
        """A copy of the image, if it is still here."""
        with self.lock:
            ticket = int(self.tickets.numpy()[index])
            if not self._is_kept(ticket):
                return None
        # Copying is most of the work, so it is done outside the lock. It counts only if the slot was left alone.
        image = self._slot(ticket, shape).copy()
        with self.lock:
            return image if self._is_kept(ticket) else None

    def _is_kept(self, ticket: int) -> bool:
        return self.tickets.numpy()[-1] - ticket <= len(self.pixels)

    def _slot(self, ticket: int, shape: tuple[int, ...]) -> np.ndarray:
        height, width, colours = shape
        return self.pixels.numpy()[ticket % len(self.pixels), : height * width * colours].reshape(shape)
