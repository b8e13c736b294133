import itertools
import math

import numpy as np
import pytest
import torch
from contracts import assert_compiles, assert_runs_on_fake_devices
from hypothesis import given
from hypothesis import strategies as st
from linear_gaussian import Affine, mixture, one_layer, two_layers
from scipy import special, stats
from torch import nn
from torch.distributions import MultivariateNormal, Normal

import lvm
from lvm.objectives import BetaRamp, BetaTCVAE, Capacity
from lvm.objectives.total_correlation import aggregate_terms, aggregate_weights

SHAPE = (1, 4, 3)
TERMS = ("information", "total_correlation", "marginal_kl")


def image_vae(latents=(3,), context=None):
    encoder = lvm.nn.MLP(SHAPE, [8], (2 * latents[0], *latents[1:]), context=context)
    decoder = lvm.Decoder(lvm.nn.MLP(latents, [8], SHAPE, context=context), lvm.likelihoods.Bernoulli())
    return lvm.VAE(lvm.GaussianEncoder(encoder), decoder, lvm.StandardNormal(latents))


def images(n):
    return torch.randint(2, (n, *SHAPE), dtype=torch.uint8)


def seeded(objective, *batch):
    torch.manual_seed(1)
    return objective(*batch)


OBJECTIVES = {
    "capacity": lambda model: lvm.ELBO(model, beta=Capacity(5, steps=8, beta=3)),
    "ramp": lambda model: lvm.ELBO(model, beta=BetaRamp(8, 2, steps=4)),
    "total correlation": lambda model: BetaTCVAE(model, 50, alpha=0.5, gamma=2),
    "annealed total correlation": lambda model: BetaTCVAE(model, 50, annealing=BetaRamp(8, 0, steps=4)),
}
each_objective = pytest.mark.parametrize("make", OBJECTIVES.values(), ids=OBJECTIVES)


@each_objective
def test_the_bound_is_the_plain_elbo(make):
    model, x = image_vae(), images(6)
    estimate, plain = seeded(make(model), x), seeded(lvm.ELBO(model), x)
    assert torch.equal(estimate.bound, plain.bound) and estimate.metrics["kl"] == plain.metrics["kl"]
    assert abs(estimate.loss - plain.loss) > 0.01


@each_objective
def test_runs_on_fake_devices(make):
    assert_runs_on_fake_devices(lambda: make(image_vae()), lambda: (images(4), None), lambda *_: [])


@each_objective
def test_compiles(make):
    assert_compiles(make(image_vae()), images(4))


def test_the_capacity_rises_by_updates_and_not_by_calls_and_then_stays():
    objective, x = lvm.ELBO(image_vae(), beta=Capacity(6, steps=3, beta=10)), images(5)
    for capacity in (0, 2, 4, 6, 6):
        for _ in range(2):
            loss, _, metrics = objective(x)
            assert loss.item() == pytest.approx(metrics["distortion"] + 10 * abs(metrics["kl"] - capacity))
        objective.advance()


@pytest.mark.parametrize(("kl", "slope"), [(1.0, -7), (3.0, 7)])
def test_the_capacity_pulls_the_kl_of_all_layers_from_either_side(kl, slope):
    weight, layers = Capacity(6, steps=1, beta=7), (torch.full((2,), kl, requires_grad=True), torch.tensor(kl))
    weight.advance()
    (loss := weight(layers)).backward()
    assert loss == 21 and layers[0].grad.tolist() == [slope, slope]


def test_beta_falls_to_its_end_and_stays():
    objective, x = lvm.ELBO(image_vae(), beta=BetaRamp(10, 4, steps=2)), images(5)
    for beta in (10, 7, 4, 4):
        assert seeded(objective, x).loss == seeded(lvm.ELBO(objective.model, beta=beta), x).loss
        objective.advance()


def test_a_resumed_run_goes_on_with_its_capacity(tmp_path):
    x, options = images(20), {"batch_size": 10, "schedule": None, "progress": False}
    objectives = []
    for folder, steps in (("whole", 6), ("parts", 2), ("parts", 6)):
        torch.manual_seed(0)
        objectives.append(OBJECTIVES["capacity"](image_vae()))
        lvm.fit(objectives[-1], x, out=tmp_path / folder, steps=steps, **options)
    assert objectives[2].weight.step == 6
    torch.testing.assert_close(objectives[0].state_dict(), objectives[2].state_dict(), rtol=0, atol=0)


