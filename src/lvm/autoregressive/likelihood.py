"""What an autoregressive model needs to know of a likelihood, whether it is lvm's or any callable."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from lvm.distributions import Pixels, is_discrete
from lvm.protocols import levels_of
from lvm.runtime import device_of


class Traits(NamedTuple):
    """How a likelihood describes examples of one shape."""

    outputs: int
    """Parameters at each position. A likelihood without ``parameter_shape`` takes one for each value."""
    levels: int | None
    discrete: bool
    couples_channels: bool


def traits_of(likelihood: Any, shape: Sequence[int]) -> Traits:
    """Inspect a likelihood, by calling it once if it does not state its levels."""
    if isinstance(likelihood, type) or not callable(likelihood):
        raise TypeError(f"Expected a likelihood such as lvm.likelihoods.Bernoulli(), got {likelihood!r}.")
    outputs = likelihood.parameter_shape(shape)[0] if hasattr(likelihood, "parameter_shape") else shape[0]
    couples = len(shape) > 1 and getattr(likelihood, "couples_channels", False)
    if levels_of(likelihood) is not None:
        return Traits(outputs, likelihood.levels, True, couples)
    device = device_of(likelihood) if isinstance(likelihood, nn.Module) else None
    example = likelihood(torch.full((1, outputs, *[1] * len(shape[1:])), 0.5, device=device))
    return Traits(outputs, levels_of(example), is_discrete(example), couples)


def draw_at(distribution: Distribution, temperature: float) -> Tensor:
    """Draw once, with logits divided and scales multiplied by a temperature."""
    if isinstance(distribution, Pixels):
        return distribution.draw(torch.Size(), temperature)
    factor = distribution.base_dist if type(distribution) is Independent else distribution
    if type(factor) is Normal:
        return factor.loc + temperature * factor.scale * torch.randn_like(factor.loc)
    if temperature != 1:
        raise ValueError(
            f"A {type(factor).__name__} distribution has no temperature, got {temperature}. Leave it at 1."
        )
    return distribution.sample()
