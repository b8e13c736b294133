"""Priors: parts that give p(z)."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, MixtureSameFamily

from lvm.distributions import diagonal_normal
from lvm.functional import positive
from lvm.nn.inputs import Shape, as_shape
from lvm.runtime import widen


class StandardNormal(nn.Module):
    """N(0, I) over latents of any shape.

    Example:
        >>> StandardNormal((4, 7, 7))().sample((2,)).shape
        torch.Size([2, 4, 7, 7])
    """

    loc: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = as_shape(shape)
        self.register_buffer("loc", torch.zeros(self.shape), persistent=False)

    def forward(self) -> Distribution:
        loc = widen(self.loc)
        return diagonal_normal(loc, torch.ones_like(loc), batch_axes=0)


def gaussian_mixture(logits: Tensor, components: Distribution) -> Distribution:
    """Return the mixture of a batch of distributions, with the given unnormalised log-weights."""
    return MixtureSameFamily(Categorical(logits=widen(logits), validate_args=False), components, validate_args=False)


class MixturePrior(nn.Module):
    """A learned mixture of diagonal Gaussians: Σ_k softmax(logits)_k N(loc_k, softplus(raw_scale_k)²)."""

    def __init__(self, shape: Shape, components: int = 10) -> None:
        super().__init__()
        if components < 1:
            raise ValueError(f"MixturePrior needs at least 1 component, got {components}.")
        self.shape = as_shape(shape)
        self.logits = nn.Parameter(torch.zeros(components))
        self.loc = nn.Parameter(0.5 * torch.randn(components, *self.shape))
        self.raw_scale = nn.Parameter(torch.full((components, *self.shape), 0.3))  # total variance near 1

    def forward(self) -> Distribution:
        return gaussian_mixture(self.logits, diagonal_normal(widen(self.loc), positive(widen(self.raw_scale))))
