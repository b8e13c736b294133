"""The contracts between parts, models, objectives and data, and the records that cross them.

A *part* is any module that returns a ``torch.distributions.Distribution``: ``prior()``, ``encoder(x)``,
``decoder(z)``. Everything else that a part may offer is optional and found by name: a ``context`` argument, a
``penalties`` method, and ``levels`` if it scores integers 0..levels − 1.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, compiler, nn
from torch.distributions import Distribution

Layers = tuple[Tensor, ...]
"""One tensor for each stochastic layer, the layer nearest to the data first."""


class Proposal(NamedTuple):
    """Latents drawn from q(z | x)."""

    latents: Layers
    """Each shaped (samples, batch, ...), and differentiable where the posterior has ``rsample``."""
    log_posterior: Layers
    """Each shaped (samples, batch)."""
    posteriors: tuple[Distribution, ...]
    """What each layer was drawn from. The first axis is batch, or samples × batch if it depends on other latents."""


class Joint(NamedTuple):
    """Given latents, scored under p(x, z)."""

    log_likelihood: Tensor
    """log p(x | z), shaped (samples, batch)."""
    log_prior: Layers
    """Each shaped (samples, batch)."""
    priors: tuple[Distribution, ...]
    """What each layer was scored under: unbatched, or with a first axis of samples × batch."""
    closed_form: tuple[bool, ...]
    """False for a layer whose prior depends on latents that q draws after it: its closed-form KL would be biased."""
    observation: Distribution
    """p(x | z). The first axis is samples × batch."""


class Inference(NamedTuple):
    """Latents drawn from q and their three scores, each score shaped (samples, batch)."""

    latents: Layers
    log_likelihood: Tensor
    log_prior: Layers
    log_posterior: Layers

    @property
    def log_weights(self) -> Tensor:
        """log p(x, z) − log q(z | x)."""
        return log_weights_of(self)


def log_weights_of(inference: Inference) -> Tensor:
    """Return `Inference.log_weights`. Objectives call this, since torch 2.9 cannot compile a named tuple's property."""
    layers = zip(inference.log_prior, inference.log_posterior, strict=True)
    return sum((p - q for p, q in layers), inference.log_likelihood)


class Estimate(NamedTuple):
    """What an objective returns for a batch."""

    loss: Tensor
    """The scalar to minimize: a batch mean, with any KL weights, penalties and surrogate gradients."""
    bound: Tensor
    """The estimate of the true bound on log p(x) in nats, shaped (batch,) and detached."""
    metrics: dict[str, Tensor]
    """Detached scalars, each a batch mean."""


@runtime_checkable
class LatentModel(Protocol):
    """All that objectives and evaluators use of a model with latents. ``lvm.models.LatentBase`` helps to write one."""

    def observe(self, x: Tensor, context: Tensor | None = None) -> Any:
        """Encode x, once for any number of samples. Only this model's own methods read the result."""

    def propose(self, encoding: Any, samples: int, context: Tensor | None = None) -> Proposal:
        """Draw latents from q(z | x)."""

    def score_posterior(self, encoding: Any, latents: Layers, context: Tensor | None = None) -> Layers:
        """Return log q of given latents by layer, each shaped (samples, batch)."""

    def score_joint(self, x: Tensor, latents: Layers, context: Tensor | None = None) -> Joint:
        """Score x and given latents under p."""

    def penalties(self, proposal: Proposal) -> dict[str, Tensor]:
        """Return the parts' named additions to the loss, each a scalar batch mean."""


@runtime_checkable
class BatchSource(Protocol):
    """Data that gives whole batches by index, as the splits of ``lvm.data`` do."""

    def __len__(self) -> int: ...

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the examples and their labels. Any noise comes from torch's global generator."""


def declares(function: Callable[..., Any], argument: str) -> bool:
    """Return whether a function, or a module's ``forward``, has an argument of this name."""
    function = getattr(function, "_orig_mod", function)  # the module inside a torch.compile wrapper
    function = function.forward if isinstance(function, nn.Module) else function
    if not compiler.is_compiling() and inspect.ismethod(function):  # several times a step, and signatures are slow
        return argument in _signature(function.__func__).parameters
    return argument in inspect.signature(function).parameters


_signature = lru_cache(maxsize=256)(inspect.signature)


def takes_context(module: Any) -> bool:
    """Return whether a network, part or model is conditional.

    Its ``takes_context`` attribute decides; without one, whether its ``forward`` or (for an exact model) its
    ``log_prob`` has an argument named ``context``.
    """
    declared = getattr(module, "takes_context", None)
    if declared is not None:
        return bool(declared)
    scorer = getattr(module, "log_prob", None)
    return (callable(module) and declares(module, "context")) or (scorer is not None and declares(scorer, "context"))


def levels_of(owner: Any) -> int | None:
    """Return how many integer levels a likelihood, decoder, model or split has, or None if it declares none."""
    levels = getattr(owner, "levels", None)
    return levels if isinstance(levels, int) else None
