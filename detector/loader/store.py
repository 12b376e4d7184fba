"""Images at the size that the network sees: decoded once into shared memory if they fit, else on demand."""

from typing import Any

import numpy as np
import torch
from tqdm.contrib.concurrent import thread_map

from detector.data.depth import AUTO, PixelRange
from detector.data.images import fitted_size, read_image, resize
from detector.errors import BadFile
from detector.loader.recent import RecentImages
from detector.records import Images


class ImageStore:
    """`store[i]` is image i with its longer side scaled to `imgsz`, as (H, W, 3) uint8 RGB."""

    def __init__(
        self, images: Images, imgsz: int, budget: float = 0, shared: bool = False, pixel_range: PixelRange = AUTO
    ) -> None:
        """Keep the pixels if they take at most `budget` bytes. `shared` lets worker processes see them."""
        self.files, self.original_sizes = images.file, images.size
        self.sizes = fitted_size(images.size, imgsz)
        self.pixel_range = pixel_range
        self.starts = np.concatenate([[0], (self.sizes.prod(1) * 3).cumsum()])
        self.bytes = int(self.starts[-1])
        self.pixels: torch.Tensor | None = None
        self.recent: RecentImages | None = None
        if self.bytes <= budget:
            self.pixels = torch.from_numpy(np.empty(self.bytes, np.uint8))  # NumPy asks for huge pages
            if shared:
                self.pixels.share_memory_()
            bar: dict[str, Any] = {"desc": "decoding", "leave": False, "disable": None, "delay": 1}
            thread_map(lambda index: np.copyto(self[index], self._decode(index)), range(len(self)), **bar)

    def keep_recent(self, count: int, budget: float, shared: bool) -> None:
        """Where not all images are kept, keep the last `count` that were decoded, or as many as fit in `budget`."""
        largest = int(np.diff(self.starts).max())
        slots = int(min(count, len(self), budget / largest))
        if self.pixels is None and slots:
            self.recent = RecentImages(len(self), slots, largest, shared)

    @property
    def bytes_held(self) -> int:
        held = self.recent.pixels if self.recent else self.pixels
        return 0 if held is None else held.numel()

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        width, height = self.sizes[index].tolist()
        if self.pixels is not None:
            return self.pixels.numpy()[self.starts[index] : self.starts[index + 1]].reshape(height, width, 3)
        if self.recent is None:
            return self._decode(index)
        image = self.recent.get(index, (height, width, 3))
        if image is None:
            image = self._decode(index)
            self.recent.put(index, image)
        return image

    def _decode(self, index: int) -> np.ndarray:
        image = read_image(str(self.files[index]), self.pixel_range)
        if image.shape[1::-1] != tuple(self.original_sizes[index]):
            raise BadFile(str(self.files[index]), "its size has changed since the dataset was read")
        return resize(image, self.sizes[index])
