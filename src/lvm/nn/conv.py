"""Residual convolutional networks for signals, images and volumes of any size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lvm._torch import channels_last
from lvm.nn.inputs import Context, ContextShape, Shape, as_shape, check_input

_CONV: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED: dict[int, Any] = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


def halved(size: Sequence[int], times: int) -> tuple[int, ...]:
    """Return the sizes after this many downsamplings, each of which rounds up.

    Examples:
        >>> halved((28, 5), 2)
        (7, 2)
    """
    return tuple(-(-side // 2**times) for side in size)


class ResidualBlock(nn.Module):
    """x + conv1×1(silu(conv3×3(silu(x)))), which starts as the identity. ``axes`` is 1 for signals, 3 for volumes."""

    def __init__(self, channels: int, axes: int = 2) -> None:
        super().__init__()
        self.spatial, self.mix = _CONV[axes](channels, channels, 3, padding=1), _CONV[axes](channels, channels, 1)
        for parameter in self.mix.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(F.silu(self.spatial(F.silu(x))))


class _Stage(nn.Module):
    """A layer that changes the resolution, a bias from the context, residual blocks and an activation."""

    def __init__(self, entry: nn.Module, shape: Sequence[int], blocks: int, features: int) -> None:
        super().__init__()
        self.entry, self.shape = entry, tuple(shape)
        self.condition = nn.Linear(features, shape[0], bias=False) if features else None
        self.blocks = nn.Sequential(*(ResidualBlock(shape[0], len(shape) - 1) for _ in range(blocks)), nn.SiLU())

    def forward(self, x: Tensor, features: Tensor | None, kept: Sequence[slice]) -> Tensor:
        x = self.entry(x)[(..., *kept)]
        x = channels_last(x) if x.ndim == 4 else x
        if self.condition is not None and features is not None:
            x = x + self.condition(features.flatten(1))[(..., *[None] * len(kept))]
        return self.blocks(x)


def _he(layer: Any, fan_in: int) -> nn.Module:
    """Give a layer weights that keep the signal's size, where torch's default would shrink it at each stage."""
    nn.init.normal_(layer.weight, std=math.sqrt(2 / fan_in))
    return layer


def halving(old: Sequence[int], width: int) -> nn.Module:
    """Stride by 2, but by 1 along a side of 1. The result is the same, and torch's bf16 gradient is wrong with 2."""
    channels, *size = old
    return _he(_CONV[len(size)](channels, width, 3, [min(side, 2) for side in size], 1), 3 ** len(size) * channels)


def _shuffled(x: Tensor) -> Tensor:
    """Return ``pixel_shuffle(x, 2)`` for any number of axes."""
    axes = x.ndim - 2
    if axes == 2:
        return F.pixel_shuffle(x, 2)
    order = [axis for side in range(2, 2 + axes) for axis in (side + axes, side)]
    interleaved = x.unflatten(1, (-1, *[2] * axes)).permute(0, 1, *order)
    return interleaved.reshape(*interleaved.shape[:2], *(2 * side for side in x.shape[2:]))


def _as_grid_shape(shape: Shape) -> tuple[int, ...]:
    if not 2 <= len(as_shape(shape)) <= 4:
        raise ValueError(
            "Expected a shape (channels, length), (channels, height, width) or (channels, depth, height, width), got "
            f"{shape}. For vectors, use an MLP or MADE."
        )
    return as_shape(shape)


def _check_map(network: nn.Module, x: Tensor, shape: tuple[int, ...]) -> None:
    """Refuse anything but a batch with the channels and the number of axes of this shape."""
    if x.ndim != len(shape) + 1 or x.shape[1] != shape[0]:
        check_input(network, x, shape)


def _check_widths(channels: Sequence[int], least: int) -> None:
    if isinstance(channels, int) or len(channels) < least or min(channels, default=1) < 1:
        need = "at least one width" if least else "widths"
        raise ValueError(f"channels needs {need} in a sequence, and each must be at least 1, got {channels}.")


class ConvEncoder(nn.Module):
    """From an example to a vector or a smaller map, halving the size (rounded up) for each entry of ``channels``.

    Args:
        shape: the channels, then a signal's length, an image's (height, width) or a volume's (depth, height, width).
        outputs: the length of the vector, or with ``spatial`` the channels of the map.
        channels: the width at each resolution, finest first.
        blocks: residual blocks at each resolution.
        spatial: whether to keep the grid. `output_shape` gives the result's shape. Inputs may then have any size.
        context: the number of classes, or the shape of a context, which biases each resolution. See `Context`.

    Examples:
        >>> ConvEncoder((3, 48, 41), 8, spatial=True).output_shape
        (8, 12, 11)
        >>> ConvEncoder((2, 100), 8, spatial=True)(torch.zeros(5, 2, 1000)).shape
        torch.Size([5, 8, 250])
    """

    def __init__(
        self,
        shape: Shape,
        outputs: int,
        channels: Sequence[int] = (32, 64),
        *,
        blocks: int = 1,
        spatial: bool = False,
        context: ContextShape = None,
    ) -> None:
        super().__init__()
        self.input_shape = _as_grid_shape(shape)
        _check_widths(channels, least=0)
        self.context, self.takes_context = Context(context), context is not None
        shapes = [(width, *halved(self.input_shape[1:], i)) for i, width in enumerate([self.input_shape[0], *channels])]
        self.stages = nn.ModuleList(
            _Stage(halving(old, new[0]), new, blocks, self.context.features) for old, new in pairwise(shapes)
        )
        self.output_shape = (outputs, *shapes[-1][1:]) if spatial else (outputs,)
        width, *grid = shapes[-1]
        self.output = _CONV[len(grid)](width, outputs, 1) if spatial else nn.Linear(math.prod(shapes[-1]), outputs)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        spatial = len(self.output_shape) > 1
        (_check_map if spatial else check_input)(self, x, self.input_shape)
        x, features = x.to(self.output.weight.dtype), self.context(context, x.shape[0])
        for times, stage in enumerate(self.stages):  # an axis that was built without a stride may now be longer
            x = stage(x, features, [slice(None, None, 1 + (side == 1)) for side in halved(self.input_shape[1:], times)])
        return self.output(x if spatial else x.flatten(1))


