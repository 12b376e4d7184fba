"""The class losses, the overlaps and YOLO26's terms."""

import math

import numpy as np
import pytest
import torch

from detector import UserError, registry
from detector.config import load_config
from detector.loss import pack_targets
from detector.loss.branch import one_process_normaliser
from detector.loss.classes import ClassTerm, weights_in_order
from detector.loss.dual import DistanceLoss, DualLoss
from detector.structures import Assignment, Batch, Predictions, TwoBranches
from tests.loss.test_criterion import SIZE, STRIDES, labels_of, predictions_for, random_labels, terms_of


def cross_entropy(p, t):
    return -(t * math.log(p) + (1 - t) * math.log(1 - p))


def varifocal(p, t):
    return t * cross_entropy(p, t) if t else -0.75 * p**2 * math.log(1 - p)


@pytest.mark.parametrize(("name", "formula"), [("bce", cross_entropy), ("varifocal", varifocal)])
@pytest.mark.parametrize("weights", [{}, {"b": 3}])
def test_the_class_term_against_a_loop(name, formula, weights):
    config = load_config([], [f"loss.classes={name}"]).loss
    config.weight_by_class = weights_in_order(weights, "abc")
    labels = labels_of([[0, 0, 16, 8], [0, 0, 32, 16]], [1, 0], [False, True])
    targets, logits = pack_targets([labels], (32, 32), [8], True), torch.randn(1, 16, 3)
    points, scores = torch.zeros(32, 2, dtype=int), torch.zeros(32, 2)
    points[0, 1], scores[0] = 1, torch.tensor([0.8, 0.3])
    expected = sum(
        weights.get("abc"[label], 1)
        * formula(float(logits[0, point, label].sigmoid()), {(0, 1): 0.8, (1, 1): 0.3}.get((point, label), 0))
        for point in (0, 1, *range(8, 16))  # The others lie in the ignored region.
        for label in range(3)
    )
    assert float(ClassTerm(config)(logits, targets, Assignment(points, scores))) == pytest.approx(expected, rel=1e-5)


def test_a_weight_for_no_class_is_refused():
    with pytest.raises(UserError, match="Did you mean 'circle'"):
        weights_in_order({"circel": 2}, ["circle"])


def test_nwd_by_hand_for_a_tiny_box_and_ciou_for_a_large_one():
    predicted = torch.tensor([[3.0, 0, 11, 12], [0, 0, 100, 50]])  # The first is 3 and 4 away, and 8 px taller.
    true = torch.tensor([[0.0, 0, 8, 4], [0, 0, 100, 50]])
    expected = torch.tensor([math.exp(-math.sqrt(3**2 + 4**2 + 4**2) / 12.8), 1])
    torch.testing.assert_close(registry.build("overlap", "nwd", "")(predicted, true), expected)
    torch.testing.assert_close(registry.build("iou", "nwd", "")(predicted, true, (64, 64)), 1 - expected)


@pytest.mark.parametrize("overlap", list(registry.PIECES["overlap"]))
@pytest.mark.parametrize("classes", list(registry.PIECES["class_loss"]))
def test_every_combination_has_finite_gradients(overlap, classes):
    predictions, rng = predictions_for(2), np.random.default_rng(0)
    targets = pack_targets([random_labels(rng, 8), labels_of([])], SIZE, STRIDES, True)
    overrides = [f"loss.assigner.overlap={overlap}", f"loss.classes={classes}", "loss.iou=nwd"]
    sum(terms_of(predictions, targets, overrides=overrides).values()).backward()
    assert all(own.grad.isfinite().all() and own.grad.any() for own in predictions[:2])


def test_the_l1_term_by_hand():
    loss = DistanceLoss(load_config().loss, one_process_normaliser)
    predicted, true = torch.tensor([[[1.0, 1, 1, 1]]]), torch.tensor([[[2.0, 1, 2, 4]]])
    terms = loss.distance_terms(predicted[..., None], true, torch.tensor([[0.5]]))
    assert float(terms["l1"]) == pytest.approx(1.5 * 0.5 * (1 / 4 + 0 + 1 / 4 + 3 / 5))


def test_the_second_branch_learns_each_box_at_its_best_point_alone():
    like = predictions_for(1)
    branch = Predictions(1 + torch.rand(1, len(like.points), 4, 1), like.class_logits, like.points, like.strides)
    targets = pack_targets([labels_of([[8, 8, 40, 40], [70, 40, 110, 80]])], SIZE, STRIDES, True)
    loss, twin = (
        DualLoss(load_config().loss, one_process_normaliser),
        branch._replace(box_logits=branch.box_logits.clone()),
    )
    twin.box_logits.requires_grad_()
    terms, many = loss(TwoBranches(branch, twin), targets, SIZE)
    terms["one_box"].backward()
    best = [int(many.points[box, many.scores[box].argmax()]) for box in range(2)]
    assert twin.box_logits.grad[0].flatten(1).any(1).nonzero().flatten().tolist() == sorted(best)
    assert (many.scores[:2] > 0).sum() > 10


@pytest.mark.parametrize("seed", range(3))
def test_a_part_of_a_batch_has_the_loss_of_those_images_alone(seed):
    rng, predictions = np.random.default_rng(seed), predictions_for(4)
    labels = [random_labels(rng, 6) for _ in range(4)]
    part = Batch(torch.zeros(4), pack_targets(labels, SIZE, STRIDES, True)).part(slice(1, 3))
    own = predictions._replace(box_logits=predictions.box_logits[1:3], class_logits=predictions.class_logits[1:3])
    torch.testing.assert_close(
        terms_of(own, part.targets), terms_of(own, pack_targets(labels[1:3], SIZE, STRIDES, True))
    )
