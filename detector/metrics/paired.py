"""Whether a difference between two variants outlasts the noise of the seed."""

import math
import statistics

import numpy as np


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
