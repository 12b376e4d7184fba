"""The assigner and the loss, against a loop over boxes written from the description."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import complete_box_iou_loss

from detector.boxes import anchor_points
from detector.config import load_config
from detector.loss import Criterion, assigner, pack_targets
from detector.model.heads import decode_distributions
from detector.registry import PIECES
from detector.structures import Labels, Predictions, Targets

SIZE, STRIDES = (96, 128), [8, 16, 32]


def predictions_for(batch):
    points, strides = anchor_points([torch.zeros(1, 1, SIZE[0] // s, SIZE[1] // s) for s in STRIDES], STRIDES)
    box_logits = 2 * torch.randn(batch, len(points), 4, 16) - 0.8 * torch.arange(16)
    return Predictions(
        box_logits.requires_grad_(), torch.randn(batch, len(points), 3).requires_grad_(), points, strides
    )


def terms_of(predictions, targets, names=(), overrides=()):
    criterion = Criterion(load_config(names, overrides).loss, "distribution", {})
    return criterion(predictions, targets, torch.zeros(1, 3, *SIZE), {})


def labels_of(boxes, classes=None, ignore=None):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Labels(boxes, np.array(classes or [0] * len(boxes), int), np.array(ignore or [False] * len(boxes), bool))


def random_labels(rng, count):
    corners = rng.integers(0, 22, (count, 2)) * 4  # some edges lie exactly on anchor points
    boxes = np.minimum(np.c_[corners, corners + rng.choice([3, 10, 24, 50, 120], (count, 2))], [128, 96, 128, 96])
    return labels_of(boxes, rng.integers(3, size=count).tolist(), (rng.random(count) < 0.15).tolist())


def naive_terms(predictions, labels):
    box_logits, class_logits, points, strides = predictions
    distances = (box_logits.softmax(3) * torch.arange(16)).sum(3) * strides
    boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], 2)
    target, counted, box_sum, dfl_sum = torch.zeros_like(class_logits), torch.ones(class_logits.shape[:2]), 0, 0
    for image, own in enumerate(labels):
        claims = {}
        for index, (box, name, ignore) in enumerate(zip(torch.tensor(own.boxes), own.classes, own.ignore, strict=True)):
            inside = ((points > box[:2]) & (points < box[2:])).all(1)
            if ignore:
                counted[image, inside] = 0
                continue
            overlap = (1 - complete_box_iou_loss(boxes[image], box.expand(len(points), 4))).clamp(min=0).detach()
            metric = class_logits[image, :, name].detach().sigmoid() ** 0.5 * overlap**6 * inside
            for point in metric.topk(10).indices.tolist():
                if metric[point] > 0 and overlap[point] > claims.get(point, (-1,))[0]:
                    claims[point] = overlap[point], metric[point], index
        for point, (_, metric, index) in claims.items():
            mates, box = [claim for claim in claims.values() if claim[2] == index], torch.tensor(own.boxes[index])
            score = metric / max(claim[1] for claim in mates) * max(claim[0] for claim in mates)
            target[image, point, own.classes[index]], counted[image, point] = score, 1
            box_sum += score * complete_box_iou_loss(boxes[image, point], box)
            sides = (torch.cat([points[point] - box[:2], box[2:] - points[point]]) / strides[point]).clamp(max=14.99)
            two_bins = (1 - (sides[:, None] - torch.arange(16)).abs()).clamp(min=0)
            dfl_sum += score * F.cross_entropy(box_logits[image, point], two_bins)
    class_sum = (F.binary_cross_entropy_with_logits(class_logits, target, reduction="none").sum(2) * counted).sum()
    return torch.stack([7.5 * box_sum, 0.5 * class_sum, 1.5 * dfl_sum]) / max(target.sum(), 1)


@pytest.mark.parametrize("seed", range(6))
def test_terms_and_gradients_equal_a_naive_loop(seed, monkeypatch):
    monkeypatch.setattr(assigner, "ROWS_AT_ONCE", 16 if seed % 2 else 1 << 14)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    labels, predictions = [random_labels(rng, count) for count in (12, 0, 30 + seed)], predictions_for(3)
    terms = terms_of(predictions, pack_targets(labels, SIZE, STRIDES, False), ["stock"])
    ours = torch.stack([terms["box"], terms["class"], terms["dfl"]])
    theirs = naive_terms(predictions, labels)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(own.sum(), predictions[:2]) for own in (ours, theirs)), rtol=1e-3, atol=1e-5
    )


def assign(predictions, labels, tiny_boxes=True):
    with torch.no_grad():
        targets = pack_targets([labels], SIZE, STRIDES, tiny_boxes)
        return assigner.TaskAlignedAssigner()(decode_distributions(predictions)[0], predictions.class_logits, targets)


def test_a_tiny_box_takes_its_nearest_point_even_from_a_larger_box():
    predictions, labels = predictions_for(1), labels_of([[16, 32, 32, 48], [21, 41, 23, 43]])
    points, scores = assign(predictions, labels)
    assert predictions.points[points[1][scores[1] > 0]].tolist() == [[20, 44]]
    assert scores[1].max() >= assigner.TINY_OVERLAP_FLOOR - 1e-6
    assert not assign(predictions, labels, tiny_boxes=False).scores[1].any()


def test_a_point_that_two_equal_boxes_claim_goes_to_the_first():
    scores = assign(predictions_for(1), labels_of([[10, 10, 60, 60]] * 2)).scores
    assert (scores[0] > 0).sum() == 10 and not scores[1:].any()


def test_a_batch_with_no_boxes_trains():
    predictions = predictions_for(2)
    terms = terms_of(predictions, pack_targets([labels_of([])] * 2, SIZE, STRIDES, True), ["stock"]).values()
    sum(terms).backward()
    assert [term.item() for term in terms] == pytest.approx(
        [0, 0.5 * F.softplus(predictions.class_logits).sum().item(), 0]
    )
    assert (predictions.class_logits.grad > 0).all() and not predictions.box_logits.grad.any()


def test_the_loss_is_float32_under_mixed_precision():
    predictions = predictions_for(1)
    halved = Predictions(predictions.box_logits.bfloat16(), predictions.class_logits.bfloat16(), *predictions[2:])
    targets = pack_targets([labels_of([[5, 5, 70, 60]])], SIZE, STRIDES, True)
    with torch.autocast("cpu"):
        mixed = terms_of(halved, targets)
    assert mixed == terms_of(Predictions(*(own.float() for own in halved)), targets)


def test_cost_follows_the_boxes_and_shapes_are_few():
    rng = np.random.default_rng(0)
    crowded = random_labels(rng, 200)
    alone, padded = (pack_targets([crowded, *[labels_of([])] * n], SIZE, STRIDES, True) for n in (0, 63))
    assert alone.candidates.shape == padded.candidates.shape
    batches = ([random_labels(rng, rng.integers(30)) for _ in range(16)] for _ in range(100))
    assert len({tuple(own.shape for own in pack_targets(batch, SIZE, STRIDES, True)) for batch in batches}) <= 4


@pytest.mark.parametrize(("box", "point"), [([0, 0, 1, 1], 0), ([128, 96, 128, 96], 12 * 16 - 1)])
def test_tiny_boxes_at_the_corners_and_their_target_score(box, point):
    points, scores = assign(predictions_for(1), labels_of([box]))
    assert points[scores > 0].tolist() == [point]
    assert scores.max() == pytest.approx(0.1)


def test_padding_claims_no_point():
    predictions = predictions_for(1)
    points, scores = assign(
        predictions._replace(box_logits=-torch.arange(16.0).expand(1, 252, 4, 16)),
        labels_of([[21, 41, 23, 43], [0, 0, 8, 8]]),
    )
    assert points[1][scores[1] > 0].tolist() == [0]


@pytest.mark.parametrize("seed", range(4))
def test_candidates_are_the_points_inside_or_else_the_nearest(seed):
    rng, points = np.random.default_rng(seed), predictions_for(1).points.numpy()
    corners = rng.uniform(-20, 130, (200, 2))  # some boxes reach beyond the image
    labels = labels_of(np.c_[corners, corners + rng.choice([0.5, 3, 9, 40], (200, 2))])
    targets = pack_targets([labels], SIZE, STRIDES, True)
    for index, box in enumerate(labels.boxes):
        within = (points > box[:2]) & (points < box[2:])
        assert targets.tiny[index] == (not within.all(1).any())
        if targets.tiny[index]:
            within, distance = within[:192], np.abs(points[:192] - (box[:2] + box[2:]) / 2)  # the finest level's
            within = np.where(within.any(0), within, distance == distance.min(0))
        listed = targets.candidates[targets.row_box == index]
        assert listed[listed >= 0].tolist() == np.flatnonzero(within.all(1)).tolist()


def test_the_assigners_own_defaults_are_the_recipes():
    made = assigner.TaskAlignedAssigner()
    assert {
        "type": "task_aligned",
        "top_k": made.top_k,
        "alpha": made.alpha,
        "beta": made.beta,
    } == load_config().loss.assigner


def test_an_extra_term_is_float32_and_neither_weighted_nor_divided(monkeypatch):
    monkeypatch.setitem(PIECES["loss_term"], "mine", lambda: lambda *_: torch.full((1, 1), 1.001) @ torch.ones(1, 1))
    targets = pack_targets([labels_of([[5, 5, 70, 60]])], SIZE, STRIDES, True)
    with torch.autocast("cpu"):
        terms = terms_of(predictions_for(1), targets, overrides=["loss.extra=[mine]"])
    assert terms["mine"].item() == pytest.approx(1.001)


def test_one_point_for_each_box_in_a_batch_of_more_images_than_points():
    predictions = predictions_for(260)
    targets = pack_targets([labels_of([[10, 10, 60, 60]])] * 260, SIZE, STRIDES, True)
    points, scores = assigner.TaskAlignedAssigner(top_k=1)(
        decode_distributions(predictions)[0], predictions.class_logits, targets
    )
    assert (points[scores > 0] // 252).tolist() == list(range(260))


def test_the_worked_example_of_packing(monkeypatch):
    monkeypatch.setattr("detector.loss.targets.ROW_WIDTH", 4)
    targets = pack_targets([labels_of([[0, 0, 24, 16], [21, 21, 23, 23]])], (32, 32), [8], True)
    assert targets.candidates[:3].tolist() == [[0, 1, 2, 4], [5, 6, -1, -1], [10, -1, -1, -1]]
    assert targets.row_box[:3].tolist() == [0, 0, 1] and targets.first_row[:2].tolist() == [0, 2]
    assert targets.tiny[:2].tolist() == [False, True]


def test_the_worked_example_of_assigning(monkeypatch):
    # Each predicted box holds its point's number, and each true box its own, so the overlaps can be looked up.
    overlaps = torch.tensor([[0.6, 0], [0.5, 0.8], [0.5, 0], [0, 0.4]])
    scores = torch.tensor([[0.5, 0.1], [0.4, 0.5], [0.2, 0.1], [0.1, 0.5]])
    monkeypatch.setitem(PIECES["overlap"], "ciou", lambda: lambda a, b: overlaps[a[..., 0].long(), b[..., 0].long()])
    both, numbered = torch.arange(2), torch.arange(4.0)[:, None].expand(4, 4)
    candidates = torch.tensor([[0, 1, 2], [1, 3, -1]])
    targets = Targets(numbered[:2], both, torch.zeros(2, dtype=bool), both, candidates, both, None)
    points, given = assigner.TaskAlignedAssigner(2, 1, 2)(numbered[None], scores.logit()[None], targets)
    by_point = torch.zeros(2, 4).scatter(1, points, given)
    torch.testing.assert_close(by_point, torch.tensor([[0.6, 0, 0, 0], [0, 0.8, 0, 0.2]]))


@pytest.mark.parametrize("needs_nms", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_only_boxes_with_few_coarser_points_have_those_of_p2(seed, needs_nms):
    strides, labels = [4, *STRIDES], random_labels(np.random.default_rng(seed), 20)
    points, of_point = anchor_points([torch.zeros(1, 1, SIZE[0] // s, SIZE[1] // s) for s in strides], strides)
    targets, is_p2 = pack_targets([labels], SIZE, strides, False, 20, needs_nms), of_point[:, 0] == 4
    expected, again = [], []
    for box in torch.tensor(labels.boxes[~labels.ignore]):
        inside = ((points > box[:2]) & (points < box[2:])).all(1)
        coarser = inside & ~is_p2
        if needs_nms and 0 < coarser.sum() < 20:
            again.append((box, inside & is_p2))
        expected.append((box, coarser if coarser.sum() >= (1 if needs_nms else 20) else inside))
    assert bool(again) == needs_nms
    for index, (box, own) in enumerate(expected + again):
        listed = targets.candidates[targets.row_box == index]
        assert sorted(listed[listed >= 0].tolist()) == own.nonzero()[:, 0].tolist()
        assert torch.equal(targets.boxes[index], box)
    without_p2 = (pack_targets([labels], SIZE, STRIDES, True, below) for below in (0, 20))
    torch.testing.assert_close(*without_p2)
