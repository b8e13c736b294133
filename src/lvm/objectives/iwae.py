"""The importance-weighted bound."""

from typing import Literal

import torch
from torch import Tensor, nn

from lvm.distributions import check_spaces, scores_slowly
from lvm.functional import dreg_gate, importance_bound, stick_the_landing
from lvm.objectives.variational import Variational
from lvm.protocols import Estimate


class IWAE(Variational):
    """log (1/K) Σ_k p(x, z_k) / q(z_k | x). Burda, Grosse and Salakhutdinov (2016), "Importance Weighted Autoencoders".

    Args:
        model: any model with latents.
        samples: K.
        gradient: ``"dreg"`` (doubly reparameterised: unbiased, with lower variance for the encoder) or ``"pathwise"``.
            The default is DReG, unless a posterior scores slowly, as an IAF does: DReG scores the latents again.
    """

    def __init__(self, model: nn.Module, samples: int, gradient: Literal["dreg", "pathwise"] | None = None) -> None:
        super().__init__(model, samples, gradient, ("dreg", "pathwise", None))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Estimate:
        encoding = self.model.observe(x, context)
        proposal = self.model.propose(encoding, self.samples, context)
        self.require_pathwise(proposal)
        latents, log_posterior = proposal.latents, torch.stack(proposal.log_posterior).sum(0)
        slow = any(scores_slowly(posterior) for posterior in proposal.posteriors)
        if (self.gradient == "dreg" or (self.gradient is None and not slow)) and torch.is_grad_enabled():
            score = torch.stack(self.rescore(encoding, proposal, context)).sum(0)
            log_posterior, latents = dreg_gate(stick_the_landing(log_posterior, score), latents)
        joint = self.model.score_joint(x, latents, context)
        check_spaces(proposal.posteriors, joint.priors)
        bound = importance_bound(joint.log_likelihood + torch.stack(joint.log_prior).sum(0) - log_posterior)
        kl = tuple((q - p).mean() for q, p in zip(proposal.log_posterior, joint.log_prior, strict=True))
        return self.estimate(-bound.mean(), bound, joint.log_likelihood, kl, proposal)
