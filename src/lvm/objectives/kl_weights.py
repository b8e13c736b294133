"""How the ELBO weighs its KL. A weight changes the loss, and never the reported bound."""

from typing import Literal

from torch import Tensor, nn

from lvm import ranks
from lvm._torch import check_weights
from lvm.functional import sum_layers, sum_trailing
from lvm.objectives.objective import Ramp
from lvm.protocols import Layers, declared


class KLWeight(nn.Module):
    """Turns the KL into the scalar that joins the loss. One with a schedule also has ``advance()``."""

    couples_examples = True
    """Whether it may be other than linear. In training it then gets the mean over all processes' examples."""

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and "couples_examples" not in vars(cls):  # a parent speaks only for its own formula
            cls.couples_examples = True

    def __call__(self, kl: Layers) -> Tensor:
        return super().__call__(*_pooled(self, (kl,)))

    def forward(self, kl: Layers) -> Tensor:
        """Take the batch-mean KL of each layer: by dimension where it has a closed form, else a scalar."""
        raise NotImplementedError


def _pooled(weight: nn.Module, inputs: tuple[Layers]) -> tuple[Layers]:
    pooled = weight.training and declared(weight, "couples_examples") and ranks.count() > 1
    return (tuple(map(ranks.batch_mean, inputs[0])),) if pooled else inputs


class Beta(KLWeight):
    """β × KL. Higgins et al. (2017), "β-VAE"."""

    couples_examples = False

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        check_weights(beta=beta)
        self.beta = float(beta)

    def forward(self, kl: Layers) -> Tensor:
        return total(kl) if self.beta == 1 else self.beta * total(kl)


def coupling(objective: nn.Module) -> str | None:
    """Return the class of a module by which an objective's loss is no mean over examples, if there is one."""
    return next((type(part).__name__ for part in objective.modules() if declared(part, "couples_examples")), None)


def total(kl: Layers) -> Tensor:
    """Sum the KL over layers and dimensions."""
    return sum_layers([layer.sum() if layer.ndim else layer for layer in kl])


class FreeBits(KLWeight):
    """Σ_groups max(nats, the group's batch-mean KL): below that floor, a group's KL costs nothing.

    Kingma et al. (2016), "Improved Variational Inference with Inverse Autoregressive Flow".

    Args:
        nats: the floor of each group.
        per: what a group is: a whole stochastic layer, or one of its dimensions (a channel, for spatial latents).
    """

    def __init__(self, nats: float, per: Literal["layer", "dimension"] = "layer") -> None:
        super().__init__()
        check_weights(nats=nats)
        if per not in ("layer", "dimension"):
            raise ValueError(f"FreeBits counts nats per 'layer' or 'dimension', got {per!r}.")
        self.nats, self.per = float(nats), per

    def forward(self, kl: Layers) -> Tensor:
        if self.per == "dimension" and any(layer.ndim == 0 for layer in kl):
            raise ValueError(
                "Free bits per dimension need a KL in closed form that splits by dimension, which this prior, "
                "posterior and gradient do not give. Use FreeBits(nats, per='layer')."
            )
        groups = (layer.sum() if self.per == "layer" else sum_trailing(layer) for layer in kl)
        return total(tuple(group.clamp(min=self.nats) for group in groups))


class Warmup(Ramp, KLWeight):
    """KL annealing: raises the KL's weight linearly from 0, once or in cycles.

    Bowman et al. (2016), "Generating Sentences from a Continuous Space";
    Fu et al. (2019), "Cyclical Annealing Schedule".

    Args:
        steps: updates until the weight is whole.
        period: if given, the weight falls back to 0 after each ``period`` updates (cyclical annealing).
        to: the β or the `KLWeight` that is reached.
    """

    couples_examples = False  # the weight that it holds speaks for itself

    def __init__(self, steps: int, period: int | None = None, to: float | KLWeight = 1.0) -> None:
        super().__init__(steps)
        if period is not None and period < steps:
            raise ValueError(f"Warmup needs a period no shorter than its steps, got {period} and {steps}.")
        self.period, self.weight = period, as_weight(to)

    def forward(self, kl: Layers) -> Tensor:
        step = self.step if self.period is None else self.step % self.period
        return self.weight(kl) * step.clamp(max=self.steps) / self.steps


class Capacity(Ramp, KLWeight):
    """β |KL − C|, where the capacity C rises in a straight line from 0 to ``nats`` over ``steps`` updates.

    Burgess et al. (2018), "Understanding disentangling in β-VAE", who call the weight γ. The KL is the batch mean,
    summed over layers and dimensions.

    Examples:
        >>> import torch
        >>> weight = Capacity(nats=20, steps=4, beta=100)
        >>> weight.advance()
        >>> weight((torch.tensor([1.0, 2.0]),))  # C = 5
        tensor(200.)
    """

    def __init__(self, nats: float, steps: int, beta: float = 100.0) -> None:
        super().__init__(steps)
        check_weights(nats=nats, beta=beta)
        self.nats, self.beta = float(nats), float(beta)

    def forward(self, kl: Layers) -> Tensor:
        rate = total(kl)
        return self.beta * (rate - self.nats * self.progress(rate.dtype)).abs()


class BetaRamp(Ramp, KLWeight):
    """β × KL, where β goes in a straight line from ``start`` to ``end`` over ``steps`` updates.

    From a high start the latents wake one at a time, as under a rising `Capacity`, and the loss ends as a β-VAE's.

    Examples:
        >>> import torch
        >>> weight = BetaRamp(start=32, end=4, steps=2)
        >>> weight.advance()
        >>> weight((torch.tensor(1.0),))
        tensor(18.)
    """

    couples_examples = False

    def __init__(self, start: float, end: float, steps: int) -> None:
        super().__init__(steps)
        check_weights(start=start, end=end)
        self.start, self.end = float(start), float(end)

    def forward(self, kl: Layers) -> Tensor:
        rate = total(kl)
        return (self.end + (self.start - self.end) * (1 - self.progress(rate.dtype))) * rate


def as_weight(beta: float | KLWeight) -> KLWeight:
    """Return a `KLWeight` as it is, and a number as a `Beta`. Any other module is treated as a `KLWeight` is."""
    if isinstance(beta, nn.Module) and not isinstance(beta, KLWeight):
        vars(beta)["couples_examples"] = getattr(beta, "couples_examples", True)
        beta.register_forward_pre_hook(_pooled)
    return beta if isinstance(beta, nn.Module) else Beta(beta)
