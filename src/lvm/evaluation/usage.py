"""How much of its latent space a model uses."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from lvm.batching import Examples
from lvm.distributions import closed_form_kl, log_density_by_dimension, mean_of
from lvm.evaluation.sweep import measuring, sweep
from lvm.functional import sum_trailing
from lvm.protocols import Joint, LatentModel, Proposal


@dataclass(frozen=True, eq=False)
class LayerUsage:
    """What one stochastic layer carries, averaged over the data."""

    kl: float
    """The layer's KL in nats: its rate."""
    kl_by_dimension: Tensor | None
    """Shaped like one latent, and summing to ``kl``. None unless both prior and posterior factorise."""
    activity: Tensor
    """Var_x(E_q[z | x]), shaped like one latent."""

    @property
    def active_units(self) -> int:
        """How many dimensions have an activity above 0.01, as in Burda, Grosse and Salakhutdinov (2016)."""
        return int((self.activity > 0.01).sum())


def latent_usage(model: nn.Module, data: Examples, samples: int = 32, seed: int = 0) -> list[LayerUsage]:
    """Return the KL by dimension and the active units of each layer, the layer nearest to the data first.

    Closed forms are used where they exist. The rest is estimated from ``samples`` draws for each example, and the
    noise of those draws is taken out of the activity, so that it makes no idle unit look active.
    """
    if not isinstance(model, LatentModel):
        raise TypeError(f"Expected a model with latents, got a {type(model).__name__}.")
    if samples < 2:
        raise ValueError(f"latent_usage needs at least 2 samples, got {samples}.")
    sums: dict[int, dict[str, Any]] = defaultdict(lambda: defaultdict(float))
    examples = 0
    with measuring(model, seed):
        for x, context, counts in sweep(model, data, samples, partial(_moments, model, counts=[1]), None):
            examples += len(x)
            for layer, (kl, mean, square) in enumerate(_moments(model, x, context, counts)):
                sums[layer]["kl"] += kl.sum(0)
                sums[layer]["mean"] += mean.sum(0)
                sums[layer]["square"] += mean.square().sum(0)
                sums[layer]["noise"] += (square - mean.square()).sum(0) / (samples - 1)
    usage = []
    for totals in sums.values():
        kl, mean, square, noise = (totals[name] / examples for name in ("kl", "mean", "square", "noise"))
        activity = (square - mean.square() - noise * (1 - 1 / examples)).clamp(min=0)
        usage.append(LayerUsage(kl.sum().item(), kl if kl.shape == mean.shape else None, activity))
    return usage


def _moments(model: Any, x: Tensor, context: Tensor | None, counts: list[int]) -> list[list[Tensor]]:
    """Return for each layer the KL, and the first two moments of its conditional mean, each (batch, ...)."""
    encoding = model.observe(x, context)
    sums: dict[int, list[Any]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for count in counts:
        proposal = model.propose(encoding, count, context)
        joint = model.score_joint(x, proposal.latents, context)
        for layer, (z, posterior) in enumerate(zip(proposal.latents, proposal.posteriors, strict=True)):
            mean = mean_of(posterior)
            mean = (z if mean is None else mean.unflatten(0, (-1, len(x))).expand(z.shape)).cpu().double()
            terms = (_kl(proposal, joint, layer).cpu().double(), mean, mean.square())
            sums[layer] = [old + term.sum(0) / sum(counts) for old, term in zip(sums[layer], terms, strict=True)]
    return list(sums.values())


def _kl(proposal: Proposal, joint: Joint, layer: int) -> Tensor:
    """Return a layer's KL, shaped like its latents if it splits by dimension, and else (samples, batch)."""
    z, posterior, prior = proposal.latents[layer], proposal.posteriors[layer], joint.priors[layer]
    exact = closed_form_kl(posterior, prior, *z.shape[:2]) if joint.closed_form[layer] else None
    if exact is not None:
        return exact if exact.shape == z.shape else sum_trailing(exact, 2)
    log_q = log_density_by_dimension(posterior, z.reshape(-1, posterior.batch_shape[0], *z.shape[2:]))
    log_p = log_density_by_dimension(prior, z.flatten(0, 1))
    if log_q is None or log_p is None:
        return proposal.log_posterior[layer] - joint.log_prior[layer]
    return log_q.reshape(z.shape) - log_p.reshape(z.shape)
