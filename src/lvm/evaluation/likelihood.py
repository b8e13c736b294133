"""The test likelihood."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lvm.batching import Examples
from lvm.distributions import is_discrete
from lvm.evaluation.sweep import measuring, sweep
from lvm.parts import exact_log_prob
from lvm.protocols import Inference, LatentModel, levels_of, takes_context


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


def log_likelihood(
    model: nn.Module, data: Examples, samples: int = 5000, seed: int = 0, *, progress: bool = True
) -> LogLikelihood:
    """Estimate log p(x) of each example by importance sampling from q(z | x), or give it exactly where the model can.

    The estimate is log (1/K) Σ_k p(x, z_k) / q(z_k | x): a lower bound in expectation, which meets log p(x) as K grows.
    It runs on the model's device, in memory that grows with neither K nor the data.

    Args:
        model: a model with latents, or one with an exact ``log_prob``.
        data: a split, a tensor, a pair (examples, contexts), a data set or a loader.
        samples: K. Exactly so many are drawn for each example.
        seed: fixes the noise, without touching torch's own random state.
        progress: whether a long job shows a bar on a terminal.
    """
    if isinstance(model, LatentModel):
        if getattr(model, "deterministic", False):
            samples, method = 1, "bound at the one encoding"
        else:
            method = f"bound from {samples:,} importance sample{'s' * (samples != 1)}"
        score = _importance_sample
    elif hasattr(model, "log_prob"):
        samples, method, score = 1, "exact", _exact
    else:
        hint = " Pass its .model." if hasattr(model, "model") else ""
        raise TypeError(f"Expected a model with latents or a log_prob, got a {type(model).__name__}.{hint}")
    values: list[float] = []  # floats, since many small tensors among large passing ones fragment the heap
    with measuring(model, seed):
        label = "likelihood" if progress else None
        for x, context, counts in sweep(model, data, samples, partial(score, model, counts=[1]), label):
            log_prob, discrete = score(model, x, context, counts)
            values += log_prob.tolist()
    dimensions = x[0].numel() if discrete else None
    return LogLikelihood(torch.tensor(values, dtype=torch.float64), dimensions, takes_context(model), method)


def _exact(model: Any, x: Tensor, context: Tensor | None, counts: list[int]) -> tuple[Tensor, bool]:
    return exact_log_prob(model, x, context), levels_of(model) is not None


def _importance_sample(model: Any, x: Tensor, context: Tensor | None, counts: list[int]) -> tuple[Tensor, bool]:
    """Return the estimates, and whether they are probabilities. Weights are summed relative to the largest so far."""
    encoding = model.observe(x, context)
    peak: Tensor | None = None
    for count in counts:
        proposal = model.propose(encoding, count, context)
        joint = model.score_joint(x, proposal.latents, context)
        log_weights = Inference(
            proposal.latents, joint.log_likelihood, joint.log_prior, proposal.log_posterior
        ).log_weights
        if peak is None:
            total = torch.zeros_like(log_weights[0])
            peak = total + torch.finfo(total.dtype).min
        previous, peak = peak, torch.maximum(peak, log_weights.amax(0))
        total = total * (previous - peak).exp() + (log_weights - peak).exp().sum(0)
    assert peak is not None
    return peak + (total / sum(counts)).log(), is_discrete(joint.observation)
