"""How the ELBO weighs its KL. A weight changes the loss, and never the reported bound."""

from torch import Tensor, nn

from lvm.protocols import Layers


class KLWeight(nn.Module):
    """Turns the KL into the scalar that joins the loss. One with a schedule also has ``advance()``."""

    def forward(self, kl: Layers) -> Tensor:
        """Take the batch-mean KL of each layer: by dimension where it has a closed form, else a scalar."""
        raise NotImplementedError


class Beta(KLWeight):
    """β × KL. Higgins et al. (2017), "β-VAE"."""

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        if not beta >= 0:
            raise ValueError(f"beta must be at least 0, got {beta}.")
        self.beta = float(beta)

    def forward(self, kl: Layers) -> Tensor:
        return self.beta * total(kl)


def total(kl: Layers) -> Tensor:
    """Sum the KL over layers and dimensions."""
    return sum((layer.sum() for layer in kl[1:]), kl[0].sum())
