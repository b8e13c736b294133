"""Objectives: thin modules that own a model and turn a batch into a loss, a bound and metrics."""

from lvm.objectives.base import MaximumLikelihood, Objective
from lvm.objectives.elbo import ELBO
from lvm.objectives.iwae import IWAE
from lvm.objectives.weighting import Beta, KLWeight

__all__ = ["ELBO", "IWAE", "Beta", "KLWeight", "MaximumLikelihood", "Objective"]
