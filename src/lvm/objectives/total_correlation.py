"""β-TCVAE, which pushes each latent dimension towards one factor of the data. Its bound stays the true ELBO."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from lvm import ranks
from lvm._torch import check_weights, log_sum_exp, widen
from lvm.distributions import log_density_by_dimension
from lvm.objectives.elbo import ELBO
from lvm.objectives.kl_weights import KLWeight, as_weight
from lvm.protocols import Estimate, Layers, Proposal


def aggregate_weights(batch: int, data_size: int, like: Tensor | None = None) -> Tensor:
    """Return w, shaped (batch, batch), such that Σ_j w_ij q(z_i | x_j) is unbiased for q(z_i) = mean_x q(z_i | x).

    z_i was drawn for x_i, which therefore counts once in the data: w_ii = 1 / N. The rest of a random batch stands for
    the other N − 1 examples. The result has the dtype and device of ``like``.

    Examples:
        >>> aggregate_weights(3, data_size=10)[1]
        tensor([0.4500, 0.1000, 0.4500])
    """
    if batch < 2:
        raise ValueError(
            f"The total correlation compares the examples of a batch, so it needs at least 2, got {batch}. If this "
            f"batch ends an epoch, choose a batch size that does not leave one of the {data_size} examples over."
        )
    if batch > data_size:
        raise ValueError(f"Got a batch of {batch}, but data_size={data_size}. Pass the number of training examples.")
    diagonal = torch.eye(batch) if like is None else torch.eye(batch, dtype=like.dtype, device=like.device)
    return diagonal / data_size + (1 - diagonal) * ((1 - 1 / data_size) / (batch - 1))


def aggregate_terms(log_posteriors: Tensor, data_size: int) -> tuple[Tensor, Tensor]:
    """Return log q(z | x) − log q(z) and log q(z) − Σ_d log q(z_d), each shaped (..., batch).

    Their means estimate the information I(x; z) and the total correlation of q(z).

    Args:
        log_posteriors: log q(z_id | x_j), shaped (..., i, j, d), where z_i was drawn for x_i and the batch is random.
        data_size: how many examples the batch was drawn from.
    """
    log_weights = aggregate_weights(log_posteriors.shape[-2], data_size, log_posteriors).log()
    joint = log_posteriors.sum(-1)
    aggregate = (joint + log_weights).logsumexp(-1)
    marginals = log_sum_exp(log_posteriors + log_weights[..., None], -2).sum(-1)
    return joint.diagonal(dim1=-2, dim2=-1) - aggregate, aggregate - marginals


class BetaTCVAE(ELBO):
    """The ELBO with a weight on each of the KL's three terms: α I(x; z) + β TC(z) + γ Σ_d KL(q(z_d) ‖ p(z_d)).

    Chen, Li, Grosse and Duvenaud (2018), "Isolating Sources of Disentanglement in Variational Autoencoders". The first
    two are estimated from each batch, which must be shuffled. The third is what they leave of the KL, so any prior
    works, and with all weights 1 the loss is exactly the ELBO's. The metrics hold the three terms.

    In training on several processes, the batch is that of all of them.
    A batch of one is refused in training, and `lvm.fit` makes none. In eval mode it has its bound, and NaN for
    the loss and the three terms.

    Args:
        model: has one layer of latents, and a posterior that is a product over dimensions.
        data_size: the number of training examples.
        beta: the weight of the total correlation.
        samples: how many draws of z to average for each example.
        annealing: a weight on the whole KL that is added to the others, and so should end at 0, as
            ``BetaRamp(100, 0, 2000)`` does. The factors that explain the most pixels are then learned first.
    """

    couples_examples = True

    def __init__(
        self,
        model: nn.Module,
        data_size: int,
        beta: float = 6.0,
        *,
        alpha: float = 1.0,
        gamma: float = 1.0,
        samples: int = 1,
        annealing: KLWeight | None = None,
    ) -> None:
        check_weights(alpha=alpha, beta=beta, gamma=gamma)
        if not isinstance(data_size, int | Integral) or data_size < 2:
            raise ValueError(f"data_size must be the number of training examples, at least 2, got {data_size!r}.")
        super().__init__(model, samples)
        self.data_size, self.alpha, self.beta, self.gamma = int(data_size), float(alpha), float(beta), float(gamma)
        self._annealing = None if annealing is None else as_weight(annealing)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "gamma":  # which is also the ELBO's weight on the whole KL
            self.weight = as_weight(value)

    def estimate(self, loss: Tensor, bound: Tensor, log_likelihood: Tensor, kl: Layers, proposal: Proposal) -> Estimate:
        information, correlation = self._terms(proposal)
        loss = loss + (self.alpha - self.gamma) * information + (self.beta - self.gamma) * correlation
        estimate = super().estimate(loss, bound, log_likelihood, kl, proposal)
        terms = {"information": information, "total_correlation": correlation}
        terms["marginal_kl"] = kl[0] - information - correlation
        metrics = {**estimate.metrics, **{name: term.detach() for name, term in terms.items()}}
        return Estimate(estimate.loss, estimate.bound, metrics)

    def _weigh(self, kl: Layers) -> Tensor:
        return self.weight(kl) if self._annealing is None else self.weight(kl) + self._annealing(kl)

    def _terms(self, proposal: Proposal) -> tuple[Tensor, Tensor]:
        if len(proposal.latents) != 1:
            raise ValueError(f"BetaTCVAE needs one layer of latents, got {len(proposal.latents)}. Use lvm.ELBO.")
        joined = ranks.joined if self.training else lambda part, axis: part
        z, posterior = joined(proposal.latents[0], 1), proposal.posteriors[0]
        scores = log_density_by_dimension(posterior, z.unsqueeze(2))  # (samples, i, j, ...)
        if scores is None:
            raise ValueError(
                f"BetaTCVAE needs log q of each dimension, but the posterior ({type(posterior).__name__}) is no "
                "product over dimensions. Use one that is, such as lvm.GaussianEncoder's, or lvm.ELBO(model, beta=...)."
            )
        if z.shape[1] == 1 and not self.training:  # the last batch of a validation, which selects by the bound
            return scores.new_full((), torch.nan), scores.new_full((), torch.nan)
        if scores.shape[2] > (rows := proposal.latents[0].shape[1]):  # a top-down walk has a posterior for each draw
            scores = scores.unflatten(2, (-1, rows)).diagonal(dim1=0, dim2=2).movedim(-1, 0)
        scores = joined(widen(scores).reshape(*scores.shape[:3], -1), 2)
        information, correlation = aggregate_terms(scores, self.data_size)
        return information.mean(), correlation.mean()
