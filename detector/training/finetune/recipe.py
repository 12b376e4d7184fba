"""What changes in the default recipe when a run starts from weights. docs/fine-tuning.md gives the reasons."""

from typing import Any

from detector.schema import FinetuneConfig

LEAST_RATE, MOST_RATE = 0.01, 0.15
BACKBONE_RATE = 0.02  # A backbone alone detects nothing, so there is nothing to measure.
_LEAST_FITTED_RATE = 0.04  # A part that was fitted to the old one has more to learn than the weights around it.
_NEW_CLASS_RATE = 0.06  # the least that a dataset of only new classes gets
_RATE_PER_AGREEMENT = 0.2
_GENTLE_RATE = 0.04  # up to this, the weights know the data, and the run only adjusts them
_GENTLE_MEMORY = 3  # epochs
_FEW_IMAGES = 2000


def rate_for(agreement: float, new_share: float) -> float:
    """`agreement` is that of the gradients, and `new_share` the share of the boxes whose class is new."""
    rate = max(_RATE_PER_AGREEMENT * agreement, _NEW_CLASS_RATE * new_share, LEAST_RATE)
    return round(min(rate, MOST_RATE), 3)


def rates_by_tensor(taken: list[str], fitted: list[str], rate: float, new_share: float) -> dict[str, float]:
    """The share of the full rate for each tensor that is restrained. The others train as fresh ones do."""
    rates = dict.fromkeys(taken, rate) | dict.fromkeys(fitted, max(rate, _LEAST_FITTED_RATE))
    if new_share <= 0.5:
        return rates
    # The fit has taught a head nothing about most of what it must tell apart.
    fitted_head = {name for name in fitted if name.startswith("head.")}
    return {name: own for name, own in rates.items() if name not in fitted_head}


def complete(settings: FinetuneConfig, rate: float, images: int, same_inputs: bool) -> None:
    """Fill in what the user left open. `same_inputs` is whether no new layer feeds a carried-over one."""
    gentle = rate <= _GENTLE_RATE
    settings.rate = rate
    if settings.keep_statistics is None:
        # Small batches of few images give noisier statistics than the weights came with.
        settings.keep_statistics = same_inputs and rate <= MOST_RATE and (gentle or images < _FEW_IMAGES)
    if settings.memory is None:
        settings.memory = _GENTLE_MEMORY if gentle else 0


def defaults(rate: float, images: int, processes: int, detects: bool) -> dict[str, Any]:
    """A layer of config that goes under the user's own files and flags. `detects` is false for a backbone alone."""
    # Trained weights learn real pictures in a few epochs. Altered ones only pay in a run that is longer than that.
    schedule: dict[str, Any] = {"sizes": [1.0], "mosaic_off": "20% or 10", "flips_off": "50% or 10"}
    if rate <= _GENTLE_RATE and detects:
        schedule |= {"mosaic_off": "100%", "flips_off": "100%"}
    layer = {"schedule": schedule, "augment": {"closing": {"scale": 0.5}}}
    if images < _FEW_IMAGES and processes == 1:
        layer["train"] = {"batch": 8}  # twice the steps
    return layer
