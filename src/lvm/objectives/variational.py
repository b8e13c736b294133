"""What the objectives for models with latents share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lvm.objectives.base import Objective
from lvm.protocols import Estimate, LatentModel, Layers, Proposal
from lvm.runtime import free_to_read


class Variational(Objective):
    """An objective that draws ``samples`` latents for each example, and uses only the model's primitives."""

    model: LatentModel

    def __init__(self, model: nn.Module, samples: int, gradient: str | None, choices: Sequence[str | None]) -> None:
        name = type(self).__name__
        if not isinstance(model, LatentModel):
            raise TypeError(
                f"{name} needs a model with latents, such as lvm.VAE, got a {type(model).__name__}. "
                "Train a model with an exact log_prob by lvm.MaximumLikelihood."
            )
        if not isinstance(samples, int) or samples < 1:
            raise ValueError(f"{name} needs a whole number of samples from 1 up, got {samples!r}.")
        if gradient not in choices:
            raise ValueError(f"The gradient of {name} is one of {', '.join(map(repr, choices))}, got {gradient!r}.")
        super().__init__(model)
        self.samples, self.gradient = samples, gradient

    def require_pathwise(self, proposal: Proposal) -> None:
        """Refuse a posterior that a gradient cannot flow through, since its encoder would silently not learn."""
        if torch.is_grad_enabled() and not all(posterior.has_rsample for posterior in proposal.posteriors):
            raise ValueError(
                f"{type(self).__name__} differentiates through the latents, but the posterior has no rsample, as when "
                "it is discrete. Use lvm.ELBO(model, gradient='score')."
            )

    def rescore(self, encoding: Any, proposal: Proposal, context: Tensor | None) -> Layers:
        """Return log q of the proposal's latents, all detached, so that only q's parameters get its gradient."""
        scores = self.model.score_posterior(encoding, tuple(z.detach() for z in proposal.latents), context)
        for score, drawn in zip(scores[1:], proposal.log_posterior[1:], strict=True):
            if free_to_read(score) and (score - drawn).abs().mean() > 1e-2 + 1e-4 * drawn.abs().mean():
                raise ValueError(
                    "The posterior gave the same latents two different scores, so this gradient would be biased. Take "
                    "the dropout or other noise out of the networks between latents, or use gradient='pathwise'."
                )
        return scores

    def estimate(self, loss: Tensor, bound: Tensor, log_likelihood: Tensor, kl: Layers, proposal: Proposal) -> Estimate:
        """Add the parts' penalties to the loss, and gather the metrics. ``kl`` has each layer's batch mean."""
        metrics = {"distortion": -log_likelihood.mean(), "kl": torch.stack(kl).sum()}
        if len(kl) > 1:
            metrics.update({f"kl_{number}": layer for number, layer in enumerate(kl, 1)})
        for name, penalty in self.model.penalties(proposal).items():
            if name in metrics or name in ("loss", "bound"):
                raise ValueError(f"A penalty is named {name!r}, like one of the objective's own metrics. Rename it.")
            loss, metrics[name] = loss + penalty, penalty
        return Estimate(loss, bound.detach(), {name: value.detach() for name, value in metrics.items()})
