import math

import numpy as np
import pytest
import torch
from contracts import all_examples, assert_compiles, assert_counts_fit, assert_runs_on_fake_devices, index_of
from scipy import stats
from torch import nn
from torch.distributions import Beta, Normal, Uniform

import lvm
from lvm.flows.logistic import MixtureCDF
from lvm.precision import mixed_precision

PAIR = (1, 1, 2)


class Fixed(nn.Module):
    """A user's density, with no parameters."""

    def __init__(self, distribution):
        super().__init__()
        self.distribution = distribution

    def log_prob(self, y):
        return self.distribution.log_prob(y)

    def sample(self, n):
        return self.distribution.sample((n,))


def shaken(module, by=0.2):
    for parameter in module.parameters():
        parameter.data += by * torch.randn_like(parameter)
    return module


def flow(shape, context=None):
    return shaken(lvm.FlowPP(shape, couplings=2, channels=4, components=2, margin=1e-9, context=context))


def vae(shape, context=None, likelihood=None):
    return lvm.VAE(
        lvm.GaussianEncoder(lvm.nn.MLP(shape, [], 2, context=context)),
        lvm.Decoder(lvm.nn.MLP(1, [], shape, context=context), likelihood or lvm.likelihoods.Gaussian(0.3)),
        lvm.StandardNormal(1),
    )


def noise(shape, levels):
    return shaken(lvm.models.FlowNoise(shape, levels, channels=4), 0.1)


def cell_masses(log_density, levels):
    """The integral over each cell of two pixels, by the trapezoid rule in logit u, which resolves the cube's edges."""
    u = torch.arange(-21, 21, 0.7).sigmoid()
    weights = 0.7 * u * (1 - u) / levels
    y = (all_examples((2,), levels)[:, None] + torch.cartesian_prod(u, u)) / levels
    with torch.no_grad():
        return log_density(y.reshape(-1, *PAIR)).exp().reshape(levels**2, -1) @ weights.outer(weights).flatten()


@pytest.mark.parametrize("bits", [8, 5, 1, 10])
def test_a_uniform_density_costs_exactly_its_bits(bits):
    model = lvm.Dequantized(Fixed(Uniform(torch.zeros(3, 5, 7), 1.0)), 2**bits)
    x = torch.cat([model.sample(3).long(), torch.zeros(1, 3, 5, 7).long(), torch.full((1, 3, 5, 7), 2**bits - 1)])
    assert lvm.log_likelihood(model, x, samples=7).bits_per_dim == pytest.approx(bits, rel=1e-6)
    for objective in (lvm.ELBO(model), lvm.IWAE(model, 3)):
        estimate = objective(x)
        torch.testing.assert_close(estimate.bound, torch.full((5,), -105 * bits * math.log(2)))
        assert estimate.metrics["kl"] == 0


@pytest.mark.parametrize("levels", [2, 255, 256, 1000])
def test_every_level_survives_the_cube_at_any_noise(levels):
    model = lvm.Dequantized(Fixed(None), levels)
    x = torch.arange(levels).expand(3, -1)
    y = model.to_cube(x, torch.tensor([[-200.0], [0.0], [200.0]]))
    assert y.min() > 0 and y.max() < 1
    model.density.sample = lambda n: y
    assert torch.equal(model.sample(3).long(), x)
    assert model.sample(3).dtype == (torch.uint8 if levels <= 256 else torch.int64)


@pytest.mark.parametrize("variational", [False, True])
def test_the_bound_rises_to_the_integrated_probability(float64, variational):
    model = lvm.Dequantized(flow(PAIR), 2, noise(PAIR, 2) if variational else None)
    x, masses = all_examples(PAIR, 2), cell_masses(model.density.log_prob, 2)
    assert masses.sum().item() == pytest.approx(1, abs=1e-4)
    with torch.no_grad():
        log_weights = model.infer(x, 4000).log_weights
    bounds = [lvm.functional.importance_bound(log_weights.reshape(k, -1, 4)).mean(0) for k in (1, 4)]
    assert (bounds[0] < bounds[1]).all() and (bounds[1] < masses.log()).all()
    torch.testing.assert_close(lvm.log_likelihood(model, x, 4000).values, masses.log(), rtol=0, atol=0.05)
    assert_counts_fit(index_of(model.sample(2000), 2), masses)


