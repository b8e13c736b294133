"""What every VAE must do, whatever its parts."""

import pytest
import torch
from contracts import assert_compiles, assert_runs_on_fake_devices
from hypothesis import given
from hypothesis import strategies as st

import lvm
from lvm import likelihoods
from lvm.nn import MLP, ConvDecoder, ConvEncoder

SHAPE = (3, 5, 4)


def mlp_vae(likelihood, prior=None, shape=SHAPE, latents=3, context=None):
    return lvm.VAE(
        lvm.GaussianEncoder(MLP(shape, [8], 2 * latents, context=context), likelihood.levels),
        lvm.Decoder(MLP(latents, [8], likelihood.parameter_shape(shape), context=context), likelihood),
        prior or lvm.StandardNormal(latents),
    )


def conv_vae(likelihood, shape=SHAPE, spatial=False, context=None):
    encoder = ConvEncoder(shape, 2 * 2, (4, 6), spatial=spatial, context=context)
    latent = (2, *encoder.output_shape[1:])
    decoder = ConvDecoder(latent, likelihood.parameter_shape(shape), (4, 6), context=context)
    return lvm.VAE(
        lvm.GaussianEncoder(encoder, likelihood.levels), lvm.Decoder(decoder, likelihood), lvm.StandardNormal(latent)
    )


def stacked(context=None):
    lower = mlp_vae(likelihoods.Bernoulli(), context=context)
    upper = mlp_vae(likelihoods.Gaussian("per-pixel"), shape=(3,), latents=2, context=context)
    return lvm.StackedVAE(lower.encoder, lower.decoder, upper)


MODELS = {
    "bernoulli": lambda: mlp_vae(likelihoods.Bernoulli()),
    "categorical, mixture prior": lambda: mlp_vae(likelihoods.Categorical(4), lvm.MixturePrior(3, 2)),
    "gaussian": lambda: mlp_vae(likelihoods.Gaussian()),
    "conv, discretized gaussian": lambda: conv_vae(likelihoods.DiscretizedGaussian(4, "per-pixel")),
    "spatial, logistic mixture, conditional": lambda: conv_vae(
        likelihoods.LogisticMixture(4, 2), spatial=True, context=3
    ),
    "two layers, conditional": lambda: stacked(context=3),
}
OBJECTIVES = {
    "elbo": lvm.ELBO,
    "stl": lambda model: lvm.ELBO(model, 2, beta=2, gradient="stl"),
    "score": lambda model: lvm.ELBO(model, 2, gradient="score"),
    "dreg": lambda model: lvm.IWAE(model, 3),
}


def batch_for(name, n=5):
    return torch.randint(2, (n, *SHAPE), dtype=torch.uint8), torch.randint(3, (n,)) if "conditional" in name else None


def use(model, x, context):
    z = model.encode(x, context).sample()
    return [
        model.infer(x, 2, context),
        model.decode(z, context).log_prob(x),
        model.sample(len(x), context),
        model.reconstruct(x, context),
    ]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_gets_a_finite_gradient(name, objective):
    model = MODELS[name]()
    estimate = OBJECTIVES[objective](model)(*batch_for(name))
    estimate.loss.backward()
    assert estimate.loss.shape == () and estimate.bound.shape == (5,) and not estimate.bound.requires_grad
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("objective", ["elbo", "dreg"])
@pytest.mark.parametrize("name", MODELS)
def test_fake_devices(name, objective):
    assert_runs_on_fake_devices(lambda: OBJECTIVES[objective](MODELS[name]()), lambda: batch_for(name), use)


@pytest.mark.parametrize(
    ("name", "objective"), [*zip(MODELS, ["elbo", "elbo", "stl", "score", "elbo", "dreg"], strict=True)]
)
def test_full_graph_compile(name, objective):
    assert_compiles(OBJECTIVES[objective](MODELS[name]()), *batch_for(name))


@pytest.mark.parametrize("name", MODELS)
def test_float64_and_autocast_keep_probabilities_wide(name):
    model, (x, context) = MODELS[name](), batch_for(name)
    with torch.autocast("cpu", torch.bfloat16):
        inference = model.infer(x, 2, context)
    assert {t.dtype for t in (inference.log_likelihood, *inference.log_prior, *inference.log_posterior)} == {
        torch.float32
    }
    assert lvm.IWAE(model.double(), 2)(x, context).bound.dtype == torch.float64
    assert model.reconstruct(x, context).dtype == torch.float64


@pytest.mark.parametrize("spatial", [False, True])
@pytest.mark.parametrize("shape", [(1, 7, 7), (3, 5, 9), (1, 1, 1), (3, 48, 40)])
def test_samples_have_the_size_of_the_data(shape, spatial):
    model = conv_vae(likelihoods.LogisticMixture(256, 2), shape, spatial)
    x = model.sample(2)
    assert x.shape == (2, *shape) and x.dtype == torch.uint8
    assert model.reconstruct(x).shape == x.shape and model.infer(x, 3).log_weights.isfinite().all()


@given(*[st.integers(1, 4)] * 4, st.booleans())
def test_no_axis_of_size_one_is_lost(batch, samples, channels, latents, vector):
    shape = (channels,) if vector else (channels, 2, 1)
    model = mlp_vae(likelihoods.Categorical(3), shape=shape, latents=latents)
    x = model.sample(batch)
    inference = model.infer(x, samples)
    assert x.shape == (batch, *shape) and inference.latents[0].shape == (samples, batch, latents)
    assert inference.log_likelihood.shape == inference.log_prior[0].shape == (samples, batch)
    assert lvm.ELBO(model, samples)(x).bound.shape == lvm.IWAE(model, samples)(x).bound.shape == (batch,)


def test_using_a_model_changes_neither_state_nor_modes():
    model = mlp_vae(likelihoods.Bernoulli())
    for part in (model.encoder, model.decoder):
        part.net.hidden.append(torch.nn.BatchNorm1d(8))
    model.prior.eval()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    modes = [module.training for module in model.modules()]
    x = model.sample(4)
    model.decode(model.encode(x).sample())
    model.reconstruct(x)
    lvm.log_likelihood(model, x, samples=3)
    lvm.evaluation.latent_usage(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
