import colorsys
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from detector.config import load_config
from detector.data.dataset import Dataset
from detector.data.index import Box
from detector.loader.batches import Batches, Request
from detector.loader.device_paint import DevicePainter, plan_batch
from detector.loader.mosaic import Planner
from detector.loader.paint import shift_colours
from detector.loader.store import ImageStore
from detector.loader.workers import load
from detector.loss import pack_targets
from detector.records import Kind
from tests.helpers import picture, put, split_of, voc_xml

PACK = partial(pack_targets, strides=[8, 16, 32], tiny_boxes=True)
NO_COLOUR = ["augment.hue=0", "augment.saturation=0", "augment.value=0"]
STILL = ["augment.scale=0", "augment.translate=0", "augment.flip_horizontal=0", *NO_COLOUR]


def batches_of(path, overrides=(), budget=np.inf, batch=4, seed=0, shared=False, rank=0, world=1):
    split = Dataset(path).split("train")
    store = ImageStore(split.images, 64, budget, shared)
    return Batches(split, store, load_config([], [*overrides, f"train.seed={seed}"]), PACK, range(rank, batch, world))


def same(a, b):
    return torch.equal(a.images, b.images) and all(map(torch.equal, a.targets, b.targets))


@pytest.fixture
def red_boxes(tmp_path):
    """Black pictures of several shapes, each with one red box."""
    for index, (width, height) in enumerate([(128, 96), (60, 100), (64, 64), (200, 80)]):
        pixels, box = np.zeros((height, width, 3), np.uint8), (width // 8, height // 4, width // 2, height * 7 // 8)
        pixels[box[1] : box[3], box[0] : box[2], 0] = 255
        put(tmp_path / f"{index}.png", Image.fromarray(pixels))
        put(tmp_path / f"{index}.xml", voc_xml([("a", *box)], (width, height)))
    return tmp_path


@pytest.mark.parametrize("mosaic", [True, False])
@pytest.mark.parametrize("degrees", [0, 40])
def test_boxes_follow_the_pixels(red_boxes, mosaic, degrees):
    overrides = [*NO_COLOUR, f"augment.degrees={degrees}", "augment.flip_vertical=0.5"]
    images, labels = batches_of(red_boxes, overrides, batch=24).samples(Request(0, 0, 160, mosaic))
    whole = 0
    for image, own in zip(images.numpy(), labels, strict=True):
        red = (image[..., 0] > 127) & (image[..., 1] < 60)
        unexplained = red.copy()
        for box in own.boxes:
            x1, y1, x2, y2 = box.round().astype(int)
            unexplained[max(y1 - 2, 0) : y2 + 2, max(x1 - 2, 0) : x2 + 2] = False
            if not degrees and min(x2 - x1, y2 - y1) > 4:
                assert red[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].all()
            if not mosaic and box.min() > 0 and box.max() < 160:
                whole += 1
                assert np.abs(Image.fromarray(red).getbbox() - box).max() < (4 if degrees else 2)
        assert unexplained.mean() < 0.05  # slivers at the edge
    assert mosaic or whole > 5


def test_without_augmentation_a_sample_is_the_centred_picture(tmp_path):
    put(tmp_path / "x.png", picture())
    put(tmp_path / "x.xml", voc_xml([("a", 4, 6, 20, 30)]))
    for flips, turn, box in (
        ([], np.asarray, [4, 14, 20, 38]),
        (["augment.flip_horizontal=1"], np.fliplr, [44, 14, 60, 38]),
        (["augment.flip_vertical=1"], np.flipud, [4, 26, 20, 50]),
    ):
        images, labels = batches_of(tmp_path, STILL + flips, batch=1).samples(Request(0, 0, 64, False))
        assert (images[0, 8:56].numpy() == turn(picture())).all() and (images[0, :8] == 114).all()
        assert labels[0].boxes.tolist() == [box]


def test_geometry_stays_within_its_limits_and_tiles_meet_at_one_point():
    split, sizes = split_of([[]]), np.array([[64, 48]])
    planner = Planner(split, sizes, load_config([], ["augment.degrees=20", "augment.flip_horizontal=0"]).augment)
    single = np.array(
        [planner.plan(0, np.arange(1), 64, False, np.random.default_rng(seed)).matrices[0] for seed in range(400)]
    )
    scale, angle = np.hypot(single[:, 0, 0], single[:, 1, 0]), np.degrees(np.arctan2(single[:, 1, 0], single[:, 0, 0]))
    np.testing.assert_allclose(np.linalg.det(single[..., :2]), scale**2)  # no shear
    for values, low, high in ((scale, 0.5, 1.5), (angle, -20, 20), (single @ [32, 24, 1], 25.6, 38.4)):
        assert (values.min(), values.max()) == pytest.approx((low, high), abs=0.03 * (high - low))
    tiles = planner.plan(0, np.arange(1), 64, True, np.random.default_rng(0)).matrices
    corners = [tile @ [*corner, 1] for tile, corner in zip(tiles, [(64, 48), (0, 48), (64, 0), (0, 0)], strict=True)]
    np.testing.assert_allclose(corners, [corners[0]] * 4)


def test_which_boxes_survive():
    boxes = [Box("a", 0, 0, 100, 100), Box("b", 0, 0, 92, 100), Box("a", 0, 0, 92, 100, kind=Kind.CROWD)]
    boxes += [Box("c", 200, 0, 200.5, 50), Box("c", 200, 0, 201, 50), Box("a", 0, 0, 50, 50, kind=Kind.CROWD)]
    planner = Planner(split_of([boxes]), np.array([[640, 480]]), load_config().augment)
    labels = planner._surviving_labels(np.array([0]), np.array([[[1.0, 0, -85], [0, 1, 0]]]), 320)
    assert labels.boxes.tolist() == [[0, 0, 15, 100], [0, 0, 7, 100], [114.75, 0, 115.75, 50], [115, 0, 116, 50]]
    assert labels.classes.tolist() == [0, 0, 2, 2] and labels.ignore.tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("recipe", "expected"), [("default", [[9.6, 10, 10.6, 20], [20, 0, 30, 1], [63, 5, 64, 9]]), ("stock", [])]
)
def test_a_thin_box_is_widened_and_a_sliver_at_the_edge_is_not(recipe, expected):
    wires = [Box("a", 100, 100, 102, 200), Box("a", 200, 0, 300, 2), Box("a", 638, 50, 640, 90)]
    planner = Planner(
        split_of([[*wires, Box("a", 635, 0, 665, 90)]]), np.array([[640, 480]]), load_config(recipe).augment
    )
    labels = planner._surviving_labels(np.array([0]), np.array([[[0.1, 0, 0], [0, 0.1, 0]]]), 64)
    np.testing.assert_allclose(labels.boxes, np.reshape(expected, (-1, 4)), atol=1e-5)