@pytest.mark.parametrize("make_noise", [lambda: None, lambda: noise(PAIR, 3)], ids=["uniform", "flow"])
def test_a_wrapped_linear_vae_meets_its_closed_form(float64, make_noise):
    inner = vae(PAIR)
    inner.decoder.net.output.weight.data = torch.tensor([[0.2], [-0.1]])
    inner.decoder.net.output.bias.data = torch.tensor([0.4, 0.5])
    inner.encoder.net.output.bias.data[1] = 1.0
    marginal = stats.multivariate_normal([0.4, 0.5], np.outer([0.2, -0.1], [0.2, -0.1]) + 0.09 * np.eye(2))
    exact = cell_masses(lambda y: torch.tensor(marginal.logpdf(y.flatten(1))), 3).log()
    model, x = lvm.Dequantized(inner, 3, make_noise()), all_examples(PAIR, 3)
    score = lvm.log_likelihood(model, x, 5000)
    torch.testing.assert_close(score.values, exact, rtol=0, atol=0.06)
    assert score.bits_per_dim == pytest.approx(-exact.mean().item() / 2 / math.log(2), abs=0.02)
    with torch.no_grad():
        estimate, sampled = lvm.ELBO(model, 2000)(x), model.infer(x, 2000).log_weights.mean(0)
    assert (estimate.bound < exact).all() and {"kl_1", "kl_2"} < set(estimate.metrics)
    torch.testing.assert_close(estimate.bound, sampled, rtol=0, atol=0.2)


def test_learned_noise_closes_the_gap_that_uniform_noise_leaves():
    density, x = Fixed(Normal(torch.full((1, 1, 1), 0.5), 0.1)), torch.ones(200, 1, 1, 1)
    model = lvm.Dequantized(density, 2, lvm.models.FlowNoise((1, 1, 1), 2, channels=2))
    lvm.fit(lvm.ELBO(model), x, epochs=40, batch_size=200, lr=0.1, progress=False)
    uniform, learned = (lvm.ELBO(m, 20)(x).bound.mean().item() for m in (lvm.Dequantized(density, 2), model))
    assert uniform == pytest.approx(stats.norm(0.5, 0.1).logpdf(0.5) - 25 / 6 - math.log(2), abs=0.2)
    assert learned == pytest.approx(math.log(0.5), abs=0.1)


@pytest.mark.parametrize("make_density", [flow, vae])
def test_given_latents_get_the_scores_that_they_were_drawn_with(float64, make_density):
    model = lvm.Dequantized(make_density((3, 1, 2), 4), 5, noise((3, 1, 2), 5))
    context = torch.tensor([0, 3])
    encoding = model.observe(model.sample(2, context), context)
    proposal = model.propose(encoding, 3, context)
    torch.testing.assert_close(model.score_posterior(encoding, proposal.latents, context), proposal.log_posterior)


def test_default_objectives_never_bisect(monkeypatch):
    model = lvm.Dequantized(flow(PAIR), 4, noise(PAIR, 4))
    x = model.sample(3)
    monkeypatch.setattr(MixtureCDF, "inverse", lambda *_: pytest.fail("bisected"))
    for objective in (lvm.ELBO(model), lvm.IWAE(model, 2)):
        model.zero_grad()
        objective(x).loss.backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert math.isfinite(lvm.log_likelihood(model, x, 2).nll)


def test_dreg_through_bisection_has_the_pathwise_mean(float64):
    model = lvm.Dequantized(Fixed(Normal(torch.full((1, 1, 1), 0.5), 0.2)), 2, noise((1, 1, 1), 2))
    bias, x = model.noise.flow.steps[0].output.bias, torch.ones(4000, 1, 1, 1)
    dreg, pathwise = (torch.autograd.grad(lvm.IWAE(model, 2, g)(x).loss, bias)[0] for g in ("dreg", "pathwise"))
    assert (dreg - pathwise).norm() < 0.2 * pathwise.norm()


@pytest.mark.parametrize(("shape", "levels"), [((1, 1, 1), 2), ((3, 5, 9), 256), ((1, 7, 7), 3), ((2, 1, 4), 4096)])
def test_any_size_stays_finite_at_the_end_levels(shape, levels):
    model = lvm.Dequantized(shaken(lvm.FlowPP(shape, channels=4), 0.1), levels, noise(shape, levels))
    samples = model.sample(1)
    assert samples.shape == (1, *shape)
    x = torch.cat([samples, torch.zeros_like(samples), torch.full_like(samples, levels - 1)])
    lvm.ELBO(model, 2)(x).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    extreme = torch.tensor([-100.0, 100.0]).reshape(2, 1, 1, 1, 1).expand(2, *x.shape)
    assert model.score_joint(x, (extreme,)).log_likelihood.isfinite().all()


def test_bfloat16_reaches_only_the_networks():
    model = lvm.Dequantized(flow((1, 4, 4)), 256, noise((1, 4, 4), 256))
    x, bounds = model.sample(3), []
    for mixed in (False, True):
        torch.manual_seed(0)
        with mixed_precision(mixed):
            bounds.append(lvm.ELBO(model)(x).bound)
    assert not torch.equal(*bounds)
    torch.testing.assert_close(*bounds, rtol=0, atol=0.2)


