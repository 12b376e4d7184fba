"""What a loaded model gives back for one picture."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np

from detector.data.images import encode_image, fitted_size, resize
from detector.engine.confidence import Classes, listed
from detector.engine.pictures import Picture, to_rgb
from detector.errors import UserError, require
from detector.report.drawing import draw_boxes

_NOTEBOOK_SIDE = 960


@dataclass(frozen=True)
class NamedDetections:
    """One image's detections as a user gets them: best first, in the image's own pixels, and with class names."""

    boxes: np.ndarray  # (D, 4) x1, y1, x2, y2
    scores: np.ndarray  # (D,)
    classes: np.ndarray  # (D,) indices into the model's classes
    names: list[str]  # (D,)
    tracks: np.ndarray | None = None  # (D,) each object's id, if the video was tracked
    source: str = ""  # the name of the file or the stream
    frame: int | None = None  # from 0, in a video
    image: np.ndarray | None = field(default=None, repr=False)  # the RGB picture itself

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice | list[int] | np.ndarray) -> "NamedDetections": ...
    def __getitem__(self, index: Any) -> Any:
        """A number gives one detection as a dict. A slice, a mask or a list of numbers gives a smaller result."""
        if isinstance(index, int | np.integer):
            box = [round(value, 3) for value in self.boxes[index].tolist()]
            entry = {"box": box, "score": round(float(self.scores[index]), 6), "class": self.names[index]}
            return entry if self.tracks is None else entry | {"track": int(self.tracks[index])}
        kept = np.arange(len(self))[index]
        columns = {"boxes": self.boxes[kept], "scores": self.scores[kept], "classes": self.classes[kept]}
        tracks = None if self.tracks is None else self.tracks[kept]
        return replace(self, **columns, names=[self.names[own] for own in kept], tracks=tracks)

    def filter(self, classes: Classes | None = None, conf: float = 0) -> "NamedDetections":
        """Those of the classes, given by name or by number, that score above `conf`."""
        given = self.names if classes is None else listed(classes)
        pairs = zip(self.names, self.classes.tolist(), strict=True)
        wanted = np.array([name in given or number in given for name, number in pairs], bool)
        return self[wanted & (self.scores > conf)]

    def draw(self, image: Picture | None = None) -> np.ndarray:
        """A copy of the image, as RGB, with the boxes drawn. By default it is the one that they were found in."""
        image = self.image if image is None else image
        if image is None:
            raise UserError("This result has no picture of its own; give `draw` one.")
        captions = self.names
        if self.tracks is not None:
            captions = [f"{name} #{track}" for name, track in zip(self.names, self.tracks, strict=True)]
        return draw_boxes(to_rgb(image), self.boxes, self.classes, captions, self.scores)

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, with the names in `data["class_name"]`."""
        return require("supervision", "track").Detections(
            xyxy=self.boxes.astype(np.float32),
            confidence=self.scores.copy(),
            class_id=self.classes.copy(),
            tracker_id=self.tracks,
            data={"class_name": np.array(self.names, str)},
        )

    def _repr_jpeg_(self) -> bytes | None:
        """How a notebook shows it."""
        if self.image is None:
            return None
        size = np.array(self.image.shape[1::-1])
        shown = fitted_size(size, int(size.max().clip(_NOTEBOOK_SIDE // 2, _NOTEBOOK_SIDE)))
        return encode_image(replace(self, boxes=self.boxes * np.tile(shown / size, 2)).draw(resize(self.image, shown)))
