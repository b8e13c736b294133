"""The checks pass right parts and name the fault of wrong ones."""

import math

import pytest
import torch
from torch import distributions as D
from torch import nn

import lvm
from lvm.nn import MLP
from lvm.testing import check_decoder, check_encoder, check_prior


class Family(nn.Module):
    """A prior, or with an input a conditional part, from a function of a location and a scale."""

    def __init__(self, make, size=4):
        super().__init__()
        self.make, self.loc, self.log_scale = make, nn.Parameter(torch.randn(size)), nn.Parameter(torch.randn(size) / 3)

    def forward(self, *inputs):
        return self.make(sum(inputs, self.loc), self.log_scale.exp())


def shaken(module, amount=0.1):
    for parameter in module.parameters():
        parameter.data += amount * torch.randn_like(parameter)
    return module


RIGHT = {
    "normal": lambda: lvm.StandardNormal((2, 5, 5)),
    "mixture": lambda: lvm.MixturePrior(20, 5),
    "flow": lambda: shaken(lvm.FlowPrior(3, lvm.flows.autoregressive(3, hidden=(16,))), 0.2),
    "chain": lambda: lvm.priors.CorrelatedPrior((2, 2, 3), 0.9),
    "sphere": lambda: lvm.priors.SphericalPrior(5),
    "vamp": lambda: lvm.VampPrior(lvm.GaussianEncoder(MLP(6, [8], 4)), 6, 5, levels=2),
    "cauchy": lambda: Family(D.Cauchy, 20),
    "student": lambda: Family(lambda loc, scale: D.StudentT(torch.full_like(loc, 1.5), loc, scale)),
    "casts": lambda: Family(lambda loc, scale: D.Normal(loc.float(), scale.float())),
    "gamma": lambda: Family(lambda loc, scale: D.Gamma(loc.exp() + 1, scale)),
    "dirichlet": lambda: Family(lambda loc, scale: D.Dirichlet(loc.exp() + scale)),
    "sparse gamma": lambda: Family(lambda loc, scale: D.Gamma(0.1 + loc.sigmoid() / 10, scale)),
    "sparse dirichlet": lambda: Family(lambda loc, scale: D.Dirichlet(0.1 + (loc * scale).sigmoid() / 10)),
    "poisson": lambda: Family(lambda loc, scale: D.Poisson(loc.exp() + scale)),
    "one-hot": lambda: Family(lambda loc, scale: D.OneHotCategorical(logits=loc * scale)),
}


@pytest.mark.filterwarnings("ignore:Undecided")
@pytest.mark.parametrize("name", RIGHT)
def test_right_priors_pass(name):
    prior = RIGHT[name]()
    state, noise = {key: value.clone() for key, value in prior.state_dict().items()}, torch.get_rng_state()
    report = check_prior(prior, samples=6000)
    # Torch cannot draw a Dirichlet on a device that holds no values, and in older releases not a Gamma either.
    excused = {"device"} if name.endswith(("dirichlet", "gamma", "student")) else set()
    assert set(report.undecided) <= excused and len(report.passed) + len(report.undecided) == 5
    torch.testing.assert_close(prior.state_dict(), state, rtol=0, atol=0)
    assert prior.training and torch.equal(torch.get_rng_state(), noise)


def test_right_encoders_and_decoders_pass():
    x, z, label = torch.randint(2, (2, 1, 3, 3), dtype=torch.uint8), torch.randn(2, 3), torch.tensor([1, 0])
    iaf = shaken(lvm.FlowEncoder(MLP((1, 3, 3), [8], 10), 3, lvm.flows.autoregressive(3, hidden=(8,), context=4)))
    mixture = lvm.likelihoods.LogisticMixture(8, 2)
    reports = [
        check_encoder(lvm.GaussianEncoder(MLP((1, 3, 3), [8], 6, context=2)), x, label, samples=6000),
        check_encoder(iaf, x, samples=6000),
        check_encoder(lvm.encoders.VonMisesFisherEncoder(MLP((1, 3, 3), [8], 4), 4, kappa=7), x, samples=6000),
        check_decoder(lvm.Decoder(MLP(3, [8], (1, 10, 10)), lvm.likelihoods.Bernoulli()), z, samples=6000),
        check_decoder(lvm.Decoder(MLP(3, [8], mixture.parameter_shape((3, 1, 2))), mixture), z, samples=6000),
    ]
    assert all(len(report.passed) == 5 for report in reports)


