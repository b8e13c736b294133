import belief_nets
import pytest
import torch
from contracts import all_examples
from linear_gaussian import Affine, exact_log_likelihood, one_layer, two_layers
from torch import nn
from torch.distributions import Exponential, MultivariateNormal, kl_divergence

import lvm


def true_posterior(model, x):
    weight, bias = model.decoder.weight.detach(), model.decoder.bias.detach()
    precision = torch.eye(2) + weight.T @ weight
    return MultivariateNormal((x - bias) @ weight @ precision.inverse(), precision_matrix=precision)


def test_both_gaps_of_a_linear_gaussian_model_have_their_closed_forms(float64):
    model = one_layer()
    model.decoder.weight.data = torch.tensor([[2.0, 1.0], [1.0, 1.5], [0.0, 0.5]])
    x = model.sample(8)
    posterior, encoder, truth = true_posterior(model, x), model.encoder(x), exact_log_likelihood(model, x)
    best = MultivariateNormal(posterior.loc, posterior.precision_matrix[0].diag().reciprocal().diag())
    amortized = truth - kl_divergence(MultivariateNormal(encoder.loc, encoder.variance[0].diag()), posterior).detach()
    local = truth - kl_divergence(best, posterior)

    result = lvm.evaluation.amortization_gap(model, x)
    torch.testing.assert_close(result.local.values, local, atol=0.08, rtol=0)
    assert result.gap == pytest.approx((local - amortized).mean().item(), rel=0.04) and result.gap > 3
    assert result.likelihood.mean == pytest.approx(truth.mean().item(), abs=0.1) and (truth - local).mean() > 0.3

    z = lvm.evaluation.local_posterior(model, x).infer(4000).latents[0]
    torch.testing.assert_close((z.mean(0), z.std(0)), (best.mean, best.stddev), atol=0.05, rtol=0)


class Exact(nn.Module):
    def __init__(self, posterior):
        super().__init__()
        self.forward = lambda x: posterior(x)


def test_a_perfect_encoder_has_no_gap_even_if_it_is_correlated(float64):
    model = one_layer()
    model.decoder.weight.data = torch.tensor([[2.0, 1.0], [1.0, 1.5], [0.0, 0.5]])
    model.encoder = Exact(lambda x: true_posterior(model, x))
    assert abs(lvm.evaluation.amortization_gap(model, model.sample(8), 200, steps=60).gap) < 0.02


def test_a_narrow_encoder_that_is_far_off_is_mended(float64):
    model = lvm.VAE(Affine(1, 1, scale=0.05, gain=0.0), Affine(1, 1), lvm.StandardNormal(1))
    x = torch.tensor([[3.0]])
    truth = torch.distributions.Normal(model.decoder.bias, (1 + model.decoder.weight**2).sqrt()).log_prob(x)
    model.encoder.bias.data.fill_(2.5)
    assert lvm.evaluation.amortization_gap(model, x).local.mean == pytest.approx(truth.item(), abs=0.03)


def test_a_hierarchy_stays_between_its_encoder_and_the_truth_and_nothing_changes(float64):
    model = two_layers()
    x, state = model.sample(8), torch.get_rng_state()
    with torch.inference_mode():
        result = lvm.evaluation.amortization_gap(model, x.clone(), 400, steps=60)
    assert result.amortized.mean + 0.5 < result.local.mean < exact_log_likelihood(model, x).mean()
    assert model.training and all(p.grad is None for p in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["categorical", "stacked"])
def test_discrete_latents_reach_the_best_factorized_posterior(kind, float64):
    model, x = belief_nets.MODELS[kind](), torch.tensor([[1, 0, 1]], dtype=torch.uint8)
    p, q = (table.detach() for table in belief_nets.tables(model, x))
    variables, classes = (2, 3) if kind == "categorical" else (3, 2)
    states, factors = (
        torch.eye(classes)[all_examples((variables,), classes)],
        torch.full((variables, classes), 1 / classes),
    )
    for variable in list(range(variables)) * 30:  # coordinate ascent, in closed form
        factors[variable] = 1
        factors[variable] = (((states * factors).sum(2).prod(1) * p.log()) @ states[:, variable]).softmax(0)
    best = (states * factors).sum(2).prod(1)
    amortized, local = ((table * (p / table).log()).sum().item() for table in (q, best))
    result = lvm.evaluation.amortization_gap(model, x.expand(20, 3), 200, steps=100)
    assert (result.amortized.mean, result.local.mean) == pytest.approx((amortized, local), abs=0.06)
    assert result.gap > 0.2


def far_apart():
    decoder = lvm.Decoder(nn.Linear(16, 1, bias=False), lvm.likelihoods.Gaussian(0.15))
    decoder.net.weight.data.copy_(torch.arange(16))
    model = lvm.VAE(lvm.discrete.CategoricalEncoder(nn.Linear(1, 16)), decoder, lvm.discrete.CategoricalPrior(16))
    model.encoder.net.weight.data.zero_()
    return model


def test_a_mixture_with_a_fair_encoder_has_its_exact_gap():
    """The ELBO loses hundreds of nats at a far component, so the least mass left on one would hide the gap."""
    model, centres = far_apart(), torch.arange(16.0)
    model.encoder.net.weight.data, model.encoder.net.bias.data = 6 * centres[:, None], -3 * centres**2
    x = model.sample(50)
    result = lvm.evaluation.amortization_gap(model, x, 200)
    assert (
        result.local.mean == pytest.approx(lvm.evaluation.enumerated_log_likelihood(model, x).mean, abs=0.1)
        and result.gap > 1
    )


def test_a_value_of_probability_zero_is_refused_rather_than_reported_as_no_gap():
    model = far_apart()
    model.prior.logits.data[0] = model.encoder.net.bias.data[0] = -torch.inf
    with pytest.raises(ValueError, match="finite logit"):
        lvm.evaluation.amortization_gap(model, torch.arange(16.0)[:, None])


def test_each_point_finds_its_own_among_many_far_apart_components():
    model = far_apart()
    z = lvm.evaluation.local_posterior(model, torch.arange(16.0)[:, None], steps=40, samples=32, lr=1.0).infer(100)
    assert z.latents[0].mean(0).diag().min() > 0.5


def test_real_and_discrete_layers_may_mix(float64):
    upper = lvm.VAE(lvm.discrete.CategoricalEncoder(nn.Linear(2, 3)), Affine(3, 2), lvm.discrete.CategoricalPrior(3))
    model = lvm.StackedVAE(Affine(3, 2), Affine(2, 3), upper)
    x = model.sample(8)
    truth = lvm.log_likelihood(model, x, 5000, proposal="prior").mean
    result = lvm.evaluation.amortization_gap(model, x, 400, steps=100)
    assert truth - 0.3 < result.local.mean < truth and result.likelihood.mean == pytest.approx(truth, abs=0.05)


class Positive(nn.Module):
    def forward(self, *x):
        return Exponential(torch.ones(*(len(item) for item in x), 2))


def test_constrained_latents_are_refused():
    with pytest.raises(ValueError, match="unconstrained"):
        lvm.evaluation.amortization_gap(lvm.VAE(Positive(), Affine(2, 3), Positive()), torch.ones(2, 3))
