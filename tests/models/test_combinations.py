"""Prior × posterior × decoder × objective: each combination works throughout, or is refused with the reason."""

import itertools

import pytest
import torch
from contracts import all_examples, assert_compiles, assert_runs_on_fake_devices
from torch import nn

import lvm
from lvm import flows
from lvm.likelihoods import Bernoulli, Gaussian
from lvm.nn import MLP
from lvm.objectives import FreeBits, Reconstruction, Warmup

SHAPE = (1, 2, 2)
ENCODERS = {
    "gaussian": lambda: lvm.GaussianEncoder(MLP(SHAPE, [4], 4)),
    "iaf": lambda: lvm.FlowEncoder(MLP(SHAPE, [4], 6), 2, flows.autoregressive(2, 2, (4,), context=2)),
    "coupling": lambda: lvm.FlowEncoder(MLP(SHAPE, [4], 4), 2, flows.coupling(2, 2, (4,))),
    "sphere": lambda: lvm.encoders.VonMisesFisherEncoder(MLP(SHAPE, [4], 2), 2, kappa=0.5),
}
PRIORS = {
    "standard": lambda encoder: lvm.StandardNormal(2),
    "mixture": lambda encoder: lvm.MixturePrior(2, 3),
    "vamp": lambda encoder: lvm.VampPrior(encoder, SHAPE, 3, levels=2),
    "flow": lambda encoder: lvm.FlowPrior(2, flows.autoregressive(2, 2, (4,))),
    "correlated": lambda encoder: lvm.priors.CorrelatedPrior(2, 0.3),
    "sphere": lambda encoder: lvm.priors.SphericalPrior(2),
}
DECODERS = {
    "independent": lambda: lvm.Decoder(MLP(2, [4], SHAPE), Bernoulli()),
    "pixelcnn": lambda: lvm.Decoder(MLP(2, [], (2, 2, 2)), lvm.PixelCNN(SHAPE, Bernoulli(), 4, 1, latents=(2, 2, 2))),
}
OBJECTIVES = {
    "elbo": lambda model: lvm.ELBO(model, beta=Warmup(2)),
    "iwae": lambda model: lvm.IWAE(model, 3),
}


def build(prior, encoder, decoder):
    made = ENCODERS[encoder]()
    return lvm.VAE(made, DECODERS[decoder](), PRIORS[prior](made))


def refusal(prior, encoder):
    if prior == "vamp":
        return "slow direction" if encoder == "iaf" else None
    return "unit sphere" if (prior == "sphere") != (encoder == "sphere") else None


@pytest.mark.parametrize(
    ("prior", "encoder", "decoder", "objective"), [*itertools.product(PRIORS, ENCODERS, DECODERS, OBJECTIVES)]
)
def test_it_trains_evaluates_samples_and_reloads(prior, encoder, decoder, objective, tmp_path):
    model, x = build(prior, encoder, decoder), all_examples(SHAPE, 2)
    options = {"steps": 3, "batch_size": 4, "lr": 0.02, "progress": False}
    if reason := refusal(prior, encoder):
        with pytest.raises(ValueError, match=reason):
            lvm.fit(OBJECTIVES[objective](model), x, **options)
        with pytest.raises(ValueError, match=reason):
            lvm.log_likelihood(model, x, samples=2)
        return
    start = [parameter.clone() for parameter in model.parameters()]
    lvm.fit(OBJECTIVES[objective](model), x, out=tmp_path, **options)
    assert not any(map(torch.equal, start[:2] + start[-1:], [*model.parameters()][:2] + [*model.parameters()][-1:]))
    again = build(prior, encoder, decoder)
    lvm.load_weights(again, tmp_path)
    assert torch.equal(*(lvm.log_likelihood(each, x, samples=2).values for each in (model, again)))
    # The evaluator and the sampler speak of one distribution: it sums to 1, and has the samples' mean.
    probabilities = lvm.log_likelihood(model, x, samples=1000).values.exp()
    assert probabilities.sum().item() == pytest.approx(1, abs=0.12)
    expected = probabilities @ x.flatten(1).double() / probabilities.sum()
    torch.testing.assert_close(model.sample(1000).flatten(1).double().mean(0), expected, rtol=0, atol=0.08)
    assert model.reconstruct(x).shape == x.shape


