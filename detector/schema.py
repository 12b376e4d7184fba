"""The keys and types of a config. Values live in `configs/`, which also says what each key does."""

from dataclasses import dataclass
from typing import Any

from detector.errors import UserError

STRIDES = {"p2": 4, "p3": 8, "p4": 16, "p5": 32}
SIZE_STEP = 32  # input sides are multiples of the coarsest stride
MAX_IMGSZ = 8192

Piece = Any  # a registry.Spec, checked against the piece's own signature when it is built
Span = str  # a stretch of training: "3" is three epochs, and "5%" that share of the run


@dataclass
class Scale:
    depth: float
    width: float
    max_channels: int


@dataclass
class ModelConfig:
    scale: Scale
    levels: list[str]
    backbone: Piece
    neck: Piece
    head: Piece


@dataclass
class LossConfig:
    iou: Piece
    assigner: Piece
    tiny_boxes: bool
    box_weight: float
    class_weight: float
    dfl_weight: float
    extra: list[Piece]


@dataclass
class AugmentConfig:
    mosaic: float
    scale: float
    translate: float
    degrees: float
    hue: float
    saturation: float
    value: float
    flip_horizontal: float
    flip_vertical: float
    min_box_side: float
    extra: list[Piece]


@dataclass
class ScheduleConfig:
    warmup: Span
    hold: Span
    final_lr: float
    mosaic_off: Span
    sizes: list[float]
    validate_every: int | None
    patience: int | None


@dataclass
class ScoringConfig:
    multi_label: bool


@dataclass
class DataConfig:
    train: str | None
    val: str | None
    holdout: float
    skip_broken: bool
    store_gb: float | None


@dataclass
class TrainConfig:
    epochs: int
    minutes: float | None
    batch: int
    imgsz: int
    seed: int
    device: str
    workers: int | None
    precision: str
    compile: str
    cuda_graph: bool
    paint_on_device: bool
    accumulate_to: int
    clip_norm: float
    norm_momentum: float
    ema_decay: float
    ema_ramp: float
    freeze: list[str]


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


_INFINITY = float("inf")
RANGES: dict[tuple[float, float], tuple[str, ...]] = {
    (0, 1): (
        *("augment.mosaic", "augment.translate", "augment.saturation", "augment.value"),
        *("augment.flip_horizontal", "augment.flip_vertical", "schedule.final_lr"),
        *("train.norm_momentum", "train.ema_decay"),
    ),
    (0, 0.99): ("augment.scale",),
    (0, 0.4): ("augment.hue",),
    (0, 180): ("augment.degrees",),
    (0.01, 0.9): ("data.holdout",),
    (0.01, 16): ("model.scale.depth", "model.scale.width"),
    (0, 2**32 - 1): ("train.seed",),
    (0, _INFINITY): (
        *("train.workers", "train.accumulate_to", "data.store_gb", "augment.min_box_side"),
        *("loss.box_weight", "loss.class_weight", "loss.dfl_weight"),
    ),
    (0.001, _INFINITY): ("train.minutes", "train.clip_norm", "train.ema_ramp"),
    (1, _INFINITY): (
        *("train.epochs", "train.batch", "schedule.validate_every", "schedule.patience"),
        "model.scale.max_channels",
    ),
}


def parse_span(span: Span) -> tuple[float, bool]:
    """The amount, and whether it is a share of the run rather than a number of epochs."""
    is_share = span.endswith("%")
    amount = float(span.removesuffix("%"))
    if not 0 <= amount <= (100 if is_share else _INFINITY):
        raise ValueError(span)
    return (amount / 100 if is_share else amount), is_share


def check_imgsz(*sides: int) -> None:
    for side in sides:
        if side % SIZE_STEP or not SIZE_STEP <= side <= MAX_IMGSZ:
            raise UserError(f"imgsz must be a multiple of {SIZE_STEP}, from {SIZE_STEP} to {MAX_IMGSZ}; got {side}.")
