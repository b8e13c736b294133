"""Encoders and priors for discrete latents, which are floats: zeros and ones, or one-hot along the last axis."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, OneHotCategorical, register_kl
from torch.nn import functional as F

from lvm.distributions.pixels import draw_index
from lvm.encoders import Encoder
from lvm.nn.inputs import Shape, as_shape
from lvm.runtime import widen


class Binary(Bernoulli):
    """Torch's Bernoulli, but its draws never stall or abort a device, and its KL is finite for any finite logits."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__(logits=logits, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs = self.logits.detach().sigmoid()
        uniform = torch.rand((*sample_shape, *probs.shape), dtype=probs.dtype, device=probs.device)
        return (uniform < probs).to(probs.dtype)


class OneHot(OneHotCategorical):
    """Torch's one-hot categorical, with the same two properties as `Binary`."""

    def __init__(self, logits: Tensor) -> None:
        self._categorical = Categorical(logits=logits, validate_args=False)  # torch's own would validate, and so sync
        Distribution.__init__(self, logits.shape[:-1], logits.shape[-1:], validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return one_hot(draw_index(self.logits.detach(), sample_shape), self.logits)


def one_hot(index: Tensor, like: Tensor) -> Tensor:
    """Return one-hot vectors with the dtype and the last axis of ``like``."""
    return (index.unsqueeze(-1) == torch.arange(like.shape[-1], device=like.device)).to(like.dtype)


@register_kl(Binary, Binary)
def binary_kl(q: Bernoulli, p: Bernoulli) -> Tensor:
    """Return KL(q ‖ p) for each variable, from the logits alone."""
    return q.logits.sigmoid() * (q.logits - p.logits) + F.logsigmoid(-q.logits) - F.logsigmoid(-p.logits)


@register_kl(OneHot, OneHot)
def one_hot_kl(q: OneHotCategorical, p: OneHotCategorical) -> Tensor:
    """Return KL(q ‖ p) for each variable, from the normalised logits alone."""
    return (q.logits.exp() * torch.where(q.logits.isneginf(), 0.0, q.logits - p.logits)).sum(-1)


def _joined(factors: Distribution, batch_axes: int) -> Distribution:
    return Independent(factors, len(factors.batch_shape) - batch_axes, validate_args=False)


class _LogitEncoder(Encoder):
    def logits(self, x: Tensor, context: Tensor | None) -> Tensor:
        output = self.run(x, context)
        if output.ndim < 2:
            raise self.wrong_output(output, "logits shaped (batch, ...)")
        return output


class BernoulliEncoder(_LogitEncoder):
    """Independent binary latents given its input. It also serves as p(z₁ | z₂) in a sigmoid belief net.

    Args:
        net: returns one logit for each latent.
        levels: as for `GaussianEncoder`.

    Example:
        >>> BernoulliEncoder(nn.Linear(5, 3))(torch.zeros(4, 5)).sample().shape
        torch.Size([4, 3])
    """

    def forward(self, x: Tensor, context: Tensor | None = None) -> Distribution:
        return _joined(Binary(self.logits(x, context)), 1)


class CategoricalEncoder(_LogitEncoder):
    """Independent one-hot latents given its input. It also serves as p(z₁ | z₂) between the layers of a hierarchy.

    Args:
        net: returns logits shaped like the latents, with the classes on the last axis.
        levels: as for `GaussianEncoder`.

    Example:
        >>> from lvm.nn import MLP
        >>> CategoricalEncoder(MLP(5, [], (2, 10)))(torch.zeros(1, 5)).sample().sum(-1)  # 2 variables of 10 classes
        tensor([[1., 1.]])
    """

    def forward(self, x: Tensor, context: Tensor | None = None) -> Distribution:
        return _joined(OneHot(self.logits(x, context)), 1)


class _LogitPrior(nn.Module):
    def __init__(self, shape: Shape, learned: bool = True) -> None:
        super().__init__()
        self.shape = as_shape(shape)
        self.logits = nn.Parameter(torch.zeros(self.shape), requires_grad=learned)


class BernoulliPrior(_LogitPrior):
    """Independent binary latents of any shape. They start at probability ½, and stay there unless ``learned``."""

    def forward(self) -> Distribution:
        return _joined(Binary(widen(self.logits)), 0)


class CategoricalPrior(_LogitPrior):
    """Independent one-hot latents shaped (..., classes). They start uniform, and stay so unless ``learned``."""

    def forward(self) -> Distribution:
        return _joined(OneHot(widen(self.logits)), 0)
