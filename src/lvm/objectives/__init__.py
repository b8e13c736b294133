"""Objectives: thin modules that own a model and turn a batch into a loss, a bound and metrics."""

from lvm.objectives.base import MaximumLikelihood, Objective, Reconstruction
from lvm.objectives.elbo import ELBO
from lvm.objectives.iwae import IWAE
from lvm.objectives.quantized import VQLoss
from lvm.objectives.weighting import Beta, FreeBits, KLWeight, Warmup

__all__ = [
    "ELBO",
    "IWAE",
    "Beta",
    "FreeBits",
    "KLWeight",
    "MaximumLikelihood",
    "Objective",
    "Reconstruction",
    "VQLoss",
    "Warmup",
]