class ConvDecoder(nn.Module):
    """From a vector or a map to an example: the mirror of the `ConvEncoder` with the same ``channels``.

    A map may have another grid than the one given here. Each side is then doubled once for each entry of ``channels``,
    unless the call states the ``size`` that the encoder saw, or is inside `output_size`.

    Args:
        inputs: the length of the vector, or the shape of the map, whose grid is that of the encoder's map.
        shape: the output's channels and one to three sides, such as ``likelihood.parameter_shape(data.shape)``.
        channels: the width at each resolution, finest first.
        blocks: residual blocks at each resolution.
        context: as for `ConvEncoder`.

    Examples:
        >>> decoder, z = ConvDecoder((8, 7, 7), (1, 28, 28)), torch.zeros(5, 8, 3, 10)
        >>> decoder(z).shape, decoder(z, size=(9, 38)).shape
        (torch.Size([5, 1, 12, 40]), torch.Size([5, 1, 9, 38]))
    """

    def __init__(
        self,
        inputs: Shape,
        shape: Shape,
        channels: Sequence[int] = (32, 64),
        *,
        blocks: int = 1,
        context: ContextShape = None,
    ) -> None:
        super().__init__()
        self.input_shape, self.output_shape = as_shape(inputs), _as_grid_shape(shape)
        _check_widths(channels, least=1)
        self.context, self.takes_context = Context(context), context is not None
        shapes = [(width, *halved(self.output_shape[1:], i)) for i, width in enumerate(channels, 1)][::-1]
        (width, *grid), axes = self.input_shape, len(self.output_shape) - 1
        entries: list[nn.Module]
        if not grid:
            entries = [nn.Sequential(_he(nn.Linear(width, math.prod(shapes[0])), width), nn.Unflatten(1, shapes[0]))]
        elif tuple(grid) == shapes[0][1:]:
            entries = [_he(_CONV[axes](width, shapes[0][0], 3, padding=1), 3**axes * width)]
        else:
            raise ValueError(
                f"{len(channels)} doublings reach {self.output_shape[1:]} from a grid {shapes[0][1:]}, "
                f"got the input shape {self.input_shape}."
            )
        entries += [_he(_TRANSPOSED[axes](old[0], new[0], 4, 2, 1), 2**axes * old[0]) for old, new in pairwise(shapes)]
        self.stages = nn.ModuleList(
            _Stage(entry, new, blocks, self.context.features) for entry, new in zip(entries, shapes, strict=True)
        )
        # The last doubling gives each of the neighbouring pixels its own filter: far faster than a transposed layer.
        self.output = _CONV[axes](channels[0], 2**axes * self.output_shape[0], 3, padding=1)

    def forward(self, z: Tensor, context: Tensor | None = None, size: Sequence[int] | None = None) -> Tensor:
        size, depth = self._size(z, size), len(self.stages)
        z, features = z.to(self.output.weight.dtype), self.context(context, z.shape[0])
        for index, stage in enumerate(self.stages):
            z = stage(z, features, [slice(side) for side in halved(size, depth - index)])
        kept: Any = [slice(side) for side in size]
        return _shuffled(self.output(z))[..., *kept]

    def _size(self, z: Tensor, size: Sequence[int] | None) -> tuple[int, ...]:
        """Return the sides of the output, having checked that this input can reach them."""
        spatial, built, depth = len(self.input_shape) > 1, self.output_shape[1:], len(self.stages)
        (_check_map if spatial else check_input)(self, z, self.input_shape)
        grid = tuple(z.shape[2:])
        if size is None:
            return built if grid == self.input_shape[1:] else tuple(side * 2**depth for side in grid)
        if halved(size, depth) != (grid if spatial else halved(built, depth)):
            raise ValueError(
                f"{depth} doublings reach {tuple(size)} from a grid {halved(size, depth)}, got input shaped "
                f"{tuple(z.shape)}. Pass the size of the examples that were encoded."
            )
        return tuple(size)

    @torch.no_grad()
    def set_output_bias(self, output: Tensor) -> None:
        """Centre each channel on its average in one output."""
        self.output.bias.copy_(output.mean(tuple(range(1, output.ndim))).repeat_interleave(2 ** (output.ndim - 1)))


@contextmanager
def output_size(part: nn.Module, size: Sequence[int]) -> Iterator[None]:
    """Give ``size`` to each `ConvDecoder` within a part for the block, through whatever wraps it."""

    def with_size(module: nn.Module, inputs: Any, keywords: dict[str, Any]) -> Any:
        return inputs, {"size": size} | keywords

    with ExitStack() as stack:
        for module in part.modules():
            if isinstance(module, ConvDecoder):
                stack.enter_context(module.register_forward_pre_hook(with_size, with_kwargs=True))
        yield
