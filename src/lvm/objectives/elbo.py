"""The evidence lower bound."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from lvm._calling import walks_once
from lvm._torch import has_values
from lvm.batching import Batch
from lvm.distributions import closed_form_kl
from lvm.functional import mean_by_layer, score_factor, stick_the_landing, sum_layers, sum_trailing
from lvm.objectives.kl_weights import KLWeight, as_weight
from lvm.objectives.paths import Paths
from lvm.objectives.penalties import Penalties, Penalty, judge
from lvm.objectives.variational import Variational
from lvm.protocols import ContextLike, Estimate, Inference, Joint, Layers, Proposal


class ELBO(Variational):
    """E_q[log p(x | z)] − KL(q(z | x) ‖ p(z)). The loss weighs the KL by ``beta``; the bound never does.

    Args:
        model: any model with latents.
        samples: how many draws of z to average for each example.
        beta: a constant, or a `KLWeight`.
        gradient: ``"pathwise"`` is the reparameterization trick, with the closed-form KL of each layer that has one.
            ``"stl"`` (sticking the landing) samples the KL and drops its zero-mean score-function term, so that the
            variance vanishes as q nears the true posterior. ``"score"`` is the score-function (REINFORCE) estimator,
            which needs no ``rsample``.
        penalties: named functions or modules of x and its reconstruction, as for `lvm.VQLoss`.
    """

    _judges = True

    def __init__(
        self,
        model: nn.Module,
        samples: int = 1,
        beta: float | KLWeight = 1.0,
        gradient: Literal["pathwise", "stl", "score"] = "pathwise",
        penalties: Mapping[str, Penalty] | None = None,
    ) -> None:
        super().__init__(model, samples, gradient, ("pathwise", "stl", "score"))
        self.weight = as_weight(beta)
        self._penalties = Penalties(penalties) if penalties else None

    def forward(self, x: Tensor, context: ContextLike = None, mask: Tensor | None = None) -> Estimate:
        batch, sticks = Batch(x, context, mask), self.gradient == "stl" and torch.is_grad_enabled()
        paths = Paths() if sticks and walks_once(self.model) and has_values(x) else None
        inference, proposal, joint = (
            self.infer_detached(batch) if self.gradient == "score" else self._infer(batch, sticks, paths)
        )
        log_posterior = inference.log_posterior

        kl = []  # by layer, (samples, batch, ...)
        for layer, (posterior, prior) in enumerate(zip(proposal.posteriors, joint.priors, strict=True)):
            closed = self.gradient == "pathwise" and joint.closed_form[layer]
            exact = closed_form_kl(posterior, prior, self.samples, x.shape[0]) if closed else None
            kl.append(log_posterior[layer] - joint.log_prior[layer] if exact is None else exact)
        log_likelihood = joint.log_likelihood
        if self.gradient == "score":
            factor = score_factor(sum_layers(log_posterior))
            log_likelihood, kl = factor * log_likelihood, [factor * layer for layer in kl]

        totals = [sum_trailing(layer, 2) for layer in kl]
        loss = self._weigh(tuple(layer.mean((0, 1)) for layer in kl)) - log_likelihood.mean()
        bounds = log_likelihood - sum_layers(totals)
        bound = bounds.mean(0) if self.samples > 1 else bounds[0]
        estimate = self.estimate(loss, bound, log_likelihood, mean_by_layer(totals), proposal)
        z, posterior = inference.latents[0], proposal.posteriors[0]
        for name, penalty in judge(self.model, self._penalties, batch, z, posterior, joint.observation).items():
            if name in (*estimate.metrics, "loss", "bound"):
                raise ValueError(f"A penalty is named {name!r}, like another of the objective's metrics. Rename it.")
            estimate = Estimate(estimate.loss + penalty, estimate.bound, estimate.metrics | {name: penalty.detach()})
        return estimate if paths is None else paths.close(estimate, log_posterior)

    def _weigh(self, kl: Layers) -> Tensor:
        return self.weight(kl)

    def _infer(self, batch: Batch, sticks: bool, paths: Paths | None) -> tuple[Inference, Proposal, Joint]:
        """Draw latents and evaluate them, with gradients through the draws."""
        if walks_once(self.model) and (paths is not None or not sticks):
            proposal, joint = self.walk(batch, paths)
            self.require_pathwise(proposal)
            log_posterior = self.score_draws(proposal) if sticks else proposal.log_posterior
            return Inference(proposal.latents, joint.log_likelihood, joint.log_prior, log_posterior), proposal, joint
        encoding, proposal = self.propose(batch)
        self.require_pathwise(proposal)
        log_posterior = proposal.log_posterior
        if sticks:
            detached = self.rescore(encoding, proposal, batch.context)
            log_posterior = tuple(map(stick_the_landing, log_posterior, detached))
        return self.scored(batch, proposal, proposal.latents, log_posterior)
