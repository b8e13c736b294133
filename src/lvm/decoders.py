"""Decoders: parts that give p(x | z)."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.distributions import Distribution

from lvm._calling import NetworkPart, call
from lvm.protocols import ContextLike, GivesStart, TakesStart, levels_of, offers, takes_context


class Decoder(NetworkPart):
    """A network followed by a likelihood.

    Args:
        net: returns the likelihood's parameters on axis 1, shaped ``likelihood.parameter_shape(data.shape)``.
        likelihood: one of `lvm.likelihoods`, or any callable from those parameters to a distribution. It gets the
            context if it declares one.
    """

    def __init__(self, net: nn.Module, likelihood: Callable[[Tensor], Distribution]) -> None:
        super().__init__(net)
        if isinstance(likelihood, type) or not callable(likelihood):
            raise TypeError(f"Decoder expects a likelihood such as lvm.likelihoods.Bernoulli(), got {likelihood!r}.")
        self.likelihood = likelihood

    @property
    def levels(self) -> int | None:
        return levels_of(self.likelihood)

    @property
    def takes_context(self) -> bool:
        return takes_context(self.net) or takes_context(self.likelihood)

    def forward(self, z: Tensor, context: ContextLike = None) -> Distribution:
        return call(self.likelihood, self.run(z, context), context=context)

    def start_at(self, mean: Tensor) -> None:
        """Set the output bias from the data's mean, ``data.train.mean()``.

        It needs one of lvm's likelihoods, and one of its networks, alone or last in an ``nn.Sequential``.
        """
        last = self.net[-1] if type(self.net) is nn.Sequential else self.net
        if not (offers(last, TakesStart) and offers(self.likelihood, GivesStart)):
            raise ValueError("start_at needs a network with set_output_bias and a likelihood with initial, as lvm's.")
        last.set_output_bias(self.likelihood.initial(mean))
