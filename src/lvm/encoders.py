"""Encoders: parts that give q(z | x)."""

from torch import Tensor, nn
from torch.distributions import Distribution

from lvm.distributions import diagonal_normal
from lvm.functional import positive
from lvm.nn import Rescale
from lvm.parts import NetworkPart


class GaussianEncoder(NetworkPart):
    """A diagonal Gaussian given its input. It also serves as p(z₁ | z₂) between the layers of a hierarchy.

    Args:
        net: returns twice the latents on axis 1: the means, then raw scales, whose softplus is the standard deviation.
        levels: if given, pixels with so many levels are mapped onto −1..1 first. Give it for all but binary data.

    Example:
        >>> import torch
        >>> GaussianEncoder(nn.Linear(5, 2 * 3))(torch.zeros(4, 5)).sample().shape
        torch.Size([4, 3])
    """

    def __init__(self, net: nn.Module, levels: int | None = None) -> None:
        super().__init__(net)
        self.rescale = nn.Identity() if levels is None else Rescale(levels)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Distribution:
        output = self.run(self.rescale(x), context)
        if output.ndim < 2 or output.shape[1] % 2:
            raise ValueError(
                f"GaussianEncoder expects twice the latents on axis 1 (means, then raw scales), "
                f"but its network gave shape {tuple(output.shape)}."
            )
        loc, raw_scale = output.chunk(2, 1)
        return diagonal_normal(loc, positive(raw_scale))
