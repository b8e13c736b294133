import pytest
import torch
from linear_gaussian import mixture, one_layer

import lvm
from lvm.objectives import FreeBits, Warmup


def weights_over(warmup, steps):
    objective, found = lvm.ELBO(one_layer(), beta=warmup), []
    for _ in range(steps):
        objective(torch.zeros(1, 3))  # a pass alone moves nothing
        found.append(warmup((torch.ones(()),)).item())
        objective.advance()
    return found


def test_warmup_is_linear_or_cyclical_and_is_saved():
    assert weights_over(Warmup(4, to=2.0), 6) == [0, 0.5, 1, 1.5, 2, 2]
    cyclical = Warmup(2, period=4)
    assert weights_over(cyclical, 5) == [0, 0.5, 1, 1, 0]
    resumed = Warmup(2, period=4)
    resumed.load_state_dict(cyclical.state_dict())
    assert weights_over(resumed, 2) == [0.5, 1]


@pytest.mark.parametrize(("per", "value", "slopes"), [("dimension", 3.5, [0, 1, 0]), ("layer", 3.1, [1, 1, 0])])
def test_free_bits_floor_each_group(per, value, slopes):
    kl = torch.tensor([0.1, 2.5, 0.2], requires_grad=True)
    weighted = FreeBits(0.5, per)((kl[:2], kl[2:]))
    weighted.backward()
    assert weighted.item() == pytest.approx(value) and kl.grad.tolist() == slopes


def test_free_bits_floor_the_batch_mean_and_not_each_example():
    model, x = one_layer(), torch.tensor([[0.0] * 3, [30.0] * 3])
    kl = [lvm.ELBO(model)(row[None]).metrics["kl"].item() for row in x]
    floor = 0.9 * sum(kl) / 2
    assert kl[0] < floor
    estimate = lvm.ELBO(model, beta=FreeBits(floor))(x)
    assert (estimate.loss - estimate.metrics["distortion"]).item() == pytest.approx(sum(kl) / 2, rel=1e-3)


@pytest.mark.parametrize("nats", [-1.0, float("inf"), float("nan")])
def test_a_floor_that_is_no_number_of_nats_is_refused(nats):
    with pytest.raises(ValueError, match="nats must be a finite number of at least 0"):
        FreeBits(nats)


def test_free_bits_by_dimension_are_refused_where_the_kl_does_not_split():
    with pytest.raises(ValueError, match="per='layer'"):
        lvm.ELBO(mixture(), beta=FreeBits(0.1, "dimension"))(torch.zeros(2, 3))


@pytest.mark.parametrize("weight", [Warmup(10), Warmup(2, period=5), FreeBits(50), FreeBits(9, "dimension")])
def test_no_remedy_changes_the_bound_or_the_metrics(weight):
    model, x, estimates = one_layer(), torch.randn(4, 3), []
    for beta in (1.0, weight):
        torch.manual_seed(1)
        estimates.append(lvm.ELBO(model, beta=beta)(x))
    torch.testing.assert_close(estimates[0][1:], estimates[1][1:])
    assert estimates[0].loss != estimates[1].loss
