"""What travels with a model, so that an exported file needs nothing beside it."""

import json
from dataclasses import asdict, dataclass, field

from detector.data.depth import AUTO, TOP_BITS, PixelRange
from detector.data.folders import SPLIT_NAMES
from detector.data.identity import hash_stamps
from detector.data.splits import HOLDOUT, digest
from detector.errors import BadFile
from detector.files import PathLike

KEY = "detector"
PREPROCESSING = (
    "RGB, float, divided by 255, (batch, 3, height, width). Scale the picture to fit imgsz (width, height), "
    "rounding each side to the nearest pixel. If the new width is less than half the old, average areas (OpenCV's "
    "INTER_AREA); otherwise sample bilinearly. Then pad evenly with 114, an odd pixel going right or below: to imgsz "
    "if fixed, else to the next multiples of 32. If pixel_range is [low, high], first bring a picture of over 8 bits "
    "to 8 by floor(256 * (value - low) / (high - low)), clipped to 0..255."
)


@dataclass(frozen=True)
class ModelInfo:
    classes: list[str]
    imgsz: list[int]  # width, height
    fixed: bool = False  # takes one image of exactly imgsz
    nms: bool = False  # gives rows of (image, x1, y1, x2, y2, score, class), not (B, 4 + K, A)
    needs_nms: bool = True  # the head's own answer
    pixel_range: PixelRange = AUTO  # how pictures of more than 8 bits are brought to 8
    multi_label: bool = False  # how its recipe scores
    thresholds: dict[str, float] = field(default_factory=dict)  # by class, if an export was given those
    val_split: str = ""
    held_out: list[int] = field(default_factory=list)  # a checkpoint's record of its images, which no export has
    trained_on: list[int] = field(default_factory=list)
    holdout_checksum: str = ""  # an export's, of all held-out images together
    parameters: int | None = None
    gflops: float | None = None  # at imgsz

    def to_json(self) -> str:
        """What an export carries: nothing about any one image, and no split that is named after a file."""
        content = asdict(self) | {"preprocessing": PREPROCESSING}
        content["holdout_checksum"] = digest(sorted(self.held_out)) if self.held_out else ""
        del content["held_out"], content["trained_on"]
        if self.val_split not in (*SPLIT_NAMES, HOLDOUT):
            content["val_split"] = ""
        return json.dumps(content)

    @classmethod
    def from_json(cls, text: str | bytes | None, path: PathLike) -> "ModelInfo":
        try:
            content = json.loads(text or "")
            del content["preprocessing"]
            content.setdefault("pixel_range", TOP_BITS)
            # Exports of format 1 name their held-out images.
            return cls(**content | {"held_out": hash_stamps(content.get("held_out", []))})
        except (ValueError, KeyError, TypeError) as error:
            raise BadFile(path, "not written by `detector export`: it carries no class names") from error
