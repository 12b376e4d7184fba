import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import deform_conv2d as oracle

from detector.blocks.deformable import DeformableConv, deform_conv2d


@pytest.mark.parametrize(("batch", "height", "width", "reach"), [(1, 5, 7, 1), (3, 6, 4, 8), (5, 1, 2, 2)])
def test_values_and_gradients_match_torchvision(batch, height, width, reach):
    shapes = [(batch, 4, height, width), (batch, 18, height, width), (batch, 9, height, width), (6, 4, 3, 3), (6,)]
    inputs = x, offsets, masks, weight, bias = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
    ours = deform_conv2d(x, offsets * reach, masks, weight, bias)
    theirs = oracle(x, offsets * reach, weight, bias, padding=1, mask=masks)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(theirs, inputs, upstream)
    )


def test_it_starts_as_a_plain_convolution_with_half_open_masks():
    layer, x = DeformableConv(4, 6), torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(layer.convolve(x), F.conv2d(x / 2, layer.conv.weight, layer.conv.bias, padding=1))


def test_positions_stay_exact_under_mixed_precision():
    x, weight = torch.randn(1, 2, 2, 600).bfloat16(), torch.randn(2, 2, 3, 3)
    offsets, masks = torch.full((1, 18, 2, 600), 0.25).bfloat16(), torch.ones(1, 9, 2, 600).bfloat16()
    with torch.autocast("cpu"):
        mixed = deform_conv2d(x, offsets, masks, weight, None)
    exact = oracle(x.float(), offsets.float(), weight, padding=1, mask=masks.float())
    torch.testing.assert_close(mixed.float(), exact, atol=0.1, rtol=0.02)


def test_nan_offsets_do_not_crash():
    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    y = deform_conv2d(x, torch.full((1, 18, 4, 4), torch.nan), torch.ones(1, 9, 4, 4), torch.randn(2, 2, 3, 3), None)
    y.sum().backward()
    assert x.grad.shape == x.shape