def test_the_closing_span_has_no_flips_and_true_colours():
    planner = Planner(split_of([[]]), np.array([[64, 48]]), load_config([], ["augment.flip_vertical=0.5"]).augment)
    for mosaic in (True, False):
        plans = [
            planner.plan(0, np.arange(1), 64, mosaic, np.random.default_rng(seed), flips=mosaic) for seed in range(30)
        ]
        assert any((plan.matrices[0].diagonal() < 0).any() for plan in plans) == mosaic
        assert any(plan.gains.tolist() != [0, 1, 1] for plan in plans) == mosaic


def test_colours_match_the_standard_library():
    image = np.array(picture())
    hsv = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3) / 255])
    expected = [colorsys.hsv_to_rgb((h - 0.1) % 1, min(s * 1.4, 1), min(v * 0.7, 1)) for h, s, v in hsv]
    shift_colours(image, np.array([-0.1, 1.4, 0.7]))
    assert np.abs(image.reshape(-1, 3) - 255 * np.array(expected)).max() < 6


def test_an_epoch_shows_every_image_and_seeds_differ(few_shapes):
    source = batches_of(few_shapes, batch=5)
    seen = [draw.plan.images[0] for step in range(source.steps) for draw in source.draws(Request(3, step, 64, False))]
    assert len(seen) == 15 and sorted(seen[:12]) == list(range(12))
    request = Request(0, 0, 64, True)
    assert not same(source[request], source[request._replace(epoch=1)])
    assert not same(source[request], batches_of(few_shapes, batch=5, seed=1)[request])


