"""Measuring a trained model. Nothing here changes the model or torch's random state."""

from lvm.evaluation.baseline import independent_pixels
from lvm.evaluation.likelihood import LogLikelihood, log_likelihood
from lvm.evaluation.usage import LayerUsage, latent_usage

__all__ = ["LayerUsage", "LogLikelihood", "independent_pixels", "latent_usage", "log_likelihood"]
