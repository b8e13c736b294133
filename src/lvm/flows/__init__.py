"""Normalizing flows: invertible maps with known log-determinants."""

from lvm.flows.affine import AffineAutoregressive, AffineCoupling, autoregressive, coupling
from lvm.flows.base import Bijection, Chain, Transformed
from lvm.flows.images import MixtureCoupling, image_flow
from lvm.flows.logistic import Logit

__all__ = [
    "AffineAutoregressive",
    "AffineCoupling",
    "Bijection",
    "Chain",
    "Logit",
    "MixtureCoupling",
    "Transformed",
    "autoregressive",
    "coupling",
    "image_flow",
]
