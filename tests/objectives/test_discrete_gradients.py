import math

import pytest
import torch
from belief_nets import MODELS, categorical, stacked, tables
from contracts import all_examples, assert_compiles, assert_runs_on_fake_devices, assert_same_mean, gradients
from hypothesis import given
from hypothesis import strategies as st
from linear_gaussian import two_layers
from torch import nn

import lvm
from lvm.functional import vimco_signals
from lvm.objectives import Cooling

X = torch.tensor([[1, 0, 1]], dtype=torch.uint8)
K = 3
OBJECTIVES = {
    "nvil": lambda model: lvm.objectives.NVIL(model, lvm.nn.MLP(3, [4], 1), samples=2),
    "vimco": lambda model: lvm.VIMCO(model, K),
    "wake-sleep": lambda model: lvm.objectives.WakeSleep(model, 2),
    "reweighted": lambda model: lvm.objectives.ReweightedWakeSleep(model, K, sleep=0.25),
    "relaxed": lambda model: lvm.objectives.GumbelSoftmax(model, Cooling(2.0, 0.5, 10), samples=2),
    "straight-through": lambda model: lvm.objectives.GumbelSoftmax(model, 2.0, straight_through=True),
}


def exact_terms(model, name):
    """The expected bound, and a number whose gradient is the expected direction of ascent, summed over all states."""
    p, q = tables(model, X)
    elbo = (q * (p / q).log()).sum()
    picks = all_examples((K,), len(p))
    chance, weights = q[picks].prod(1), (p / q)[picks]
    bound = (chance * weights.mean(1).log()).sum()
    if name not in ("wake-sleep", "reweighted"):
        return (bound, bound) if name == "vimco" else (elbo, elbo)
    dreams = [tables(model, x) for x in all_examples((3,), 2)]
    sleep = sum((joint.detach() * posterior.log()).sum() for joint, posterior in dreams)
    if name == "wake-sleep":
        return elbo, (q.detach() * p.log()).sum() + sleep
    shares = (chance[:, None] * weights / weights.sum(1, keepdim=True)).detach()
    return bound, (shares * (p.log() + 0.75 * q.log())[picks]).sum() + 0.25 * sleep


