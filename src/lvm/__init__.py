"""Latent-variable and autoregressive generative models, with parts that you can swap."""

from lvm import data, distributions, experiment, functional, likelihoods, nn, plot, training
from lvm.data import binarize, to_levels
from lvm.decoders import Decoder
from lvm.encoders import GaussianEncoder
from lvm.evaluation import latent_usage, log_likelihood
from lvm.models import VAE, StackedVAE
from lvm.objectives import ELBO, IWAE, MaximumLikelihood
from lvm.priors import MixturePrior, StandardNormal
from lvm.training import fit, load_weights, save_weights

__all__ = [
    "ELBO",
    "IWAE",
    "VAE",
    "Decoder",
    "GaussianEncoder",
    "MaximumLikelihood",
    "MixturePrior",
    "StackedVAE",
    "StandardNormal",
    "binarize",
    "data",
    "distributions",
    "experiment",
    "fit",
    "functional",
    "latent_usage",
    "likelihoods",
    "load_weights",
    "log_likelihood",
    "nn",
    "plot",
    "save_weights",
    "to_levels",
    "training",
]
