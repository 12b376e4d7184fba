"""Whether a difference between two variants outlasts the noise of the seed, or that of the choice of images."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from detector.metrics.matching import stable_order
from detector.records import Detections, Split, ranges, rows

RESAMPLES = 200  # These give a standard error to within about 5%.


def t_quantile(degrees: int, coverage: float = 0.95) -> float:
    """Student's t for a two-sided interval. With t = √ν tan θ, the density of θ is proportional to cos^(ν−1) θ."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(coverage, mass / mass[-1], edges[1:]))


def paired_difference(variant: dict[int, float], baseline: dict[int, float]) -> tuple[float | None, float | None]:
    """The mean difference over the seeds that both have, and the half-width of its 95% interval."""
    differences = [variant[seed] - baseline[seed] for seed in variant if seed in baseline]
    count = len(differences)
    if count < 2:
        return differences[0] if count else None, None
    return statistics.mean(differences), t_quantile(count - 1) * statistics.stdev(differences) / math.sqrt(count)


def resampled(split: Split, detections: Detections, count: int = RESAMPLES) -> Iterator[tuple[Split, Detections]]:
    """The images drawn with replacement, again and again. The draws are the same for any detections, so they pair."""
    rng = np.random.default_rng(0)
    detections = rows(detections, stable_order(detections.image))
    for _ in range(count):
        drawn = rng.integers(len(split), size=len(split))
        boxes = _of_images(split.boxes, drawn)
        yield replace(split, images=rows(split.images, drawn), boxes=boxes), _of_images(detections, drawn)


def _of_images(table: Any, drawn: np.ndarray) -> Any:
    """The rows of each drawn image, numbered by its place in the draw. The table is in order of image."""
    starts = np.searchsorted(table.image, drawn)
    counts = np.searchsorted(table.image, drawn, "right") - starts
    return rows(table, ranges(starts, counts))._replace(image=np.repeat(np.arange(len(drawn)), counts))


def bootstrap_half_width(variant: np.ndarray, baseline: np.ndarray) -> float | None:
    """Half of the 95% interval of a difference, from each side's figure on the same draws. NaN is undefined."""
    differences = (variant - baseline)[np.isfinite(variant - baseline)]
    return statistics.NormalDist().inv_cdf(0.975) * float(differences.std(ddof=1)) if len(differences) > 1 else None
