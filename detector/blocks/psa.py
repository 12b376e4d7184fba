"""Partial self-attention (YOLOv10, Wang et al. 2024), as YOLO11 and YOLO26 have it."""

import torch
from torch import Tensor, nn

from detector.blocks.conv import Conv, linear_conv
from detector.registry import register

_HEAD_WIDTH = 64


class SelfAttention(nn.Module):
    """softmax(QKᵀ / √d) V over all N cells of a map. A depthwise convolution of V is added, and tells the position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = max(channels // _HEAD_WIDTH, 1)
        while channels % self.heads:
            self.heads -= 1
        self.value_width = channels // self.heads
        self.key_width = max(self.value_width // 2, 1)  # d
        self.qkv = linear_conv(channels, self.heads * (2 * self.key_width + self.value_width))
        self.position = linear_conv(channels, channels, 3, groups=channels)
        self.project = linear_conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        by_head = self.qkv(x).flatten(2).unflatten(1, (self.heads, -1))  # (B, heads, 2d + value width, N)
        queries, keys, values = by_head.split([self.key_width, self.key_width, self.value_width], 2)
        weights = (queries.mT @ keys * self.key_width**-0.5).softmax(-1)  # (B, heads, N, N)
        attended = (values @ weights.mT).reshape(x.shape)
        return self.project(attended + self.position(values.reshape(x.shape)))


class PSABlock(nn.Module):
    """Attention and then two 1×1 convolutions, each with its input added back."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = SelfAttention(channels)
        self.feed_forward = nn.Sequential(Conv(channels, 2 * channels), linear_conv(2 * channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


@register("attention", "c2psa", replaceable=True)
class C2PSA(nn.Module):
    """Self-attention on half of the channels. Its cost grows with the square of the map's area, so it belongs at P5."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        half = channels // 2
        self.split = Conv(channels, 2 * half)
        self.blocks = nn.Sequential(*(PSABlock(half) for _ in range(depth)))
        self.merge = Conv(2 * half, channels)

    def forward(self, x: Tensor) -> Tensor:
        kept, attending = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([kept, self.blocks(attending)], 1))
