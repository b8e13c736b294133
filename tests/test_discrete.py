import math

import pytest
import torch
from belief_nets import MODELS, exact_log_likelihood
from contracts import all_examples, assert_counts_fit, index_of
from scipy import special, stats
from torch import nn

import lvm
from lvm.discrete import Binary, OneHot
from lvm.distributions import closed_form_kl


@pytest.mark.parametrize("kind", MODELS)
def test_samples_follow_the_enumerated_likelihood(kind):
    model = MODELS[kind]()
    assert_counts_fit(index_of(model.sample(5000), 2), exact_log_likelihood(model, all_examples((3,), 2)).exp())


def test_divergences_equal_scipys_and_stay_finite_at_large_logits(float64):
    q, p = torch.randn(2, 4, 3)
    expected = stats.entropy(special.softmax(q.numpy(), 1), special.softmax(p.numpy(), 1), axis=1)
    assert OneHot(p).kl_from(OneHot(q)).numpy() == pytest.approx(expected)
    expected = stats.entropy(*(special.expit([logits.numpy(), -logits.numpy()]) for logits in (q, p)))
    assert Binary(p).kl_from(Binary(q)).numpy() == pytest.approx(expected)
    assert Binary(torch.tensor(900.0)).kl_from(Binary(torch.tensor(-900.0))) == 900
    masked = OneHot(torch.tensor([0.0, -math.inf]))
    assert OneHot(torch.zeros(2)).kl_from(masked) == pytest.approx(math.log(2))


@pytest.mark.parametrize(("family", "shape"), [("Bernoulli", (2, 3)), ("Categorical", (2,))])
def test_the_parts_offer_their_divergence_by_variable(family, shape):
    posterior = getattr(lvm.discrete, f"{family}Encoder")(lvm.nn.MLP(3, [], (2, 3)))(torch.randn(4, 3))
    prior = getattr(lvm.discrete, f"{family}Prior")((2, 3))()
    kl = closed_form_kl(posterior, prior, 5, 4)
    assert kl.shape == (5, 4, *shape)
    torch.testing.assert_close(kl[0].flatten(1).sum(1), prior.entropy() - posterior.entropy())  # the prior is uniform


@pytest.mark.parametrize("shape", [(1,), (4,), (1, 1), (2, 3, 4)])
@pytest.mark.parametrize(
    ("family", "each"), [("Bernoulli", lambda shape: 2), ("Categorical", lambda shape: shape[-1] ** (1 / shape[-1]))]
)
def test_parts_take_any_shape_and_score_whole_examples(family, each, shape):
    encoder = getattr(lvm.discrete, f"{family}Encoder")(lvm.nn.MLP(3, [], shape), levels=256)
    prior = getattr(lvm.discrete, f"{family}Prior")(shape, learned=False)
    posterior = encoder(torch.tensor([[0, 128, 255]], dtype=torch.uint8))
    z = posterior.sample((5,))
    assert z.shape == (5, 1, *shape) and z.dtype == torch.float32 and posterior.log_prob(z).shape == (5, 1)
    uniform = torch.full((5, 1), -math.prod(shape) * math.log(each(shape)))
    torch.testing.assert_close(prior().log_prob(z), uniform)
    assert not prior().log_prob(z).requires_grad


def test_logits_that_are_not_finite_give_a_loss_that_fit_can_skip():
    model = MODELS["categorical"]()
    nn.init.constant_(model.encoder.net.output.bias, math.nan)
    assert lvm.VIMCO(model, 2)(torch.ones(2, 3)).loss.isnan()


def test_a_discrete_posterior_with_a_continuous_prior_is_refused():
    model = MODELS["categorical"]()
    model.prior = lvm.StandardNormal((2, 3))
    for score in (lvm.VIMCO(model, 2), lvm.objectives.GumbelSoftmax(model), lambda x: lvm.log_likelihood(model, x, 2)):
        with pytest.raises(ValueError, match="bounds nothing"):
            score(torch.ones(2, 3))
