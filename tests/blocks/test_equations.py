"""Blocks against their equations, written out as loops."""

import itertools

import torch
import torch.nn.functional as F

from detector.blocks import CBAM, LAWDS, SPPF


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
