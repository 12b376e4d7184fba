"""Blocks against their equations, written out as loops."""

import itertools

import torch
import torch.nn.functional as F

from detector.blocks import CBAM, LAWDS, SPPF
from detector.blocks.aspp import ASPP
from detector.blocks.coordinate import CoordinateAttention
from detector.blocks.dysample import DySample
from detector.blocks.eca import ECA
from detector.blocks.joins import WeightedSum
from detector.blocks.psa import SelfAttention
from detector.blocks.se import SE


@torch.no_grad()
def test_lawds_weighs_each_cells_own_window():
    block, x = LAWDS(32).eval(), torch.randn(2, 32, 6, 8)
    logits, values, y = block.weights(F.avg_pool2d(x, 3, 1, 1)), block.values(x), block(x)
    for channel, row, column in itertools.product(range(32), range(3), range(4)):
        weights = logits[:, channel, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2].flatten(1).softmax(1)
        expected = (weights * values[:, 4 * channel : 4 * channel + 4, row, column]).sum(1)
        torch.testing.assert_close(y[:, channel, row, column], expected)


@torch.no_grad()
def test_lawds_is_shift_equivariant():
    block, x = LAWDS(16).eval(), torch.randn(1, 16, 16, 16)
    torch.testing.assert_close(block(x.roll(2, 3))[..., 3:7], block(x)[..., 2:6])


@torch.no_grad()
def test_cbam():
    block, x = CBAM(32), torch.randn(32, 5, 6)
    w0, w1 = block.mlp[0].weight, block.mlp[2].weight
    refined = x * torch.sigmoid(sum(w1 @ F.relu(w0 @ own) for own in (x.mean((1, 2)), x.amax((1, 2)))))[:, None, None]
    gate = F.conv2d(torch.stack([refined.mean(0), refined.amax(0)]), block.spatial.weight, padding=3).sigmoid()
    for training in (True, False):
        torch.testing.assert_close(block.train(training)(x[None])[0], refined * gate)


@torch.no_grad()
def test_sppf_equals_pools_of_5_9_and_13():
    block, x = SPPF(8).eval(), torch.randn(1, 8, 16, 16)
    pools = [F.max_pool2d(block.reduce(x), size, 1, size // 2) for size in (1, 5, 9, 13)]
    torch.testing.assert_close(block(x), block.merge(torch.cat(pools, 1)))


@torch.no_grad()
def test_squeeze_and_excitation():
    block, x = SE(32, 4), torch.randn(32, 5, 6)
    hidden = (block.squeeze.weight @ x.flatten(1).mean(1) + block.squeeze.bias).clamp(min=0)
    gates = torch.sigmoid(block.excite.weight @ hidden + block.excite.bias)
    torch.testing.assert_close(block(x[None])[0], torch.stack([gate * own for gate, own in zip(gates, x, strict=True)]))


@torch.no_grad()
def test_eca_gates_each_channel_by_its_neighbours():
    assert [ECA(width).across.kernel_size[0] for width in (64, 128, 256, 512)] == [3, 5, 5, 5]
    block, x = ECA(64), torch.randn(64, 3, 4)
    means = [0, *x.mean((1, 2)), 0]
    for channel in range(64):
        logit = sum(weight * means[channel + tap] for tap, weight in enumerate(block.across.weight.flatten()))
        torch.testing.assert_close(block(x[None])[0, channel], x[channel] * logit.sigmoid())


@torch.no_grad()
def test_coordinate_attention_gates_by_row_and_by_column():
    block, x = CoordinateAttention(16).eval(), torch.randn(1, 16, 3, 4)
    for row, column in itertools.product(range(3), range(4)):
        by_row = block.rows(block.shared(x[:, :, row].mean(2)[..., None, None])).sigmoid()
        by_column = block.columns(block.shared(x[:, :, :, column].mean(2)[..., None, None])).sigmoid()
        torch.testing.assert_close(block(x)[0, :, row, column], x[0, :, row, column] * (by_row * by_column).flatten())


@torch.no_grad()
def test_dysample_starts_bilinear_and_moves_each_group_by_its_own_offset():
    block, x = DySample(4, groups=2), torch.randn(2, 4, 5, 7)
    plain = F.interpolate(x, scale_factor=2, mode="bilinear")
    torch.testing.assert_close(block(x), plain)
    block.offsets.bias[:4] = 4  # The first group samples one cell to the right.
    block.offsets.bias[12:] = 4  # The second samples one cell down.
    torch.testing.assert_close(block(x)[:, :2, :, :-2], plain[:, :2, :, 2:])
    torch.testing.assert_close(block(x)[:, 2:, :-2], plain[:, 2:, 2:])


@torch.no_grad()
def test_the_weighted_sum_by_hand():
    block, x, lateral = WeightedSum(2, 2), torch.full((1, 2, 1, 1), 8.0), torch.full((1, 2, 1, 1), 4.0)
    for weights, expected in (([3, 1], 7), ([-1, 2], 4)):
        block.weights[:] = torch.tensor(weights)
        torch.testing.assert_close(block(x, lateral), torch.full_like(x, expected), atol=1e-3, rtol=0)


@torch.no_grad()
def test_aspp_sees_as_far_as_its_rates():
    block = ASPP(8, rates=[3]).eval()
    torch.nn.init.zeros_(block.whole[0].weight)
    blank, spike = torch.zeros(1, 8, 9, 9), torch.zeros(1, 8, 9, 9)
    spike[0, :, 4, 4] = 1
    reached = ((block(spike) - block(blank)).abs().sum(1)[0] > 1e-6).nonzero().tolist()
    assert reached == [[row, column] for row in (1, 4, 7) for column in (1, 4, 7)]


@torch.no_grad()
def test_self_attention_equals_pytorchs():
    block, x = SelfAttention(128).eval(), torch.randn(2, 128, 3, 5)
    heads = [own.flatten(2).mT.split([32, 32, 64], 2) for own in block.qkv(x).chunk(2, 1)]
    attended = torch.cat([F.scaled_dot_product_attention(*own) for own in heads], 2).mT.reshape(x.shape)
    values = torch.cat([own[2] for own in heads], 2).mT.reshape(x.shape)
    torch.testing.assert_close(block(x), block.project(attended + block.position(values)))
