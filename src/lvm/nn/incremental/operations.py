"""The functions under the causal layers, on whole images. `caches` repeats them on a few positions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lvm._torch import channels_last
from lvm.nn.incremental.symbol import recordable


class Degrees(NamedTuple):
    """An order among the units at one position: an output sees the inputs of lower degree, or also of its own."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    strict: bool

    def mask(self) -> np.ndarray:
        """Return whether each output sees each input, shaped (outputs, inputs)."""
        return np.subtract.outer(self.outputs, self.inputs) >= int(self.strict)


class Window(NamedTuple):
    """Where a kernel lies, relative to the position that it computes."""

    top: int = 0
    """The offset of the kernel's first row, before dilation: 0 or less."""
    left: int = 0
    """The offset of its first column: 0 or less."""
    taps: tuple[tuple[int, int], ...] = ((0, 0),)
    """The (row, column) offsets whose weights are not masked."""
    dilation: int = 1
    stride: int = 1


@recordable
def masked_linear(x: Tensor, weight: Tensor, bias: Tensor | None, degrees: Degrees) -> Tensor:
    """Apply a weight that is already masked according to ``degrees``."""
    return F.linear(x, weight, bias)


@recordable
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, degrees: Degrees | None) -> Tensor:
    """Return out[i, j] = bias + Σ_taps weight[tap] · x[stride · (i, j) + dilation · tap], with zeros outside x."""
    x = channels_last(x)
    above, left = -window.top * window.dilation, -window.left * window.dilation
    below = (weight.shape[2] - 1) * window.dilation - above
    right = (weight.shape[3] - 1) * window.dilation - left
    if (above, left) == (below, right):
        return F.conv2d(x, weight, bias, window.stride, (above, left), window.dilation)
    if min(below, right) < 0:  # a kernel that ends before its own position, which would crop more than a tiny image has
        x = F.pad(x, (left, max(right, 0), above, max(below, 0)))
        above, left, below, right = 0, 0, min(below, 0), min(right, 0)
    return F.conv2d(F.pad(x, (left, right, above, below)), weight, bias, window.stride, 0, window.dilation)


@recordable
def causal_upsample(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, size: tuple[int, int]) -> Tensor:
    """Return `causal_conv` of the grid of this size that holds x at even rows and columns, and zeros elsewhere."""
    # MPS has read convolution weights as if they were contiguous.
    out = F.conv_transpose2d(x, weight.transpose(0, 1).flip(2, 3).contiguous(), bias, stride=2)
    right = weight.shape[3] - 1 + window.left
    return F.pad(out, (-right, size[1] + right - out.shape[3], 0, size[0] - out.shape[2]))


@recordable
def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Attend from each position to the earlier ones, and to one key and value of zeros that the first can use too."""
    q, k, v = (t.flatten(2).mT.contiguous().unflatten(2, (heads, -1)) for t in (query, key, value))
    k, v = (F.pad(t, (0, 0, 0, 0, 1, 0))[:, :-1] for t in (k, v))
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
    return out.transpose(1, 2).flatten(2).unflatten(1, query.shape[2:]).permute(0, 3, 1, 2)


@recordable
def along(features: Tensor, x: Tensor) -> Tensor:
    """Return a map of x's size unchanged. The sampler then computes what follows from it in pieces, to save memory."""
    return features


@recordable
def embed_levels(x: Tensor, table: Tensor) -> Tensor:
    """Look up each channel's level in its own part of a (channels, levels, size) table, and join the vectors."""
    channels, levels, _ = table.shape
    index = x.movedim(1, -1).long() + levels * torch.arange(channels, device=x.device)
    return F.embedding(index, table.flatten(0, 1)).flatten(-2).movedim(-1, 1)


@recordable
def gate(x: Tensor) -> Tensor:
    """Return tanh(a) · σ(b), for the two halves a and b of axis 1."""
    a, b = x.chunk(2, 1)
    if a.is_cpu:  # where tanh is slower on half of a channels-last map than on a dense copy
        a = a.clone()
    return a.tanh() * b.sigmoid()


@recordable
def concat_elu(x: Tensor) -> Tensor:
    """Return elu(x) and elu(−x), joined on axis 1."""
    return F.elu(torch.cat([x, -x], 1))
