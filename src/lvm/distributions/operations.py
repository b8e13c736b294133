"""Scoring, drawing and comparing any torch distribution, with the checks that keep a swapped part honest."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal, constraints
from torch.distributions.kl import _KL_REGISTRY

from lvm.distributions.pixels import Pixels, check_pixels
from lvm.functional import gaussian_kl, sum_trailing
from lvm.runtime import free_to_read, has_values, widen

_checked_once: WeakSet[Any] = WeakSet()


def diagonal_normal(loc: Tensor, scale: Tensor, batch_axes: int = 1) -> Distribution:
    """Return a factorised Gaussian whose ``log_prob`` sums all but the first ``batch_axes`` axes."""
    return Independent(Normal(loc, scale, validate_args=False), loc.ndim - batch_axes, validate_args=False)


def shape_of(distribution: Distribution) -> tuple[int, ...]:
    """Return the shape of one draw."""
    return (*distribution.batch_shape, *distribution.event_shape)


def _factor(distribution: Distribution) -> Distribution:
    while type(distribution) is Independent:
        distribution = distribution.base_dist
    return distribution


def _support(distribution: Distribution) -> Any:
    """Return the constraint on each factor, or the real line if the distribution states none."""
    if type(distribution).support is Distribution.support:
        return constraints.real
    support = distribution.support
    return constraints.real if support is None or isinstance(support, type(constraints.dependent)) else support


def _innermost(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def is_discrete(distribution: Distribution) -> bool:
    """Return whether ``log_prob`` is a probability, not a density."""
    return bool(_innermost(_support(distribution)).is_discrete)


def log_density(
    distribution: Distribution, value: Tensor, part: str, *, batch_axes: int = 1, owner: object = None
) -> Tensor:
    """Return the log-probability of each example, with its trailing axes summed and its support checked.

    A value outside the support raises a ``ValueError`` where the check is free, and scores NaN elsewhere.

    Args:
        distribution: shaped like ``value``, or like ``value`` without its first axis; nothing else is broadcast.
        value: what to score.
        part: what errors call the distribution's source.
        batch_axes: how many leading axes to keep.
        owner: any object. The first value scored for it is checked on every device, at the cost of one sync.
    """
    shape = shape_of(distribution)
    if shape not in (tuple(value.shape), tuple(value.shape[1:])):
        raise ValueError(
            f"The {part} gave a distribution over tensors shaped {shape}, but must score {tuple(value.shape)}, "
            "in which only the first axis may be missing. Make the shapes of the parts and the data agree."
        )
    first = owner is not None and has_values(value) and owner not in _checked_once
    log_prob = _checked_log_prob(distribution, value, part, batch_axes, read=first or free_to_read(value))
    if first:
        _checked_once.add(owner)
    return _per_example(log_prob, value, part, batch_axes)


def _checked_log_prob(distribution: Distribution, value: Tensor, part: str, batch_axes: int, read: bool) -> Tensor:
    if isinstance(distribution, Pixels):
        if read and not free_to_read(value):  # where it is free, log_prob checks by itself
            check_pixels(value, distribution.levels)
        return distribution.log_prob(value)
    support = _support(distribution)
    factor = _innermost(support)
    if type(factor) is type(constraints.real):
        return distribution.log_prob(value)
    outside = sum_trailing(~support.check(value), batch_axes) > 0
    if read and outside.any() and not (value.requires_grad and value.isnan().any()):
        if factor is constraints.boolean:
            check_pixels(value, 2)
        raise ValueError(
            f"The {part}'s {type(_factor(distribution)).__name__} distribution has support {factor}, but got values "
            f"from {value.min().item():g} to {value.max().item():g} that lie outside it. Convert them "
            "(lvm.to_levels turns floats in 0..1 into whole levels), or use a distribution that covers them."
        )
    if not read and isinstance(factor, constraints.integer_interval):  # a bad index would abort the device
        value = torch.where(
            outside.reshape(outside.shape + (1,) * (value.ndim - batch_axes)), factor.lower_bound, value
        )
    return torch.where(outside, torch.nan, _per_example(distribution.log_prob(value), value, part, batch_axes))


def _per_example(log_prob: Tensor, value: Tensor, part: str, batch_axes: int) -> Tensor:
    if log_prob.ndim < batch_axes or log_prob.shape != value.shape[: log_prob.ndim]:
        raise ValueError(
            f"The {part}'s log_prob gave shape {tuple(log_prob.shape)} for values shaped {tuple(value.shape)}. It must "
            f"keep the leading axes {tuple(value.shape[:batch_axes])}, with a score for each example."
        )
    return sum_trailing(widen(log_prob), batch_axes)


def draw(distribution: Distribution, samples: int, part: str) -> tuple[Tensor, Tensor]:
    """Return draws shaped (samples, batch, ...), reparameterised where possible, and their (samples, batch) scores.

    A distribution with ``rsample_and_log_prob``, such as a flow, gives both in one pass.
    """
    if hasattr(distribution, "rsample_and_log_prob"):
        value, log_prob = distribution.rsample_and_log_prob((samples,))
        return value, _per_example(log_prob, value, part, 2)
    value = distribution.rsample((samples,)) if distribution.has_rsample else distribution.sample((samples,))
    return value, _per_example(distribution.log_prob(value), value, part, 2)


def log_density_by_dimension(distribution: Distribution, value: Tensor) -> Tensor | None:
    """Return a score for each element of ``value``, or None unless the distribution is factorised."""
    factor = _factor(distribution)
    return None if factor.event_shape else factor.log_prob(value)


def closed_form_kl(posterior: Distribution, prior: Distribution, samples: int, batch: int) -> Tensor | None:
    """Return KL(posterior ‖ prior) shaped (samples, batch, ...), by dimension where both factorise, or else None.

    Only a formula that is registered for exactly these two classes counts, since a subclass may have another density.
    Each distribution may be unbatched, or have a first axis of batch or of samples × batch.
    """
    q, p = _factor(posterior), _factor(prior)
    formula = _KL_REGISTRY.get((type(q), type(p)))
    if formula is None or q.event_shape != p.event_shape:
        return None
    if len(p.batch_shape) == len(q.batch_shape) and p.batch_shape != q.batch_shape:
        # A conditional prior is repeated for each sample while q is not. KL(q ‖ p) is wanted for each repeat.
        if type(q) is not Normal or type(p) is not Normal:
            return None
        loc, scale = (tensor.unflatten(0, (samples, batch)) for tensor in (p.loc, p.scale))
        return gaussian_kl(q.loc, q.scale, loc, scale)
    try:
        kl = gaussian_kl(q.loc, q.scale, p.loc, p.scale) if type(q) is Normal and type(p) is Normal else formula(q, p)
    except NotImplementedError:
        return None
    kl = kl.unflatten(0, (-1, batch))
    return kl.expand(samples, *kl.shape[1:])


def mean_of(distribution: Distribution) -> Tensor | None:
    """Return the mean, or None for a distribution that gives none. That of a categorical is its mean index."""
    factor = _factor(distribution)
    if isinstance(factor, Categorical):
        return (factor.probs * torch.arange(factor.probs.shape[-1], device=factor.probs.device)).sum(-1)
    try:
        mean = distribution.mean
    except NotImplementedError:
        return None
    return None if has_values(mean) and not mean.isfinite().all() else mean