def off_by(constant, family=D.Normal):
    return type("Off", (family,), {"log_prob": lambda self, value: family.log_prob(self, value) + constant})


def too_wide(factor, family=D.Normal):
    def rsample(self, shape=()):
        return self.loc + factor * (family.rsample(self, shape) - self.loc)

    return type("Wide", (family,), {"rsample": rsample, "sample": lambda self, shape=(): rsample(self, shape).detach()})


class SharedNoise(D.Normal):
    def sample(self, shape=()):
        noise = torch.randn(*shape, 1) + torch.randn(*shape, len(self.loc))
        return self.loc + self.scale * noise / math.sqrt(2)

    rsample = sample


class Summed(D.Normal):
    def log_prob(self, value):
        return super().log_prob(value).sum()


@pytest.mark.parametrize(
    ("make", "size", "fault"),
    [
        (off_by(0.5 * math.log(2 * math.pi)), 50, "Normalization"),
        (off_by(0.05), 2, "Normalization"),
        (off_by(-0.1, D.Cauchy), 10, "Normalization"),
        (too_wide(1.1), 2, "Sampler"),
        (too_wide(0.5), 50, "Sampler"),
        (too_wide(1.3, D.Cauchy), 5, "Sampler"),
        (type("Free", (D.Normal,), {"kl_from": lambda self, posterior: torch.zeros(1)}), 4, "Closed-form KL"),
        (SharedNoise, 4, "Sampler"),
        (Summed, 4, "Shapes"),
        (lambda loc, scale: loc, 4, "Shapes.*Distribution"),
        (lambda loc, scale: D.Normal(loc, scale.detach()), 4, "Gradients.*log_scale"),
        (lambda loc, scale: D.Normal(loc + torch.zeros(4), scale), 4, "Device"),
    ],
)
def test_wrong_priors_fail_by_name(make, size, fault):
    with pytest.raises(AssertionError, match=fault):
        check_prior(Family(make, size), samples=9000)


def test_a_tensor_that_would_not_be_saved_is_named():
    prior = Family(D.Normal)
    del prior.loc
    prior.loc = torch.randn(4)
    with pytest.raises(AssertionError, match="Save and load: loc"):
        check_prior(prior, samples=1000)


def test_wrong_encoders_and_decoders_fail_by_name():
    class Cut(D.Normal):
        def rsample(self, shape=()):
            return self.sample(shape)

    with pytest.raises(AssertionError, match="Gradients: rsample"):
        check_encoder(Family(Cut), torch.zeros(1, 4), samples=1000)

    class HalfCut(D.Normal):
        def rsample(self, shape=()):
            return self.loc + self.scale.detach() * torch.randn_like(self.loc.expand(*shape, *self.loc.shape))

    with pytest.raises(AssertionError, match="Gradients: rsample"):
        check_encoder(Family(lambda loc, scale: HalfCut(loc * scale, loc.exp())), torch.zeros(1, 4), samples=1000)
    with pytest.raises(AssertionError, match="others in its batch"):
        check_decoder(Family(lambda loc, scale: D.Normal(loc.flip(0), scale)), torch.randn(3, 4))
    with pytest.raises(AssertionError, match="Normalization"):
        check_decoder(Family(lambda loc, scale: off_by(0.1, D.Bernoulli)(logits=loc * scale)), torch.zeros(1, 4))


def test_it_says_so_where_it_cannot_decide():
    with pytest.warns(UserWarning, match="400 dimensions"):
        report = check_prior(lvm.priors.CorrelatedPrior(400, 0.9), samples=1500)
    assert list(report.undecided) == ["normalization and sampler"]
