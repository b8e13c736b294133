"""Models: parts joined into something that can be scored and sampled."""

from lvm.models.base import LatentBase
from lvm.models.stacked import StackedVAE
from lvm.models.vae import VAE

__all__ = ["VAE", "LatentBase", "StackedVAE"]