@pytest.mark.parametrize("start", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_and_the_store_change_nothing(few_shapes, start):
    requests, mixup = (
        [Request(1, step, 64, True) for step in range(3)],
        ["augment.extra=[{type: mixup, probability: 0.5}]"],
    )
    on_demand = batches_of(few_shapes, mixup, budget=0)
    loaded = list(
        islice(
            load(batches_of(few_shapes, mixup, shared=True).__getitem__, requests, 2, multiprocessing_context=start), 3
        )
    )
    assert on_demand.store.pixels is None and all(same(batch, on_demand[request]) for request, batch in loaded)


def test_processes_share_out_one_global_batch(few_shapes):
    request = Request(0, 1, 64, True)
    assert torch.equal(
        batches_of(few_shapes, rank=1, world=2)[request].images, batches_of(few_shapes)[request].images[1::2]
    )


def test_mixup_keeps_both_samples_boxes(few_shapes):
    request, always = Request(0, 0, 64, True), ["augment.extra=[{type: mixup, probability: 1}]"]
    (plain, few), (mixed, more) = (batches_of(few_shapes, own).samples(request) for own in ([], always))
    assert not torch.equal(plain, mixed) and sum(len(own.boxes) for own in more) > sum(len(own.boxes) for own in few)
    assert all((b.boxes[: len(a.boxes)] == a.boxes).all() for a, b in zip(few, more, strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("mosaic", [True, False])
@pytest.mark.parametrize("overrides", [NO_COLOUR, [], ["augment.degrees=30", "augment.flip_vertical=0.5"]])
def test_the_device_painter_gives_the_same_pixels(few_shapes, overrides, mosaic, device):
    source, request = batches_of(few_shapes, overrides, batch=8), Request(0, 0, 96, mosaic)
    painter = DevicePainter(source.store, torch.device(device))
    ours, theirs = painter(*plan_batch(source, request), 96), source[request]
    difference = (ours.images.cpu().int() - theirs.images.int()).abs()
    assert all(map(torch.equal, ours.targets, theirs.targets))
    assert difference.float().mean() < (0.3 if overrides is NO_COLOUR else 1.5)
    assert (difference > 8).float().mean() < (0.025 if "augment.degrees=30" in overrides else 0.001)  # turned edges


def test_a_workers_own_error_is_not_taken_for_its_death(tmp_path):
    with pytest.raises(FileNotFoundError, match="backgrounds"):
        next(load(open, [tmp_path / "backgrounds.txt"], 1))


def test_a_box_needs_more_than_a_tenth_of_its_area_in_view():
    planner = Planner(split_of([[Box("a", 0, 0, 100, 100)]]), np.array([[640, 480]]), load_config().augment)
    moved = (np.array([[[1.0, 0, shift], [0, 1, 0]]]) for shift in (-89.5, -90.5))
    assert [len(planner._surviving_labels(np.array([0]), matrix, 320).boxes) for matrix in moved] == [1, 0]


def test_a_mosaic_holds_its_image_and_its_centre_and_colours_span_their_ranges():
    planner = Planner(split_of([[]] * 99), np.array([[64, 48]] * 99), load_config([], STILL[:3]).augment)
    plans = [planner.plan(7, np.arange(99), 64, True, np.random.default_rng(seed)) for seed in range(500)]
    assert all(7 in plan.images for plan in plans)
    centres, gains = np.array([plan.matrices[3, :, 2] for plan in plans]), np.array([plan.gains for plan in plans])
    np.testing.assert_allclose([centres.min(0), centres.max(0)], [[0, 0], [64, 64]], atol=1)
    np.testing.assert_allclose([gains.min(0), gains.max(0)], [[-0.015, 0.3, 0.6], [0.015, 1.7, 1.4]], rtol=0.05)


@pytest.fixture(scope="module")
def many_pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for index in range(200):
        put(folder / f"{index}.png", picture(index, 16, 8 + index % 9))
        put(folder / f"{index}.xml", voc_xml([("a", 1, 1, 7, 7)], None))
    return folder


@pytest.mark.parametrize("world", [1, 2, 4])
def test_without_the_store_an_image_is_decoded_about_once_an_epoch(many_pictures, monkeypatch, world):
    overrides = ["augment.mosaic_pool=32", "augment.extra=[{type: mixup, probability: 0.5}]"]
    source, stored = (batches_of(many_pictures, overrides, own, 8, rank=world - 1, world=world) for own in (0, np.inf))
    source.store.keep_recent(72 // world, np.inf, shared=False)
    decoded, decode = [], source.store._decode
    monkeypatch.setattr(source.store, "_decode", lambda index: decoded.append(index) or decode(index))
    for request in (Request(epoch, step, 64, True) for epoch in range(2) for step in range(source.steps)):
        assert same(source[request], stored[request])
    assert 0.8 <= len(decoded) / (2 * 200 / world) <= 1


def test_partners_are_many_and_every_image_is_one(many_pictures):
    source = batches_of(many_pictures, ["augment.mosaic_pool=64"], batch=8)
    draws = [draw for epoch in range(6) for step in range(25) for draw in source.draws(Request(epoch, step, 64, True))]
    uses = np.bincount(np.concatenate([draw.plan.images for draw in draws]))
    assert len(uses) == 200 and uses.min() > 6 and uses.max() < 45
    assert len({other for draw in draws if 0 in draw.plan.images for other in draw.plan.images}) > 15


@pytest.mark.parametrize("slots", [2, 200])
def test_workers_share_the_recent_images_and_a_small_ring_changes_nothing(many_pictures, slots):
    source, stored = (batches_of(many_pictures, ["augment.mosaic_pool=32"], own, 8) for own in (0, np.inf))
    source.store.keep_recent(slots, np.inf, shared=True)
    loaded = load(source.__getitem__, [Request(0, step, 64, True) for step in range(25)], 2)
    assert all(same(batch, stored[request]) for request, batch in loaded)
    assert slots == 2 or source.store.recent.tickets[-1] == 200
