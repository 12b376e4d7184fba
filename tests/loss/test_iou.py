import math

import pytest
import torch
from torchvision import ops

from detector import registry
from detector.loss.dfl import distribution_focal_loss

TRUE, PREDICTED = torch.tensor([100.0, 100, 200, 180]), torch.tensor([120.0, 110, 230, 200])
IOU = 5600 / 12300  # they share 80 × 70, and their hull is 130 × 100
CENTRES = (25**2 + 15**2) / (130**2 + 100**2)
ASPECT = 4 / math.pi**2 * (math.atan(100 / 80) - math.atan(110 / 90)) ** 2
WORKED = {
    "iou": 1 - 0.455285,
    "giou": 1 - IOU + (13000 - 12300) / 13000,
    "diou": 1 - IOU + CENTRES,
    "ciou": 1 - IOU + CENTRES + ASPECT**2 / (1 - IOU + ASPECT),
    "mpdiou": 0.546913,
    "inner_iou": 1 - 0.326377,
    "wise_iou": math.exp(CENTRES) * (1 - IOU),
    "wimiou": 0.677307,
}


def loss(name):
    return registry.build("iou", name, "loss.iou")


@pytest.mark.parametrize("name", WORKED)
def test_worked_values(name):
    assert loss(name)(PREDICTED, TRUE, (640, 640)).item() == pytest.approx(WORKED[name], abs=1e-6)
    assert loss(name)(TRUE, TRUE, (640, 640)).item() == pytest.approx(0, abs=1e-6)


def test_corner_distances_are_measured_against_both_sides_of_the_input():
    assert loss("mpdiou")(PREDICTED, TRUE, (300, 400)).item() == pytest.approx(1 - IOU + 1800 / 500**2)


def test_wise_iou_does_not_reward_a_larger_hull():
    predicted = PREDICTED.double().requires_grad_()
    offset = (predicted[:2] + predicted[2:] - TRUE[:2] - TRUE[2:]) / 2
    by_hand = torch.exp(offset.square().sum() / 26900) * loss("iou")(predicted, TRUE, None)
    torch.testing.assert_close(
        *(torch.autograd.grad(own, predicted) for own in (by_hand, loss("wise_iou")(predicted, TRUE, None)))
    )


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("giou", ops.generalized_box_iou_loss), ("diou", ops.distance_box_iou_loss), ("ciou", ops.complete_box_iou_loss)],
)
def test_values_and_gradients_match_torchvision(name, oracle):
    corners = torch.rand(2, 200, 2, dtype=torch.float64) * 50
    a, b = torch.cat([corners, corners + 1 + torch.rand_like(corners) * 40], 2).requires_grad_()
    ours, theirs = loss(name)(a, b, (64, 64)), oracle(a, b)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(own.sum(), a) for own in (ours, theirs)), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", WORKED)
def test_degenerate_boxes_give_finite_losses_and_gradients(name):
    boxes = torch.tensor(
        [[0.0, 0, 0, 0], [5, 5, 5, 5], [5, 5, 5, 9], [5, 5, 9, 5], [1, 1, 8, 8], [-480, -480, 480, 480]]
    )
    predicted = boxes.repeat_interleave(6, 0).requires_grad_()
    value = loss(name)(predicted, boxes.repeat(6, 1), (32, 32))
    value.sum().backward()
    assert value.isfinite().all() and predicted.grad.isfinite().all()


def test_dfl_by_hand():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.15, 0.25]).log().expand(4, 5)
    sides = [
        0.75 * math.log(0.2) + 0.25 * math.log(0.3),
        math.log(0.3),
        math.log(0.1),
        0.01 * math.log(0.15) + 0.99 * math.log(0.25),
    ]
    assert distribution_focal_loss(logits, torch.tensor([1.25, 2, -1, 9])).item() == pytest.approx(-sum(sides) / 4)


def test_wimious_exponent_stops_at_2():
    d = 2 * (300**2 + 400**2) / (60**2 + 80**2)
    assert loss("wimiou")(TRUE + torch.tensor([300, 400] * 2), TRUE, (60, 80)).item() == pytest.approx(
        math.e**2 * (1 + d)
    )
