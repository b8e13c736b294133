"""The parts of a very deep convolutional hierarchy, after Child (2021) and Vahdat and Kautz (2020)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn import functional as F

from lvm._torch import channels_last, check_counts, widen
from lvm.decoders import Decoder
from lvm.distributions import as_normal, diagonal_normal
from lvm.likelihoods import Likelihood
from lvm.models.top_down import TopDownLayer, TopDownVAE
from lvm.nn.conv import halved, halving
from lvm.nn.inputs import Context, ContextShape, Shape, as_image_shape, check_input
from lvm.precision import network_precision
from lvm.priors import StandardNormal
from lvm.protocols import ContextLike


def _conv(shape: Shape, outputs: int) -> nn.Conv2d:
    """Return a 3×3 convolution, which is narrower along a side of 1, where the rest would see only padding."""
    channels, *size = as_image_shape(shape)
    height, width = (1 if side == 1 else 3 for side in size)
    return nn.Conv2d(channels, outputs, (height, width), padding=(height // 2, width // 2))


def _bounded(raw: Tensor) -> Tensor:
    """Return a scale near exp(raw) that stays between e⁻⁵ and e⁵, so that no KL can overflow."""
    return (5 * (raw / 5).tanh()).exp()


class _Branch(nn.Module):
    """conv1×1(silu(conv3×3(silu(x)))), in at least float32. It starts small, so that depth adds little at first."""

    def __init__(self, shape: Shape, outputs: int) -> None:
        super().__init__()
        width = as_image_shape(shape)[0]
        self.spatial, self.mix = _conv(shape, width), nn.Conv2d(width, outputs, 1)
        nn.init.kaiming_normal_(self.spatial.weight)
        nn.init.normal_(self.mix.weight, std=0.1 * width**-0.5)
        nn.init.zeros_(self.mix.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        with network_precision(x):
            return widen(self.mix(F.silu(self.spatial(F.silu(x.to(self.mix.weight.dtype))))))


class _Linear(nn.Module):
    """A convolution that keeps the size of its signal, plus a bias from any context."""

    def __init__(self, conv: nn.Module, context: ContextShape = None) -> None:
        super().__init__()
        self.conv, self.context, weight = conv, Context(context), conv.get_parameter("weight")
        self.condition = None if context is None else nn.Linear(self.context.features, len(weight), bias=False)
        nn.init.kaiming_normal_(weight, nonlinearity="linear")
        nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, x: Tensor, context: ContextLike = None) -> Tensor:
        with network_precision(x):
            output = widen(self.conv(channels_last(x.to(self.conv.get_parameter("weight").dtype))))
        if self.condition is None:
            return output
        return output + self.condition(self.context(context, x.shape[0]).flatten(1))[:, :, None, None]


class _Doubling(_Linear):
    """From a map to one of twice the size, cut to a shape. It starts as a repetition of each pixel."""

    def __init__(self, channels: int, shape: Shape) -> None:
        super().__init__(conv := nn.Conv2d(channels, 4 * as_image_shape(shape)[0], 1))
        self.size = as_image_shape(shape)[1:]
        with torch.no_grad():
            conv.weight.copy_(conv.weight[::4].repeat_interleave(4, 0))

    def forward(self, x: Tensor, context: ContextLike = None) -> Tensor:
        return channels_last(F.pixel_shuffle(super().forward(x), 2)[..., : self.size[0], : self.size[1]])


class BottomUp(nn.Module):
    """The encoder of a `TopDownVAE`: a residual block for each stochastic layer, whose output is that layer's features.

    Args:
        shape: the images' (channels, height, width).
        layers: how many there are at the full size, at half of it, and so on.
        channels: the width at each of those resolutions.
        context: the number of classes, or the shape of a context. See `lvm.nn.Context`.
    """

    def __init__(
        self, shape: Shape, layers: Sequence[int], channels: Sequence[int], context: ContextShape = None
    ) -> None:
        super().__init__()
        self.shape, self.takes_context, self.gain = as_image_shape(shape), context is not None, sum(layers) ** -0.5
        shapes = [(width, *halved(self.shape[1:], times)) for times, width in enumerate(channels)]
        self.entries = nn.ModuleList([_Linear(_conv(shape, channels[0]), context)])
        self.entries.extend(_Linear(halving(old, new[0])) for old, new in pairwise(shapes))
        self.blocks = nn.ModuleList(
            nn.ModuleList(_Branch(size, size[0]) for _ in range(count))
            for size, count in zip(shapes, layers, strict=True)
        )

    def forward(self, x: Tensor, context: ContextLike = None) -> list[Tensor]:
        check_input(self, x, self.shape)
        features = []
        for entry, blocks in zip(self.entries, self.blocks, strict=True):
            x = entry(x, context)
            for block in blocks.children():
                x = x.add(block(x), alpha=self.gain)
                features.append(x)
        return features


class ResidualPrior(nn.Module):
    """A diagonal Gaussian prior whose network is also a residual block of the state, which it returns second.

    Args:
        shape: the state's (channels, height, width).
        latents: the channels of the latent map.
        gain: the factor on what is added to the state.
    """

    def __init__(self, shape: Shape, latents: int, gain: float = 1.0) -> None:
        super().__init__()
        self.sizes, self.gain = [latents, latents, as_image_shape(shape)[0]], gain
        self.net = _Branch(shape, sum(self.sizes))

    def forward(self, state: Tensor) -> tuple[Distribution, Tensor]:
        loc, raw_scale, update = self.net(state).split(self.sizes, 1)
        return diagonal_normal(loc.contiguous(), _bounded(raw_scale.contiguous())), state.add(update, alpha=self.gain)


class RelativePosterior(nn.Module):
    """A diagonal Gaussian that shifts its prior's mean and multiplies its scale, so that it moves with the prior.

    Its network reads the sum of the state and the features. At the top it has only features, and starts from N(0, I).

    Args:
        shape: the (channels, height, width) of both.
        latents: the channels of the latent map.
    """

    def __init__(self, shape: Shape, latents: int) -> None:
        super().__init__()
        self.net = _Branch(shape, 2 * latents)

    def forward(self, *maps: Tensor, prior: Distribution | None = None) -> Distribution:
        if prior is None and len(maps) > 1:
            raise ValueError(
                "A RelativePosterior got a state but no prior. A wrapper's or subclass's forward must declare the "
                "argument `prior`, and pass it on."
            )
        shift, raw_ratio = self.net(sum(maps[1:], maps[0])).contiguous().chunk(2, 1)
        if prior is None:
            return diagonal_normal(shift, _bounded(raw_ratio))
        if (normal := as_normal(prior)) is None:
            raise ValueError(
                f"A RelativePosterior needs a diagonal Gaussian prior, got {prior}. Swap this layer's posterior too."
            )
        return diagonal_normal(normal.loc + shift, normal.scale * _bounded(raw_ratio))


class ConvMerge(nn.Module):
    """Adds a convolution of the latents to the state, and brings the state to the next layer's resolution.

    Args:
        shapes: the state's (channels, height, width) here, and then after each doubling, if there are any.
        latents: the channels of the latent map.
        gain: the factor on what is added to the state.
        context: as for `BottomUp`.
    """

    def __init__(self, shapes: Sequence[Shape], latents: int, gain: float = 1.0, context: ContextShape = None) -> None:
        super().__init__()
        (width, *size), self.gain, self.takes_context = as_image_shape(shapes[0]), gain, context is not None
        self.project = _Linear(_conv((latents, *size), width), context)
        self.doublings = nn.Sequential(*(_Doubling(as_image_shape(old)[0], new) for old, new in pairwise(shapes)))

    def forward(self, *inputs: Tensor, context: ContextLike = None) -> Tensor:
        update = self.project(inputs[-1], context)
        return self.doublings(inputs[0].add(update, alpha=self.gain) if len(inputs) > 1 else self.gain * update)


class _Output(nn.Module):
    """A residual block and a linear map, from the last state to the likelihood's parameters."""

    def __init__(self, shape: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.block, self.output = _Branch(shape, shape[0]), nn.Conv2d(shape[0], outputs, 1)
        nn.init.normal_(self.output.weight, std=0.1 * shape[0] ** -0.5)

    def forward(self, state: Tensor) -> Tensor:
        return self.output((state + self.block(state)).to(state.dtype))

    @torch.no_grad()
    def set_output_bias(self, output: Tensor) -> None:
        self.output.get_parameter("bias").copy_(output.mean((1, 2)))


def deep_hierarchy(
    shape: Shape,
    likelihood: Likelihood,
    layers: Sequence[int] = (1, 2, 2, 1),
    *,
    channels: int | Sequence[int] = 32,
    latents: int | Sequence[int] = 4,
    context: ContextShape = None,
    checkpoint: bool = False,
) -> TopDownVAE:
    """Return a `TopDownVAE` of `BottomUp`, `ResidualPrior`, `RelativePosterior` and `ConvMerge`, which trains at depth.

    Args:
        shape: the images' (channels, height, width).
        likelihood: the likelihood of the pixels.
        layers: how many stochastic layers there are at the image's full size, at half of it, and so on. Any but the
            last may be 0. The top one has a standard normal prior.
        channels: the width of the networks, or one for each resolution.
        latents: the channels of the latent maps, or one number for each resolution.
        context: the number of classes, or the shape of a context. See `lvm.nn.Context`.
        checkpoint: whether to save memory by activation checkpointing.

    Examples:
        >>> import lvm
        >>> model = deep_hierarchy((1, 9, 7), lvm.likelihoods.Bernoulli(), (1, 0, 2), channels=8, latents=(1, 1, 4))
        >>> [tuple(z.shape[2:]) for z in model.infer(model.sample(2)).latents]
        [(1, 9, 7), (4, 3, 2), (4, 3, 2)]
    """
    if not layers or min(layers) < 0 or layers[-1] < 1:
        raise ValueError(f"Expected no negative count of layers, and a layer at the coarsest size, got {layers}.")
    widths, depths = _each("channels", channels, len(layers)), _each("latents", latents, len(layers))
    shape, gain = as_image_shape(shape), sum(layers) ** -0.5
    shapes = [(width, *halved(shape[1:], times)) for times, width in enumerate(widths)]
    places = [times for times, count in enumerate(layers) for _ in range(count)]
    built = []
    for number, (below, here) in enumerate(pairwise([0, *places]), 1):
        size, depth, top = shapes[here], depths[here], number == len(places)
        prior = StandardNormal((depth, *size[1:])) if top else ResidualPrior(size, depth, gain)
        merge = ConvMerge(shapes[below : here + 1][::-1], depth, gain, context if top else None)
        built.append(TopDownLayer(prior, RelativePosterior(size, depth), merge))
    decoder = Decoder(_Output(shapes[0], likelihood.parameter_shape(shape)[0]), likelihood)
    encoder = BottomUp(shape, layers, widths, context)
    return TopDownVAE(encoder, built, decoder, levels=likelihood.levels, checkpoint=checkpoint)


def _each(name: str, value: int | Sequence[int], resolutions: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, resolutions):
        raise ValueError(f"{name} must be one number, or one for each of the {resolutions} resolutions, got {value}.")
    for count in values:
        check_counts(**{name: count})
    return values * (resolutions // len(values))