def test_an_example_weighs_itself_on_the_diagonal():
    expected = torch.tensor([[0.1, 0.45, 0.45], [0.45, 0.1, 0.45], [0.45, 0.45, 0.1]])
    torch.testing.assert_close(aggregate_weights(3, 10), expected)


@given(st.integers(2, 64), st.integers(0, 10**9))
def test_each_row_of_weights_sums_to_one(batch, others):
    weights = aggregate_weights(batch, batch + others)
    torch.testing.assert_close(weights.sum(1), torch.ones(batch))
    assert weights.diagonal().tolist() == pytest.approx([1 / (batch + others)] * batch, rel=1e-5)


def test_the_aggregate_density_is_unbiased_over_all_batches(float64):
    scores = torch.randn(6, 6, 2)
    estimates = []
    for others in itertools.combinations(range(1, 6), 2):
        rows = [others[0], 0, others[1]]
        information, _ = aggregate_terms(scores[rows][:, rows], 6)
        estimates.append((scores[0, 0].sum() - information[1]).exp())
    assert torch.stack(estimates).mean().item() == pytest.approx(scores[0].sum(1).exp().mean().item())


def test_a_batch_of_all_the_data_gives_the_terms_of_the_mixture(float64):
    model, x = one_layer(), 4 * torch.randn(5, 3)
    estimate = seeded(BetaTCVAE(model, 5, 7, alpha=0.5, gamma=2, samples=3), x)
    z = seeded(model.infer, x, 3).latents[0].detach().numpy()
    q = model.encode(x)
    scores = np.stack([stats.norm(m, s).logpdf(z) for m, s in zip(q.loc.detach(), q.scale.detach(), strict=True)])
    aggregate = special.logsumexp(scores.sum(-1), 0, 1 / 5)
    information = np.mean([scores[i, :, i].sum(-1) - aggregate[:, i] for i in range(5)])
    correlation = (aggregate - special.logsumexp(scores, 0, 1 / 5).sum(-1)).mean()
    marginal = estimate.metrics["kl"].item() - information - correlation
    assert [estimate.metrics[name].item() for name in TERMS] == pytest.approx([information, correlation, marginal])
    expected = estimate.metrics["distortion"].item() + 0.5 * information + 7 * correlation + 2 * marginal
    assert estimate.loss.item() == pytest.approx(expected)


def test_annealing_raises_all_three_weights_until_it_ends(float64):
    model, x = one_layer(), 4 * torch.randn(5, 3)
    objective = BetaTCVAE(model, 20, 3, alpha=0.5, gamma=2, annealing=BetaRamp(8, 0, steps=2))
    for more in (8, 4, 0, 0):
        fixed = BetaTCVAE(model, 20, 3 + more, alpha=0.5 + more, gamma=2 + more)
        torch.testing.assert_close(seeded(objective, x), seeded(fixed, x))
        objective.advance()


@pytest.mark.parametrize("name", ["alpha", "beta", "gamma"])
def test_a_weight_that_is_assigned_counts_like_one_that_was_given(name, float64):
    model, x = one_layer(), 4 * torch.randn(5, 3)
    objective = BetaTCVAE(model, np.int64(20))
    setattr(objective, name, 5.0)
    torch.testing.assert_close(seeded(objective, x), seeded(BetaTCVAE(model, 20, **{name: 5.0}), x))


def test_several_draws_of_a_top_down_layer_get_the_terms_of_the_whole_data(float64):
    model = lvm.models.deep_hierarchy(SHAPE, lvm.likelihoods.Bernoulli(), (0, 1), channels=4, latents=1)
    nn.init.normal_(model.layers[0].posterior.net.mix.weight, std=0.3)
    x = torch.randint(2, (5, *SHAPE))
    z, q = seeded(model.infer, x, 3).latents[0].detach().numpy(), model.encode(x)[0]
    pairs = zip(q.mean.detach(), q.stddev.detach(), strict=True)
    scores = np.stack([stats.norm(m, s).logpdf(z) for m, s in pairs]).reshape(5, 3, 5, -1)
    correlation = special.logsumexp(scores.sum(-1), 0, 1 / 5) - special.logsumexp(scores, 0, 1 / 5).sum(-1)
    estimate = seeded(BetaTCVAE(model, 5, samples=3), x)
    assert estimate.metrics["total_correlation"].item() == pytest.approx(correlation.mean())


