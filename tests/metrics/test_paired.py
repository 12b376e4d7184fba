import numpy as np
import pytest

from detector.data.index import Box
from detector.metrics import score
from detector.metrics.paired import bootstrap_half_width, resampled
from tests.helpers import detections_of, split_of


def test_the_bootstrap_gives_the_interval_of_a_share():
    """With one object an image and no false detection, AP is the share of the objects that are found."""
    split = split_of([[Box("a", 0, 0, 10, 10)] for _ in range(100)])

    def on_draws(found_in):
        found = detections_of([(image, 0, 0.9, [0, 0, 10, 10]) for image in found_in])
        return np.array([score(*draw, "voc12").figures["map50"] for draw in resampled(split, found)])

    half, more = on_draws(range(50)), on_draws(range(59, -1, -1))
    assert bootstrap_half_width(more, half) == pytest.approx(1.96 * np.sqrt(0.1 * 0.9 / 100), rel=0.12)
    assert bootstrap_half_width(half, half) == 0 and bootstrap_half_width(half, np.full(200, np.nan)) is None
