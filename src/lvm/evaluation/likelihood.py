"""The test likelihood."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lvm.batching import Examples
from lvm.distributions import discrete_width
from lvm.evaluation.proposals import Source, require_latents, sampler
from lvm.evaluation.sweep import measuring, sweep
from lvm.parts import exact_log_prob
from lvm.protocols import LatentModel, levels_of, takes_context
from lvm.runtime import evaluating


@dataclass(frozen=True, eq=False, repr=False)
class LogLikelihood:
    """The log-likelihood of each example, in nats, and its summaries."""

    values: Tensor
    """log p of each example, in the data's order, as float64 on the CPU."""
    dimensions: int | None
    """How many discrete values one example has; None if the model is a density."""
    conditional: bool
    """Whether these are log p(x | context)."""
    method: str
    """How they were found, in words."""
    effective_sample_size: Tensor | None = None
    """(Σ w)² / Σ w² of each example's weights, or None without sampling. Near 1, the value is likely far too low."""

    @property
    def mean(self) -> float:
        return self.values.mean().item()

    @property
    def nll(self) -> float:
        """The negative log-likelihood that papers report, in nats for each example."""
        return -self.mean

    @property
    def stderr(self) -> float:
        """The standard error of the mean over examples, which includes sampling noise. NaN for a single example."""
        return self.values.std().item() / math.sqrt(len(self.values)) if len(self.values) > 1 else math.nan

    @property
    def bits_per_dim(self) -> float | None:
        """``nll`` / (dimensions · ln 2). None for a density, whose value depends on the data's units."""
        return None if self.dimensions is None else self.nll / (self.dimensions * math.log(2))

    def __repr__(self) -> str:
        name = "-log p(x | context)" if self.conditional else "-log p(x)"
        bits = "a density" if self.bits_per_dim is None else f"{self.bits_per_dim:.4f} bits/dim"
        return (
            f"{name} = {self.nll:.2f} ± {self.stderr:.2f} nats, {bits} ({len(self.values):,} examples; {self.method})"
        )


class WeightSum:
    """Sums of weights and of their squares for each example, kept relative to the largest weight so far."""

    def __init__(self, chunks: Iterable[Tensor] = ()) -> None:
        self.count = 0
        for log_weights in chunks:
            self.add(log_weights)

    def add(self, log_weights: Tensor) -> None:
        """Take in log-weights shaped (samples, batch)."""
        if not self.count:
            self.total = self.squares = torch.zeros_like(log_weights[0])
            self.peak = self.total + torch.finfo(log_weights.dtype).min
        previous, self.peak = self.peak, torch.maximum(self.peak, log_weights.amax(0))
        shrink, weights = (previous - self.peak).exp(), (log_weights - self.peak).exp()
        self.total = self.total * shrink + weights.sum(0)
        self.squares = self.squares * shrink.square() + weights.square().sum(0)
        self.count += len(log_weights)

    @property
    def log_mean(self) -> Tensor:
        return self.peak + (self.total / self.count).log()

    @property
    def effective_size(self) -> Tensor:
        return self.total.square() / self.squares.clamp(min=1.0)  # the largest counts 1, unless all are 0


class Tally:
    """Gathers the scores of one batch after another into a `LogLikelihood`."""

    def __init__(self, model: nn.Module) -> None:
        self.conditional = takes_context(model)
        self.values: list[float] = []  # floats, since many small tensors among large passing ones fragment the heap
        self.sizes: list[float] = []

    def add(self, x: Tensor, width: int, values: Tensor, sizes: Tensor | None = None) -> None:
        """Take in a batch's scores, the `discrete_width` of its likelihood, and their effective sample sizes."""
        self.dimensions = x[0].numel() // width if width else None
        self.values += values.tolist()
        self.sizes += [] if sizes is None else sizes.tolist()

    def result(self, method: str) -> LogLikelihood:
        values, sizes = (torch.tensor(items, dtype=torch.float64) for items in (self.values, self.sizes))
        return LogLikelihood(values, self.dimensions, self.conditional, method, sizes if self.sizes else None)


def log_likelihood(
    model: nn.Module,
    data: Examples,
    samples: int = 5000,
    seed: int = 0,
    *,
    proposal: Source = "encoder",
    progress: bool = True,
) -> LogLikelihood:
    """Estimate log p(x) of each example by importance sampling from q(z | x), or give it exactly where the model can.

    The estimate is log (1/K) Σ_k p(x, z_k) / q(z_k | x): a lower bound in expectation, which meets log p(x) as K grows.
    It runs on the model's device, in memory that grows with neither K nor the data.

    Args:
        model: a model with latents, or one with an exact ``log_prob``.
        data: a split, a tensor, a pair (examples, contexts), a data set or a loader.
        samples: K. Exactly so many are drawn for each example.
        seed: fixes the noise, without touching torch's own random state.
        proposal: what stands for q: ``"encoder"``, ``"prior"``, one distribution over z, a part or function from x to
            such a distribution, or another model with the same latents, whose encoder is used.
        progress: whether a long job shows a bar on a terminal.
    """
    score: Callable[..., tuple[int, Tensor, Tensor | None]] = partial(_importance_sample, model, proposal)
    method = f"bound from {samples:,} importance sample{'s' * (samples != 1)}"
    if proposal != "encoder":
        require_latents(model, "A proposal")
        method += " of the prior" if proposal == "prior" else " of a given proposal"
    elif isinstance(model, LatentModel):
        if getattr(model, "deterministic", False):
            samples, method = 1, "bound at the one encoding"
    elif hasattr(model, "log_prob"):
        samples, method, score = 1, "exact", partial(_exact, model)
    else:
        hint = " Pass its .model." if hasattr(model, "model") else ""
        raise TypeError(f"Expected a model with latents or a log_prob, got a {type(model).__name__}.{hint}")
    tally, label = Tally(model), "likelihood" if progress else None
    with measuring(model, seed), evaluating(proposal) if isinstance(proposal, nn.Module) else nullcontext():
        for x, context, counts in sweep(model, data, samples, None, label):
            tally.add(x, *score(x, context, counts))
    return tally.result(method)


def _exact(model: Any, x: Tensor, context: Tensor | None, counts: Iterable[int]) -> tuple[int, Tensor, None]:
    return int(levels_of(model) is not None), exact_log_prob(model, x, context), None


def _importance_sample(
    model: Any, source: Source, x: Tensor, context: Tensor | None, counts: Iterable[int]
) -> tuple[int, Tensor, Tensor]:
    draw, weights = sampler(model, source, x, context), WeightSum()
    for count in counts:
        drawn = draw(count)
        weights.add(drawn.log_weights)
    return discrete_width(drawn.joint.observation), weights.log_mean, weights.effective_size
