"""The keys, types and ranges of a config. Values live in `configs/`, which also says what each key does."""

from dataclasses import dataclass
from math import inf
from typing import Annotated, Any, NamedTuple

from detector.errors import UserError

STRIDES = {"p2": 4, "p3": 8, "p4": 16, "p5": 32}
SIZE_STEP = 32  # input sides are multiples of the coarsest stride
MAX_IMGSZ = 8192
VALIDATION_FIGURES = ("map", "map50", "precision", "recall")  # logged beside the loss terms


class Range(NamedTuple):
    low: float
    high: float = inf


Piece = Any  # a registry.Spec, checked against the piece's own signature when it is built
Span = str  # a stretch of training: "3" is three epochs, "5%" that share of the run, and "5% or 3" the longer
Share = Annotated[float, Range(0, 1)]
Amount = Annotated[float, Range(0)]
Count = Annotated[int, Range(1)]


@dataclass
class Scale:
    depth: Annotated[float, Range(0.01, 16)]
    width: Annotated[float, Range(0.01, 16)]
    max_channels: Count


@dataclass
class ModelConfig:
    scale: Scale
    levels: list[str]
    backbone: Piece
    neck: Piece
    head: Piece
    activation: Piece
    added_classes: list[int]


@dataclass
class LossConfig:
    iou: Piece
    classes: Piece
    weight_by_class: dict[str, float]
    assigner: Piece
    tiny_boxes: bool
    p2_below: Annotated[int, Range(0)]
    box_weight: Amount
    class_weight: Amount
    dfl_weight: Amount
    extra: list[Piece]


@dataclass
class ClosingConfig:
    colour: Share
    scale: Share


@dataclass
class AugmentConfig:
    mosaic: Share
    mosaic_pool: Annotated[int, Range(0)]
    scale: Annotated[float, Range(0, 0.99)]
    translate: Share
    degrees: Annotated[float, Range(0, 180)]
    hue: Annotated[float, Range(0, 0.4)]
    saturation: Share
    value: Share
    flip_horizontal: Share
    flip_vertical: Share
    min_box_side: Amount
    widen_thin: bool
    closing: ClosingConfig
    extra: list[Piece]


@dataclass
class ScheduleConfig:
    warmup: Span
    hold: Span
    final_lr: Share
    mosaic_off: Span
    flips_off: Span
    sizes: list[float]
    validate_every: Annotated[int | None, Range(1)]
    patience: Annotated[int | None, Range(1)]


@dataclass
class ScoringConfig:
    multi_label: bool


@dataclass
class DataConfig:
    train: str | None
    val: str | None
    holdout: Annotated[float, Range(0.01, 0.9)]
    split_rules: Annotated[int, Range(1, 2)]
    pixel_range: Any  # a data.depth.PixelRange
    skip_broken: bool
    store_gb: Annotated[float | None, Range(0)]


@dataclass
class TrainConfig:
    epochs: Count
    minutes: Annotated[float | None, Range(0.001)]
    batch: Count
    imgsz: int
    seed: Annotated[int, Range(0, 2**32 - 1)]
    device: str
    workers: Annotated[int | None, Range(0)]
    precision: str
    compile: str
    cuda_graph: bool | None
    paint_on_device: bool
    accumulate_to: Annotated[int, Range(0)]
    clip_norm: Annotated[float, Range(0.001)]
    norm_momentum: Annotated[float | None, Range(0, 1)]
    ema_decay: Share
    ema_ramp: Annotated[float, Range(0.001)]
    ema_span: Share
    freeze: list[str]


@dataclass
class FinetuneConfig:
    rate: Annotated[float | None, Range(0, 1)]
    keep_statistics: bool | None
    memory: Annotated[float | None, Range(0)]
    classes: dict[str, str | None]
    fit_steps: Annotated[int, Range(0)]


@dataclass
class Config:
    model: ModelConfig
    loss: LossConfig
    optimizer: Piece
    schedule: ScheduleConfig
    augment: AugmentConfig
    scoring: ScoringConfig
    data: DataConfig
    train: TrainConfig
    finetune: FinetuneConfig


def parse_span(span: Span) -> list[tuple[float, bool]]:
    """Each amount, and whether it is a share of the run rather than a number of epochs."""
    parts = []
    for part in span.split(" or "):
        is_share = part.strip().endswith("%")
        amount = float(part.strip().removesuffix("%"))
        if not 0 <= amount <= (100 if is_share else inf):
            raise ValueError(span)
        parts.append((amount / 100 if is_share else amount, is_share))
    return parts


def check_pixel_range(value: Any) -> None:
    is_pair = isinstance(value, list) and len(value) == 2 and all(type(end) in (int, float) for end in value)
    if not (-inf < value[0] < value[1] < inf if is_pair else value in ("auto", "per_image", "top_bits")):
        raise UserError(f"data.pixel_range must be auto, per_image, top_bits or [low, high]; got {value!r}.")


def check_imgsz(*sides: int) -> None:
    for side in sides:
        if side % SIZE_STEP or not SIZE_STEP <= side <= MAX_IMGSZ:
            raise UserError(f"imgsz must be a multiple of {SIZE_STEP}, from {SIZE_STEP} to {MAX_IMGSZ}; got {side}.")
