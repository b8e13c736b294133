"""Measuring a trained model. Nothing here changes the model or torch's random state."""

from lvm.evaluation.baseline import independent_pixels
from lvm.evaluation.information import Information, encoder_information, mutual_information
from lvm.evaluation.likelihood import LogLikelihood, log_likelihood
from lvm.evaluation.usage import LayerUsage, activity, latent_usage

__all__ = [
    "Information",
    "LayerUsage",
    "LogLikelihood",
    "activity",
    "encoder_information",
    "independent_pixels",
    "latent_usage",
    "log_likelihood",
    "mutual_information",
]
