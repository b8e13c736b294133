"""Normalising flows: invertible maps with known log-determinants."""

from lvm.flows.base import Bijection, Chain, Transformed

__all__ = ["Bijection", "Chain", "Transformed"]