def test_annealing_gets_the_kl_of_each_dimension(float64):
    model, x = one_layer(), torch.randn(5, 3)
    floored = BetaTCVAE(model, 20, annealing=lvm.objectives.FreeBits(100, "dimension"))
    added = seeded(floored, x).loss - seeded(BetaTCVAE(model, 20), x).loss
    assert added.item() == pytest.approx(100 * model.encode(x).mean.shape[1])


class Blur(nn.Module):
    def forward(self, x):
        return Normal(x, 0.5)


def test_the_terms_meet_the_closed_forms_of_a_gaussian_aggregate():
    covariance = np.array([[1.5, 1.2], [1.2, 1.5]])
    objective = BetaTCVAE(lvm.VAE(Blur(), Affine(2, 2), lvm.StandardNormal(2)), 100_000)
    x = MultivariateNormal(torch.zeros(2), torch.tensor(covariance).float()).sample((12, 400))
    found = np.mean([[metrics[name] for name in TERMS] for _, _, metrics in map(objective, x)], 0)
    volume = math.log(np.linalg.det(covariance + 0.25 * np.eye(2)))
    exact = [volume / 2 - math.log(0.25), math.log(1.75) - volume / 2, 0.75 - math.log(1.75)]
    assert found == pytest.approx(exact, abs=0.05)


def test_the_gradient_is_that_of_the_loss(float64):
    objective, x = BetaTCVAE(one_layer(), 20, alpha=0.3, samples=2), 3 * torch.randn(4, 3)
    assert torch.autograd.gradcheck(lambda x: seeded(objective, x).loss, x.requires_grad_())


@pytest.mark.parametrize("make_model", [one_layer, mixture])
def test_weights_of_one_give_the_elbo_under_any_prior(make_model):
    model, x = make_model(), torch.randn(5, 3)
    assert seeded(BetaTCVAE(model, 100, beta=1), x).loss == seeded(lvm.ELBO(model), x).loss


def test_spatial_latents_count_as_their_flattened_dimensions():
    spatial, flat, batch = image_vae((2, 3, 1), context=2), image_vae((6,), context=2), (images(4), torch.arange(4) % 2)
    flat.load_state_dict(spatial.state_dict())
    torch.testing.assert_close(*(seeded(BetaTCVAE(model, 30), *batch) for model in (spatial, flat)))


def test_one_dimension_has_no_total_correlation():
    assert BetaTCVAE(image_vae((1,)), 30)(images(4)).metrics["total_correlation"].abs() < 1e-6


def test_sorted_validation_data_has_the_information_of_its_clusters():
    """The posteriors are two far Gaussians, so I(x; z) is ln 2. A batch from one cluster alone would show none."""
    net = nn.Linear(1, 2)
    net.load_state_dict({"weight": torch.tensor([[20.0], [0.0]]), "bias": torch.zeros(2)})
    decoder = lvm.Decoder(nn.Linear(1, 1), lvm.likelihoods.Gaussian())
    objective = BetaTCVAE(lvm.VAE(lvm.GaussianEncoder(net), decoder, lvm.StandardNormal(1)), 400)
    x = (torch.arange(400)[:, None] >= 200).float()
    run = lvm.fit(objective, x, x, steps=1, lr=0.0, progress=False)
    assert run.best["valid/information"] == pytest.approx(math.log(2), abs=0.03)


def test_a_batch_of_one_is_refused_in_training_but_ends_no_validation():
    objective = BetaTCVAE(image_vae(), 8)
    with pytest.raises(ValueError, match="at least 2, got 1"):
        objective(images(1))
    run = lvm.fit(objective, images(8), images(5), epochs=1, batch_size=4, progress=False)
    assert math.isfinite(run.history[-1]["valid/bound"]) and math.isfinite(run.history[-1]["train/total_correlation"])


class Correlated(nn.Module):
    def forward(self, x):
        return MultivariateNormal(x[:, :2], torch.tensor([[1.0, 0.5], [0.5, 1.0]]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BetaTCVAE(one_layer(), 3), "data_size=3"),
        (lambda: BetaTCVAE(one_layer(), 6.0), "number of training examples"),
        (lambda: BetaTCVAE(one_layer(), 10, beta=-1), "beta must be"),
        (lambda: BetaTCVAE(two_layers(), 10), "one layer"),
        (lambda: BetaTCVAE(lvm.VAE(Correlated(), Affine(2, 3), lvm.StandardNormal(2)), 10), "MultivariateNormal"),
        (lambda: Capacity(math.nan, 10), "nats must be"),
        (lambda: Capacity(5, 0), "at least 1 step"),
    ],
)
def test_what_would_give_a_wrong_loss_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()(torch.randn(4, 3))
