"""Hierarchies that are inferred from the bottom up."""

from torch import Tensor, nn
from torch.distributions import Distribution

from lvm.models.base import LatentBase, add_penalties, repeat_context
from lvm.models.vae import VAE
from lvm.parts import check_context, widen_pixels
from lvm.protocols import Joint, Layers, Proposal, takes_context


class StackedVAE(VAE):
    """A VAE whose prior is another latent-variable model, which takes z₁ as its data.

    p(x, z) = p(z₂) p(z₁ | z₂) p(x | z₁) and q(z | x) = q(z₁ | x) q(z₂ | z₁), as in Burda, Grosse and Salakhutdinov
    (2016), "Importance Weighted Autoencoders". Stack again for more layers. `encode` and `decode` speak of z₁.

    Args:
        encoder: q(z₁ | x).
        decoder: p(x | z₁).
        prior: a model of z₁, such as ``VAE(q(z₂ | z₁), p(z₁ | z₂), p(z₂))``.
    """

    prior: LatentBase

    def __init__(self, encoder: nn.Module, decoder: nn.Module, prior: LatentBase) -> None:
        if not isinstance(prior, LatentBase):
            raise TypeError(f"The prior of a StackedVAE must be a model such as lvm.VAE, got {type(prior).__name__}.")
        super().__init__(encoder, decoder, prior)

    def propose(self, encoding: Distribution, samples: int, context: Tensor | None = None) -> Proposal:
        lower = super().propose(encoding, samples, context)
        z, context = lower.latents[0], self._upper_context(context, samples)
        upper = self.prior.propose(self.prior.observe(z.flatten(0, 1), context), 1, context)
        return Proposal(
            lower.latents + unfold(upper.latents, samples),
            lower.log_posterior + unfold(upper.log_posterior, samples),
            lower.posteriors + upper.posteriors,
        )

    def score_posterior(self, encoding: Distribution, latents: Layers, context: Tensor | None = None) -> Layers:
        z, context = latents[0], self._upper_context(context, len(latents[0]))
        upper = self.prior.score_posterior(self.prior.observe(z.flatten(0, 1), context), fold(latents[1:]), context)
        return super().score_posterior(encoding, latents) + unfold(upper, len(z))

    def score_joint(self, x: Tensor, latents: Layers, context: Tensor | None = None) -> Joint:
        check_context(self, context, len(x))
        z = latents[0]
        upper = self.prior.score_joint(z.flatten(0, 1), fold(latents[1:]), self._upper_context(context, len(z)))
        log_likelihood, observation = self.score_data(x, z, context)
        log_prior = unfold((upper.log_likelihood, *upper.log_prior), len(z))
        # z₂ is drawn given z₁, so p(z₁ | z₂) is no fixed distribution to take the KL of q(z₁ | x) against.
        closed_form = (False, *upper.closed_form)
        return Joint(log_likelihood, log_prior, (upper.observation, *upper.priors), closed_form, observation)

    def penalties(self, proposal: Proposal) -> dict[str, Tensor]:
        return add_penalties(super().penalties(proposal), self.prior.penalties(upper_proposal(proposal)))

    def sample_prior(self, n: int, context: Tensor | None = None) -> Layers:
        z, upper = self.prior.simulate(n, self._upper_context(context, 1))
        return (widen_pixels(z, self), *upper)

    def _upper_context(self, context: Tensor | None, samples: int) -> Tensor | None:
        return repeat_context(context, samples) if takes_context(self.prior) else None


def fold(layers: Layers) -> Layers:
    """(samples, batch, ...) to (1, samples × batch, ...): each sample of z₁ is one example to the model above."""
    return tuple(layer.flatten(0, 1).unsqueeze(0) for layer in layers)


def unfold(layers: Layers, samples: int) -> Layers:
    """Undo `fold`."""
    return tuple(layer[0].unflatten(0, (samples, -1)) for layer in layers)


def upper_proposal(proposal: Proposal) -> Proposal:
    """Return the layers after the first, as the model above proposed them."""
    return Proposal(fold(proposal.latents[1:]), fold(proposal.log_posterior[1:]), proposal.posteriors[1:])
