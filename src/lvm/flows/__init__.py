"""Normalising flows: invertible maps with known log-determinants."""

from lvm.flows.affine import AffineAutoregressive, AffineCoupling, autoregressive, coupling
from lvm.flows.base import Bijection, Chain, Transformed

__all__ = ["AffineAutoregressive", "AffineCoupling", "Bijection", "Chain", "Transformed", "autoregressive", "coupling"]
