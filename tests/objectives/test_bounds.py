import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from linear_gaussian import MODELS, exact_log_likelihood, one_layer
from scipy import integrate, special, stats
from torch import nn
from torch.distributions import Independent, Laplace, Normal

import lvm
from lvm.functional import gaussian_kl, importance_bound


class Fixed(nn.Module):
    """The same distribution, whatever comes in."""

    def __init__(self, family, shape, *parameters):
        super().__init__()
        self.family, self.shape, self.values = family, shape, parameters

    def forward(self, *inputs):
        shape = (len(inputs[0]), *self.shape) if inputs else self.shape
        return self.family(*(torch.full(shape, value) for value in self.values))


def blank_vae(encoder=None, prior=None):
    decoder = Fixed(lvm.likelihoods.Bernoulli().forward, (784,), 0.0)
    return lvm.VAE(encoder or Fixed(Normal, (20,), 1.0, 1.0), decoder, prior or lvm.StandardNormal(20))


@pytest.mark.parametrize("batch", [1, 7, 20])
@pytest.mark.parametrize("samples", [1, 3])
def test_terms_are_summed_in_an_example_and_averaged_once(batch, samples):
    estimate = lvm.ELBO(blank_vae(), samples)(torch.randint(2, (batch, 784)))
    assert estimate.loss.item() == pytest.approx(553.4274, abs=1e-3)
    assert estimate.metrics["kl"].item() == pytest.approx(10)
    assert estimate.metrics["distortion"].item() == pytest.approx(784 * math.log(2))


def test_beta_weighs_the_loss_and_never_the_bound():
    estimate = lvm.ELBO(blank_vae(), beta=4)(torch.ones(2, 784))
    assert estimate.loss.item() == pytest.approx(583.4274, abs=1e-3)
    assert estimate.bound.tolist() == pytest.approx([-553.4274] * 2, abs=1e-3)
    assert estimate.metrics["kl"].item() == pytest.approx(10)


def test_the_importance_bound_and_its_gradient():
    log_weights = torch.tensor([[0.0], [math.log(3)]], requires_grad=True)
    bound = importance_bound(log_weights)
    bound.backward()
    assert bound.item() == pytest.approx(math.log(2))
    assert log_weights.grad.flatten().tolist() == pytest.approx([0.25, 0.75])


@given(st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=20))
def test_the_importance_bound_lies_between_the_mean_and_the_largest(values):
    bound = importance_bound(torch.tensor(values, dtype=torch.float64)[:, None]).item()
    assert bound == pytest.approx(special.logsumexp(values, b=1 / len(values)), abs=1e-9)
    assert sum(values) / len(values) - 1e-9 <= bound <= max(values) + 1e-9


@given(st.floats(-3, 3), st.floats(0.2, 3), st.floats(-3, 3), st.floats(0.2, 3))
def test_the_gaussian_kl_equals_its_integral(loc, scale, prior_loc, prior_scale):
    def integrand(noise):
        z = loc + scale * noise
        return math.exp(-(noise**2) / 2) * (((z - prior_loc) / prior_scale) ** 2 - noise**2) / 2

    truth = integrate.quad(integrand, -12, 12)[0] / math.sqrt(2 * math.pi) + math.log(prior_scale / scale)
    arguments = torch.tensor([loc, scale, prior_loc, prior_scale], dtype=torch.float64)
    assert gaussian_kl(*arguments).item() == pytest.approx(truth, abs=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_bounds_tighten_towards_the_likelihood(name, float64):
    model = MODELS[name]()
    x = model.sample(4)
    many = x.repeat(5000, 1)
    with torch.no_grad():
        elbo, sampled, five, fifty = (
            objective(many).bound.mean().item()
            for objective in (
                lvm.ELBO(model, 10),
                lvm.ELBO(model, 10, gradient="stl"),
                lvm.IWAE(model, 5),
                lvm.IWAE(model, 50),
            )
        )
    truth = exact_log_likelihood(model, x).mean().item()
    assert elbo == pytest.approx(sampled, abs=0.03)  # a closed form where it does not apply would show here
    assert elbo + 0.1 < five < fifty - 0.02 and truth - 0.1 < fifty < truth


def test_the_bound_still_samples_in_eval_mode():
    model = one_layer().eval()
    model.encoder = Fixed(Normal, (2,), 0.0, 2.0)
    x = torch.zeros(4000, 3)
    assert model.infer(x).latents[0].std().item() == pytest.approx(2, rel=0.05)
    assert lvm.ELBO(model).eval()(x).bound.std() > 0.5


def test_any_registered_closed_form_is_used():
    model = blank_vae(Fixed(Laplace, (20,), 1.0, 0.5), Fixed(lambda *p: Independent(Laplace(*p), 1), (20,), 0.0, 2.0))
    q, p = stats.laplace(1, 0.5), stats.laplace(0, 2)
    truth = 20 * integrate.quad(lambda z: q.pdf(z) * (q.logpdf(z) - p.logpdf(z)), -15, 15, points=[0, 1])[0]
    assert lvm.ELBO(model)(torch.ones(1, 784)).metrics["kl"].item() == pytest.approx(truth, rel=1e-5)


def test_a_subclass_with_another_density_does_not_inherit_the_closed_form():
    class Shifted(Normal):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    model = blank_vae(prior=Fixed(Shifted, (20,), 0.0, 1.0))  # the same density as q, though not the same parameters
    assert lvm.ELBO(model)(torch.ones(3, 784)).metrics["kl"].item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lvm.IWAE(one_layer(), 0), ValueError, "from 1 up"),
        (lambda: lvm.IWAE(one_layer(), 5, gradient="stl"), ValueError, "'dreg', 'pathwise'"),
        (lambda: lvm.ELBO(one_layer(), beta=-1), ValueError, "at least 0"),
        (lambda: lvm.ELBO(nn.Linear(1, 1)), TypeError, "MaximumLikelihood"),
        (lambda: lvm.MaximumLikelihood(one_layer()), TypeError, "ELBO"),
    ],
)
def test_senseless_objectives_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