@pytest.mark.parametrize("name", ["nvil", "vimco", "wake-sleep", "reweighted"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_expected_gradient_is_the_enumerated_one(kind, name, float64):
    model = MODELS[kind]()
    exact = torch.autograd.grad(-exact_terms(model, name)[1], list(model.parameters()))
    found = gradients(OBJECTIVES[name](model), X.expand(1000, 3), 30)
    assert_same_mean(found, {key: value.expand(30, *value.shape) for key, value in zip(found, exact, strict=True)})


def test_nvil_stays_unbiased_in_a_batch_of_one(float64):
    """A running mean that took in the current sample would shrink this gradient to nothing."""
    model = categorical()
    exact = torch.autograd.grad(-exact_terms(model, "nvil")[1], model.encoder.net.output.bias)[0]
    found = gradients(lvm.objectives.NVIL(model, samples=8, decay=0.0), X, 150)["encoder.net.output.bias"]
    assert_same_mean({"bias": found}, {"bias": exact.expand_as(found)})


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("kind", MODELS)
def test_the_bound_is_that_of_the_discrete_model(kind, name, float64):
    model = MODELS[kind]()
    estimate = OBJECTIVES[name](model)(X.expand(10_000, 3))
    assert not estimate.bound.requires_grad
    assert abs(estimate.bound.mean() - exact_terms(model, name)[0]) < 4 * estimate.bound.std() / 100
    p, q = tables(model, X)
    assert abs(estimate.metrics["distortion"] + estimate.metrics["kl"] + (q * (p / q).log()).sum()) < 0.1
    if name not in ("relaxed", "straight-through"):
        torch.testing.assert_close(estimate.loss, -estimate.bound.mean())


@pytest.mark.parametrize(
    "make", [lambda model: lvm.VIMCO(model, 3), lambda model: lvm.objectives.NVIL(model, samples=3)]
)
def test_score_gradients_of_continuous_latents_agree_with_pathwise_ones(make, float64):
    model = two_layers()
    objective, x = make(model), model.sample(1).expand(1000, 3)
    pathwise = lvm.IWAE(model, 3) if isinstance(objective, lvm.VIMCO) else lvm.ELBO(model, 3)
    assert_same_mean(gradients(objective, x, 30), gradients(pathwise, x, 30))


def test_each_of_nvils_baselines_cuts_the_variance():
    model = lvm.VAE(
        lvm.discrete.BernoulliEncoder(nn.Linear(30, 2)),
        lvm.Decoder(lvm.nn.MLP(2, [], 30), lvm.likelihoods.Bernoulli()),
        lvm.discrete.BernoulliPrior(2),
    )
    model.decoder.start_at(torch.full((30,), 0.1))
    x = (torch.rand(32, 30) < torch.rand(32, 1)).float()
    full = lvm.objectives.NVIL(model, lvm.nn.MLP(30, [], 1))
    optimizer = torch.optim.Adam(full.baseline.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        full(x).loss.backward()
        optimizer.step()
    objectives = (lvm.ELBO(model, gradient="score"), lvm.objectives.NVIL(model), full)
    plain, centred, both = (gradients(item, x, 20)["encoder.net.weight"].var(0).sum() for item in objectives)
    assert centred < plain / 3 and both < centred / 10


@given(st.lists(st.floats(-1e4, 1e4) | st.floats(-3, 3), min_size=2, max_size=6))
def test_vimco_signals_follow_their_definition(values):
    log_weights = torch.tensor(values, dtype=torch.float64)
    for k, signal in enumerate(vimco_signals(log_weights[:, None])[:, 0]):
        replaced = log_weights.clone()
        replaced[k] = (log_weights.sum() - log_weights[k]) / (len(values) - 1)
        assert abs(signal - (log_weights.logsumexp(0) - replaced.logsumexp(0))) < 1e-8


def test_vimco_signals_survive_a_dominant_weight_and_a_zero_one():
    signals = vimco_signals(torch.tensor([[0.0, 0.0], [-500.0, 0.0], [-500.0, -math.inf]]))
    expected = [[500 - math.log(3), math.log(2)], [0, math.log(2)], [0, math.log(2 / 3)]]
    torch.testing.assert_close(signals, torch.tensor(expected))


@pytest.mark.parametrize("make", [lvm.ELBO, lambda model: lvm.ELBO(model, gradient="stl"), lambda m: lvm.IWAE(m, 2)])
def test_a_pathwise_objective_is_refused_with_all_that_apply(make):
    with pytest.raises(ValueError) as refusal:
        make(stacked())(X)
    for name in ("VIMCO", "NVIL", "ReweightedWakeSleep", "WakeSleep", "GumbelSoftmax", "ELBO"):
        assert name in str(refusal.value) and hasattr(lvm.objectives, name)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: lvm.VIMCO(model, 1), "at least 2"),
        (lambda model: lvm.objectives.ReweightedWakeSleep(model, 1), "teaches q nothing"),
        (lambda model: lvm.objectives.ReweightedWakeSleep(model, 2, sleep=2), "share"),
        (lambda model: lvm.objectives.NVIL(model, decay=1), "decay"),
        (lambda model: lvm.objectives.NVIL(model, nn.Linear(3, 2))(X), "one number for each"),
        (
            lambda model: lvm.objectives.NVIL(model, nn.Sequential(model.encoder.net, nn.Linear(2, 1))),
            "shares parameters",
        ),
        (lambda model: lvm.objectives.GumbelSoftmax(model, 0), "above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(stacked())


def conditional():
    mlp = lambda inputs, outputs: lvm.nn.MLP(inputs, [], outputs, context=2)  # noqa: E731
    upper = lvm.VAE(
        lvm.discrete.CategoricalEncoder(mlp(2, 4)),
        lvm.discrete.BernoulliEncoder(mlp(4, 2)),
        lvm.discrete.CategoricalPrior(4),
    )
    return lvm.StackedVAE(
        lvm.discrete.BernoulliEncoder(mlp(3, 2)), lvm.Decoder(mlp(2, 3), lvm.likelihoods.Bernoulli()), upper
    )


def batch():
    return torch.ones(5, 3, dtype=torch.uint8), torch.ones(5, dtype=torch.int64)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_evaluation_changes_nothing_and_bad_data_is_refused(name):
    objective, (x, context) = OBJECTIVES[name](conditional()), batch()
    before = {key: value.clone() for key, value in objective.state_dict().items()}
    objective.eval()(x, context)
    torch.testing.assert_close(objective.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="0 or 1"):
        objective.train()(x / 2, context)


@pytest.mark.parametrize("name", ["nvil", "vimco", "wake-sleep", "reweighted", "straight-through"])
def test_runs_on_fake_devices(name):
    assert_runs_on_fake_devices(
        lambda: OBJECTIVES[name](conditional()), batch, lambda model, x, context: model.sample(5, context)
    )


@pytest.mark.parametrize("name", ["nvil", "vimco", "wake-sleep", "reweighted", "relaxed"])
def test_compiles(name):
    decoder = lvm.Decoder(nn.Linear(2, 3), lvm.likelihoods.Bernoulli())
    parts = (
        (lvm.discrete.CategoricalEncoder, lvm.discrete.CategoricalPrior)
        if name in ("vimco", "relaxed")
        else (lvm.discrete.BernoulliEncoder, lvm.discrete.BernoulliPrior)
    )
    assert_compiles(OBJECTIVES[name](lvm.VAE(parts[0](nn.Linear(3, 2)), decoder, parts[1](2))), batch()[0])