@pytest.mark.parametrize("make_density", [flow, vae])
def test_each_example_keeps_its_own_context(make_density):
    model = lvm.Dequantized(make_density(PAIR, 3), 4)
    context = torch.tensor([0, 1, 2])
    x = model.sample(3, context)
    drawn = model.infer(x, 2, context)
    alone = model.score_joint(x[1:2], tuple(z[:, 1:2] for z in drawn.latents), context[1:2])
    torch.testing.assert_close(alone.log_likelihood, drawn.log_likelihood[:, 1:2])
    assert (model.score_joint(x, drawn.latents, context.roll(1)).log_likelihood != drawn.log_likelihood).all()
    assert lvm.log_likelihood(model, (x, context), 2).conditional
    with pytest.raises(ValueError, match="no context"):
        model.sample(3)


def test_any_encoder_serves_as_noise_for_vectors(float64):
    encoder = lvm.GaussianEncoder(lvm.nn.MLP(1, [], 2), levels=4)
    encoder.net.output.weight.data *= 0.1
    encoder.net.output.bias.data[1] = 2.0
    model = lvm.Dequantized(Fixed(Beta(torch.tensor([2.0]), 3.0)), 4, encoder)
    values = lvm.log_likelihood(model, all_examples((1,), 4), 20_000).values
    np.testing.assert_allclose(values.exp(), np.diff(stats.beta(2, 3).cdf(np.linspace(0, 1, 5))), rtol=0.03)


def test_a_wrapped_vae_keeps_its_penalties_and_reconstructs_in_levels():
    inner = vae(PAIR)
    inner.encoder.penalties = lambda z: {"extra": torch.full((len(z),), 3.0)}
    inner.decoder.net.output.weight.data.zero_()
    inner.decoder.start_at(torch.tensor([[[2.5 / 8, 7.0]]]))
    model, x = lvm.Dequantized(inner, 8), torch.zeros(3, *PAIR)
    estimate = lvm.ELBO(model, 2)(x)
    torch.testing.assert_close(estimate.loss, 3 - estimate.bound.mean())
    torch.testing.assert_close(model.reconstruct(x)[0].flatten(), torch.tensor([2.0, 7.0]))
    assert not hasattr(lvm.Dequantized(flow(PAIR), 8), "reconstruct")


class UnitNoise(nn.Module):
    def forward(self, x):
        return Beta(torch.ones_like(x), 1.0)


def score(density, x=None, noise=None):
    return lvm.Dequantized(density, 4, noise).infer(torch.zeros(2, *PAIR) if x is None else x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: score(vae(PAIR, likelihood=lvm.likelihoods.Bernoulli())), "is discrete"),
        (lambda: score(vae(PAIR, likelihood=lambda output: torch.distributions.Poisson(output.exp()))), "Poisson"),
        (lambda: score(lvm.Dequantized(flow(PAIR), 4)), "is discrete"),
        (lambda: score(nn.Linear(2, 2)), "log_prob"),
        (lambda: score(flow(PAIR), torch.full((2, *PAIR), 0.5)), "to_levels"),
        (lambda: score(vae(PAIR), torch.full((2, *PAIR), 4)), "values up to 4"),
        (lambda: score(flow(PAIR), torch.zeros(2, 1, 2, 2)), "expects input shaped"),
        (lambda: score(flow(PAIR), noise=noise(PAIR, 8)), "built for 8 levels"),
        (lambda: score(flow(PAIR), noise=UnitNoise()), "real line"),
        (lambda: score(flow(PAIR), noise="uniform"), "None for uniform"),
        (lambda: lvm.Dequantized(flow(PAIR), 1), "from 2 up"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("variational", [False, True], ids=["vae", "flow"])
def test_runs_on_fake_devices(variational):
    def make_objective():
        density = lvm.FlowPP(PAIR, couplings=2, blocks=0, context=3) if variational else vae(PAIR, 3)
        return lvm.IWAE(lvm.Dequantized(density, 4, lvm.models.FlowNoise(PAIR, 4) if variational else None), 2)

    assert_runs_on_fake_devices(
        make_objective,
        lambda: (torch.zeros(2, *PAIR, dtype=torch.uint8), torch.zeros(2, dtype=torch.long)),
        lambda model, x, context: model.sample(2, context),
    )


def test_flows_compile():
    model = lvm.Dequantized(flow((1, 2, 3)), 4, noise((1, 2, 3), 4))
    assert_compiles(lvm.ELBO(model), model.sample(2))


def test_a_wrapped_vae_compiles():
    model, context = lvm.Dequantized(vae(PAIR, 3), 4), torch.tensor([0, 2])
    assert_compiles(lvm.IWAE(model, 2), model.sample(2, context), context)
