import pytest
import torch
from belief_nets import MODELS, stacked, tables
from contracts import assert_counts_fit, gradients
from linear_gaussian import one_layer
from scipy import stats
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, MixtureSameFamily, OneHotCategorical

import lvm
from lvm.objectives import Cooling
from lvm.objectives.gumbel import relax

X = torch.tensor([[1, 0, 1]], dtype=torch.uint8)


def test_relaxed_draws_are_concrete_and_straight_through_ones_are_discrete():
    logits, temperature = torch.tensor([0.8, -0.3, 0.1], requires_grad=True), torch.tensor(1.5)
    soft = relax(OneHotCategorical(logits=logits), temperature, False).sample((3000,))
    assert stats.kstest(1.5 * (soft[:, 0] / soft[:, 1]).log(), stats.logistic(1.1).cdf).pvalue > 1e-3
    soft = relax(Bernoulli(logits=logits), temperature, False).sample((3000,))
    assert stats.kstest(1.5 * soft[:, 0].logit(), stats.logistic(0.8).cdf).pvalue > 1e-3
    for family in (Bernoulli, OneHotCategorical):
        found = []
        for hard in (False, True):
            torch.manual_seed(1)
            z = relax(family(logits=logits), temperature, hard).rsample((3000,))
            found.append(torch.autograd.grad(z[:, 0].mean(), logits)[0])
        torch.testing.assert_close(*found)
        assert family.support.check(z).all()
        first = family(logits=logits).probs[0].detach()
        assert_counts_fit(z[:, 0].long(), torch.stack([1 - first, first]))


@pytest.mark.parametrize("kind", MODELS)
def test_the_gradient_nears_the_exact_one_as_the_temperature_falls(kind, float64):
    model = MODELS[kind]()
    p, q = tables(model, X)
    exact = torch.cat(
        [item.flatten() for item in torch.autograd.grad((q * (q / p).log()).sum(), [*model.parameters()])]
    )

    def error(temperature):
        found = gradients(lvm.objectives.GumbelSoftmax(model, temperature), X.expand(20_000, 3), 2)
        return (torch.cat([item.mean(0).flatten() for item in found.values()]) - exact).norm() / exact.norm()

    assert error(0.1) < 0.1 < error(3.0)


@pytest.mark.parametrize("straight_through", [False, True])
@pytest.mark.parametrize("scale", [1.0, 100.0])
@pytest.mark.parametrize("family", ["Bernoulli", "Categorical"])
def test_512_classes_at_temperature_a_tenth_stay_finite(family, scale, straight_through):
    encoder, prior = getattr(lvm.discrete, f"{family}Encoder"), getattr(lvm.discrete, f"{family}Prior")((2, 512))
    decoder = lvm.Decoder(lvm.nn.MLP((2, 512), [], 3), lvm.likelihoods.Bernoulli())
    model = lvm.VAE(encoder(lvm.nn.MLP(3, [], (2, 512))), decoder, prior)
    for logits in (model.encoder.net.output.bias, prior.logits):
        logits.data = scale * torch.randn_like(logits).sign()
    estimate = lvm.objectives.GumbelSoftmax(model, 0.1, straight_through)(X.expand(50, 3))
    estimate.loss.backward()
    assert all(item.isfinite().all() for item in (*estimate[:2], *(p.grad for p in model.parameters())))
    assert model.encoder.net.output.bias.grad.abs().sum() > 0


@pytest.mark.parametrize("family", ["Bernoulli", "Categorical"])
def test_the_relaxed_loss_has_the_exact_divergence(family, float64):
    decoder = lvm.Decoder(lvm.nn.MLP((2, 3), [], 3), lvm.likelihoods.Bernoulli())
    encoder = getattr(lvm.discrete, f"{family}Encoder")(lvm.nn.MLP(3, [], (2, 3)))
    model = lvm.VAE(encoder, decoder, getattr(lvm.discrete, f"{family}Prior")((2, 3)))
    nn.init.zeros_(decoder.net.output.weight)  # so that only the KL could be noisy
    exact = model.prior().entropy() - encoder(X).entropy() - decoder(torch.zeros(1, 2, 3)).log_prob(X)
    for beta in (1.0, lvm.objectives.FreeBits(0.0, per="dimension")):
        torch.testing.assert_close(lvm.objectives.GumbelSoftmax(model, samples=2, beta=beta)(X).loss, exact[0])


def test_the_temperature_moves_only_in_advance_and_is_saved():
    objective, seen = lvm.objectives.GumbelSoftmax(stacked(), Cooling(2.0, 0.5, 2)), []
    for _ in range(4):
        objective(X)
        seen.append(objective(X).metrics["temperature"].item())
        objective.advance()
    assert seen == pytest.approx([2.0, 1.0, 0.5, 0.5])
    restored = lvm.objectives.GumbelSoftmax(stacked(), Cooling(2.0, 0.5, 2))
    restored.load_state_dict(objective.state_dict())
    assert restored(X).metrics["temperature"] == 0.5


def test_the_model_is_discrete_again_after_a_pass_and_after_a_failed_one():
    model = stacked()
    objective = lvm.objectives.GumbelSoftmax(model)
    objective(X)
    objective.weight.forward = lambda kl: 1 / 0
    with pytest.raises(ZeroDivisionError):
        objective(X)
    assert all(set(z.unique().tolist()) == {0, 1} for z in model.infer(X, 200).latents)


def test_a_continuous_layer_is_reparameterized_as_usual():
    model, x = one_layer(), torch.randn(1, 3).expand(20_000, 3)
    found, expected = (gradients(make(model), x, 1) for make in (lvm.objectives.GumbelSoftmax, lvm.ELBO))
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)


class MixedCoins(nn.Module):
    def forward(self):
        return MixtureSameFamily(Categorical(torch.ones(2)), Independent(Bernoulli(torch.tensor([[0.1], [0.8]])), 1))


def test_a_prior_that_cannot_be_relaxed_is_refused():
    model = stacked()
    model.prior.prior = MixedCoins()
    with pytest.raises(ValueError, match=r"(?s)a prior is Mixture.*lvm\.VIMCO"):
        lvm.objectives.GumbelSoftmax(model)(X)
    assert lvm.VIMCO(model, 2)(X).loss.isfinite()