def two_level_pixel_vae():
    lower_prior = lvm.PixelCNN((2, 2, 2), Gaussian("per-pixel"), 4, 1, latents=2)
    upper = lvm.VAE(lvm.GaussianEncoder(MLP((2, 2, 2), [], 4)), lower_prior, lvm.StandardNormal(2))
    decoder = lvm.GatedPixelCNN(SHAPE, Bernoulli(), 4, 1, latents=(2, 2, 2))
    return lvm.StackedVAE(lvm.GaussianEncoder(MLP(SHAPE, [], (4, 2, 2))), decoder, upper)


def test_a_two_level_pixel_vae_sums_to_one():
    model, x = two_level_pixel_vae(), all_examples(SHAPE, 2)
    for encoder in (model.encoder, model.prior.encoder):  # proposals wider than the priors
        encoder.net.output.weight.data.zero_()
        encoder.net.output.bias.data.chunk(2)[1].fill_(0.9)
    assert lvm.log_likelihood(model, x, samples=2000).values.exp().sum().item() == pytest.approx(1, abs=0.05)


PORTABLE = {
    "vamp": lambda: lvm.IWAE(build("vamp", "gaussian", "independent"), 2),
    "flows": lambda: lvm.ELBO(build("flow", "iaf", "independent"), beta=Warmup(4, to=FreeBits(0.1))),
    "coupling, correlated": lambda: lvm.IWAE(build("correlated", "coupling", "independent"), 2),
    "delta": lambda: lvm.ELBO(build("correlated", "gaussian", "independent"), beta=Warmup(2, period=3)),
    "sphere": lambda: lvm.ELBO(build("sphere", "sphere", "independent")),
    "pixel vae": lambda: lvm.ELBO(two_level_pixel_vae()),
    "top-down": lambda: lvm.IWAE(lvm.models.conv_hierarchy(SHAPE, Bernoulli(), (2,), channels=4, latents=1), 2),
    "auto-encoder": lambda: Reconstruction(lvm.models.AutoEncoder(MLP(SHAPE, [], 2), DECODERS["independent"]())),
}


@pytest.mark.parametrize("name", PORTABLE)
def test_fake_devices_and_full_graph_compile(name):
    def use(model, x, context):
        return [model.reconstruct(x), None if name == "auto-encoder" else model.sample(2)]

    assert_runs_on_fake_devices(PORTABLE[name], lambda: (torch.ones(3, *SHAPE, dtype=torch.uint8), None), use)
    assert_compiles(PORTABLE[name](), torch.ones(3, *SHAPE, dtype=torch.uint8))


def test_the_pixelcnn_auto_encoder_reconstructs_and_claims_nothing_more():
    decoder = lvm.GatedPixelCNN(SHAPE, Bernoulli(), 8, 1, latents=4)
    model, x = lvm.models.AutoEncoder(MLP(SHAPE, [], 4), decoder), all_examples(SHAPE, 2)[[0, 5, 6, 15]]
    run = lvm.fit(Reconstruction(model), x, steps=150, lr=0.02, progress=False)
    assert torch.equal(model.reconstruct(x), x.float()) and "train/bound" not in run.history[-1]
    for claim in (lambda: lvm.log_likelihood(model, x), lambda: lvm.ELBO(model)(x), lambda: model.sample(1)):
        with pytest.raises(TypeError, match="no prior"):
            claim()


def test_zuko_flows_serve_as_prior_and_posterior(float64):
    validate = torch.distributions.Distribution._validate_args
    import zuko  # which turns torch's validation off

    torch.distributions.Distribution.set_default_validate_args(validate)

    class ZukoEncoder(nn.Module):
        def __init__(self):
            super().__init__()
            maf = zuko.flows.MAF(2, context=3, transforms=1, hidden_features=[8])
            self.net, self.flow = MLP(SHAPE, [], 3), zuko.flows.Flow(maf.transform.inv, maf.base)

        def forward(self, x):
            return self.flow(self.net(x))

    model = lvm.VAE(ZukoEncoder(), DECODERS["independent"](), zuko.flows.NSF(2, transforms=1, hidden_features=[8]))
    x = all_examples(SHAPE, 2)
    for objective in (lvm.ELBO(model), lvm.IWAE(model, 3), lvm.IWAE(model, 3, "dreg")):
        lvm.fit(objective, x, steps=3, progress=False)
    assert lvm.log_likelihood(model, x, samples=3000).values.exp().sum().item() == pytest.approx(1, abs=0.06)
    assert model.sample(3).shape == (3, *SHAPE) and model.reconstruct(x).shape == x.shape
    assert not lvm.testing.check_prior(model.prior, samples=3000).undecided.keys() - {"device"}
