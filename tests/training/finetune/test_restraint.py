import pytest
import torch
from torch import nn

from detector.schema import FinetuneConfig
from detector.training.finetune import recipe
from detector.training.finetune.restraint import plan_restraint, restrain


def small_model():
    """A carried kernel with rows of length 0.2, its batch norm, a fresh layer, and outputs of which the last is new."""
    model = nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 3, 1))
    with torch.no_grad():
        model[0].weight *= 0.2 / model[0].weight.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    return model


def restrained(model, optimizer, rate=0.1, keep_statistics=False, pull=0.0):
    rates = {name: rate for name in model.state_dict() if not name.startswith("2.")}
    settings = FinetuneConfig(rate, keep_statistics, memory=pull, classes={}, fit_steps=0)
    restrain(model, optimizer, plan_restraint(model, rates, {"3.weight": [2], "3.bias": [2]}, settings), pull)
    return optimizer


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_it_equals_an_optimiser_with_a_rate_for_each_tensor_and_row(kind):
    model = small_model()
    pieces = {"0.weight": 0.1 * 0.2 * 3**0.5, "1.weight": 0.1, "1.bias": 0.1, "2.weight": 1, "2.bias": 1}
    pieces = [(name, slice(None), share) for name, share in pieces.items()]
    pieces += [
        (name, rows, share) for name in ("3.weight", "3.bias") for rows, share in ((slice(2), 0.1), (slice(2, 3), 1))
    ]
    twins = [model.get_parameter(name).detach()[rows].clone() for name, rows, _ in pieces]
    theirs = kind([{"params": [twin], "lr": 0.05 * piece[2]} for twin, piece in zip(twins, pieces, strict=True)])
    ours = restrained(model, kind(model.parameters(), lr=0.05))
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        for twin, (name, rows, _) in zip(twins, pieces, strict=True):
            twin.grad = model.get_parameter(name).grad[rows].clone()
        ours.step()
        theirs.step()
    torch.testing.assert_close([model.get_parameter(name).detach()[rows] for name, rows, _ in pieces], twins)


def test_a_change_fades_back_to_the_start_as_fast_as_the_rate_allows():
    model = small_model()
    optimizer = restrained(model, torch.optim.SGD(model.parameters(), lr=2.0), pull=0.5)
    model[1].bias.grad = torch.ones(4)
    optimizer.step()
    torch.testing.assert_close(model[1].bias.detach(), torch.full([4], -0.1))  # 2 × 0.1, and half the way back
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    torch.testing.assert_close(model[1].bias.detach(), torch.full([4], -0.075))


@pytest.mark.parametrize("keep", [False, True])
def test_statistics_are_kept_when_asked(keep):
    model = small_model()
    restrained(model, torch.optim.SGD(model.parameters()), keep_statistics=keep)
    model(torch.rand(2, 2, 4, 4))
    assert bool(model[1].running_mean.any()) != keep


def test_a_gentle_rate_ends_the_mosaic_only_for_weights_that_already_detect():
    spans = [
        recipe.defaults(recipe.BACKBONE_RATE, 500, 1, detects)["schedule"]["mosaic_off"] for detects in (True, False)
    ]
    assert spans == ["100%", "20% or 10"]
