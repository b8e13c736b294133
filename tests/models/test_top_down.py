import numpy as np
import pytest
import torch
from contracts import assert_same_mean, gradients
from hypothesis import given
from hypothesis import strategies as st
from linear_gaussian import Affine
from scipy import stats
from torch import nn
from torch.distributions import Normal

import lvm


class Features(nn.Linear):
    def forward(self, x):
        return (0.3 * super().forward(x)).chunk(2, 1)


class Residual(nn.Module):
    """A posterior that shifts and widens its layer's prior, whose weights it shares."""

    def __init__(self, prior):
        super().__init__()
        self.prior, self.log_ratio = prior, nn.Parameter(torch.full((2,), 0.2))

    def forward(self, *inputs):
        p = self.prior(*inputs[:-1])
        return Normal(p.mean + inputs[-1], p.stddev * self.log_ratio.exp())


class Merge(nn.Linear):
    def forward(self, *inputs):
        return sum(inputs[:-1], super().forward(inputs[-1]))


def linear_hierarchy():
    layers = [
        lvm.models.TopDownLayer(p, Residual(p), Merge(2, 2, bias=False)) for p in (Affine(2, 2), lvm.StandardNormal(2))
    ]
    return lvm.TopDownVAE(Features(3, 4), layers, Affine(2, 3))


def marginal(model):
    """The state is s = T z₂, then s + M z₁ with z₁ = W s + b + noise."""
    lower, top = model.layers
    merge, spread = lower.merge.weight.detach().numpy(), top.merge.weight.detach().numpy()
    weight, bias, log_scale = (p.detach().numpy() for p in lower.prior.parameters())
    through = (np.eye(2) + merge @ weight) @ spread
    covariance = through @ through.T + merge @ np.diag(np.exp(2 * log_scale)) @ merge.T
    return stats.multivariate_normal(*model.decoder.push(merge @ bias, covariance))


def test_a_linear_hierarchy_meets_its_closed_form(float64):
    model = linear_hierarchy()
    x, truth = model.sample(20_000), marginal(model)
    assert x.T.cov().numpy() == pytest.approx(truth.cov, abs=0.06) and x.mean(0).numpy() == pytest.approx(
        truth.mean, abs=0.04
    )
    assert lvm.log_likelihood(model, x[:6], samples=50_000).values.numpy() == pytest.approx(
        truth.logpdf(x[:6]), abs=0.03
    )
    with torch.no_grad():
        closed, sampled = (lvm.ELBO(model, 4, gradient=kind)(x).metrics for kind in ("pathwise", "stl"))
    assert list(closed) == ["distortion", "kl", "kl_1", "kl_2"]
    torch.testing.assert_close(closed, sampled, rtol=0, atol=0.02)


def test_dreg_and_stl_are_unbiased_although_q_and_p_share_weights(float64):
    model = linear_hierarchy()
    x = model.sample(1).expand(500, 3)
    dreg, plain = (gradients(lvm.IWAE(model, 10, kind), x, 50) for kind in ("dreg", "pathwise"))
    assert_same_mean(dreg, plain)
    assert dreg["encoder.weight"].var(0).sum() < 0.5 * plain["encoder.weight"].var(0).sum()
    assert_same_mean(*(gradients(lvm.ELBO(model, gradient=kind), x, 50) for kind in ("stl", "pathwise")))


@given(st.integers(1, 9), st.integers(1, 9), st.lists(st.integers(0, 2), max_size=2), st.booleans())
def test_a_convolutional_hierarchy_takes_any_size_and_depth(height, width, finer, conditional):
    shape, labels = (3, height, width), torch.tensor([0, 2]) if conditional else None
    likelihood = lvm.likelihoods.LogisticMixture(8, 1)
    model = lvm.models.conv_hierarchy(
        shape, likelihood, [*finer, 1], channels=4, latents=1, context=3 if conditional else None
    )
    x = model.sample(2, labels)
    inference = model.infer(x, 3, labels)
    assert x.shape == model.reconstruct(x, labels).shape == (2, *shape) and len(inference.latents) == sum(finer) + 1
    rescored = model.score_posterior(model.observe(x, labels), inference.latents, labels)
    torch.testing.assert_close(rescored, inference.log_posterior)
    lvm.IWAE(model, 2)(x, labels).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_dropout_above_the_lowest_posterior_is_refused_under_dreg():
    model = linear_hierarchy()
    model.layers[1].merge = nn.Sequential(model.layers[1].merge, nn.Dropout(0.5))
    with pytest.raises(ValueError, match="dropout"):
        lvm.IWAE(model, 5)(torch.randn(8, 3))
