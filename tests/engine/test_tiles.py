import numpy as np
import pytest

from detector.engine.tiles import merge_views, tile_windows
from detector.model.postprocess import Found


@pytest.mark.parametrize(("width", "height"), [(1000, 700), (321, 100), (5000, 320)])
def test_tiles_cover_the_picture_and_overlap(width, height):
    whole, *tiles = tile_windows(width, height, 320)
    covered = np.zeros((height, width), bool)
    for x1, y1, x2, y2 in tiles:
        covered[y1:y2, x1:x2] = True
    assert whole == (0, 0, width, height) and covered.all() and np.diff(sorted({own[0] for own in tiles})).max() <= 240
    assert tile_windows(320, 200, 320) == [(0, 0, 320, 200)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("whole_view_sees", [False, True])
def test_a_perfect_detectors_pieces_merge_into_the_objects(seed, whole_view_sees):
    rng, windows = np.random.default_rng(seed), tile_windows(1000, 800, 320)
    corners = np.mgrid[0:1000:200, 0:800:200].reshape(2, -1).T + rng.uniform(5, 40, (20, 2))
    objects = np.c_[corners, corners + rng.uniform(20, 155, (20, 2))]
    views = []
    for index, (x1, y1, x2, y2) in enumerate(windows):
        seen = objects.clip([x1, y1] * 2, [x2, y2] * 2) - [x1, y1] * 2
        seen = seen[((seen[:, 2:] - seen[:, :2]).min(1) > 0) & (index > 0 or whole_view_sees)]
        views.append(Found(seen, rng.uniform(0.5, 1, len(seen)), np.zeros(len(seen), int)))
    merged = merge_views(views, windows)
    assert len(merged.boxes) == 20
    assert np.abs(merged.boxes[:, None] - objects).max(2).min(0).max() < 4
