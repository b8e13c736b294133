import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lvm
from lvm.models import deep_hierarchy


def shaken(model, by=0.2):
    for parameter in model.parameters():
        parameter.data += by * torch.randn_like(parameter)
    return model


@given(st.integers(1, 9), st.integers(1, 9), st.lists(st.integers(0, 2), max_size=3), st.booleans())
def test_any_size_and_depth(height, width, finer, conditional):
    shape, labels, layers = (3, height, width), torch.tensor([0, 2]) if conditional else None, [*finer, 1]
    widths, likelihood = range(2, 2 + len(layers)), lvm.likelihoods.LogisticMixture(8, 1)
    model = deep_hierarchy(shape, likelihood, layers, channels=widths, latents=1, context=3 if conditional else None)
    x = model.sample(2, labels)
    inference = model.infer(x, 3, labels)
    assert x.shape == model.reconstruct(x, labels).shape == (2, *shape) and len(inference.latents) == sum(layers)
    rescored = model.score_posterior(model.observe(x, labels), inference.latents, labels)
    torch.testing.assert_close(rescored, inference.log_posterior)
    torch.testing.assert_close(model.score_joint(x, inference.latents, labels).log_prior, inference.log_prior)
    lvm.IWAE(model, 2)(x, labels).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_likelihood_sums_to_one_and_is_the_frequency_of_the_samples():
    model = shaken(deep_hierarchy((1, 2, 2), lvm.likelihoods.Bernoulli(), (1, 2), channels=4, latents=1), 0.1)
    images = torch.tensor(list(itertools.product((0, 1), repeat=4)), dtype=torch.uint8).reshape(16, 1, 2, 2)
    probabilities = lvm.log_likelihood(model, images, 3000).values.exp().float()
    frequencies = (model.sample(30_000)[:, None] == images).flatten(2).all(2).float().mean(0)
    assert probabilities.max() > 2 * probabilities.min() and probabilities.sum().item() == pytest.approx(1, abs=0.02)
    torch.testing.assert_close(probabilities, frequencies, rtol=0, atol=0.008)


def test_a_posterior_that_adds_nothing_is_its_prior_wherever_that_is():
    model = shaken(deep_hierarchy((1, 4, 4), lvm.likelihoods.Bernoulli(), (2, 1), channels=4))
    for layer in model.layers:
        for parameter in layer.posterior.parameters():
            parameter.data.zero_()
    assert lvm.ELBO(model)(model.sample(3)).metrics["kl"].item() == pytest.approx(0, abs=1e-4)


def test_forty_layers_train_on_large_images_with_finite_steps():
    likelihood = lvm.likelihoods.LogisticMixture(256, 1)
    model = deep_hierarchy((3, 64, 64), likelihood, (2, 6, 8, 8, 8, 4, 4), channels=4, latents=1)
    objective, optimizer = lvm.ELBO(model), torch.optim.Adam(model.parameters(), 0.01)
    x, losses = torch.arange(0, 256, 4, dtype=torch.uint8).expand(1, 3, 64, 64), []
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(objective(x).loss)
        losses[-1].backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
        optimizer.step()
    assert len(model.layers) == 40 and losses[-1] < losses[0]


def test_each_stage_of_coarse_to_fine_reads_only_its_resolution_and_those_above():
    model = shaken(deep_hierarchy((1, 8, 8), lvm.likelihoods.Bernoulli(), (2, 0, 1, 2), channels=4))
    x = model.sample(3)
    before = model.coarse_to_fine(x)
    assert before.shape == (3, 3, 1, 8, 8)
    torch.testing.assert_close(before[:, -1], model.reconstruct(x))
    shaken(model.layers[2].posterior)
    assert (model.coarse_to_fine(x) != before).transpose(0, 1).flatten(1).any(1).tolist() == [False, True, True]


def test_it_loads_from_a_file(tmp_path):
    model = shaken(deep_hierarchy((1, 5, 4), lvm.likelihoods.Bernoulli(), (1, 1), channels=4, checkpoint=True))
    lvm.save(model, tmp_path / "deep.safetensors")
    loaded, x = lvm.load(tmp_path / "deep.safetensors"), model.sample(3)
    assert loaded.checkpoint and torch.equal(loaded.reconstruct(x), model.reconstruct(x))


def test_wrong_arguments_and_priors_are_named():
    shape, likelihood = (1, 4, 4), lvm.likelihoods.Bernoulli()
    with pytest.raises(ValueError, match="each of the 2 resolutions"):
        deep_hierarchy(shape, likelihood, (1, 1), channels=(4, 4, 4))
    with pytest.raises(ValueError, match="coarsest"):
        deep_hierarchy(shape, likelihood, (1, 0))
    with pytest.raises(ValueError, match="Gaussian prior"):
        lvm.models.RelativePosterior(shape, 1)(torch.zeros(2, *shape), prior=torch.distributions.Laplace(0.0, 1.0))


class Wrapper(torch.nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, *inputs, **keywords):
        return self.part(*inputs, **keywords)


def test_a_wrapper_that_keeps_the_prior_from_a_relative_posterior_is_refused():
    model = deep_hierarchy((1, 4, 4), lvm.likelihoods.Bernoulli(), (1, 1), channels=4)
    model.layers[0].posterior = Wrapper(model.layers[0].posterior)
    with pytest.raises(ValueError, match="must declare the argument `prior`"):
        lvm.ELBO(model)(torch.zeros(2, 1, 4, 4))
