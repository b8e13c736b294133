"""Latent-variable and autoregressive generative models, with parts that you can swap."""

from lvm import (
    data,
    distributions,
    evaluation,
    experiment,
    flows,
    functional,
    information,
    likelihoods,
    nn,
    objectives,
    plot,
    quantizers,
    testing,
    training,
)
from lvm.data import binarize, to_levels
from lvm.decoders import Decoder
from lvm.encoders import FlowEncoder, GaussianEncoder, VonMisesFisherEncoder
from lvm.evaluation import latent_usage, log_likelihood
from lvm.models import (
    VAE,
    VQVAE,
    VQVAE2,
    AutoEncoder,
    StackedVAE,
    TopDownLayer,
    TopDownVAE,
    TwoLevelPrior,
    conv_hierarchy,
)
from lvm.objectives import ELBO, IWAE, MaximumLikelihood, VQLoss
from lvm.priors import CorrelatedPrior, FlowPrior, MixturePrior, SphericalPrior, StandardNormal, VampPrior
from lvm.quantizers import Quantized, VectorQuantizer, code_usage
from lvm.training import fit, load_weights, save_weights

__all__ = [
    "ELBO",
    "IWAE",
    "VAE",
    "VQVAE",
    "VQVAE2",
    "AutoEncoder",
    "CorrelatedPrior",
    "Decoder",
    "FlowEncoder",
    "FlowPrior",
    "GaussianEncoder",
    "MaximumLikelihood",
    "MixturePrior",
    "Quantized",
    "SphericalPrior",
    "StackedVAE",
    "StandardNormal",
    "TopDownLayer",
    "TopDownVAE",
    "TwoLevelPrior",
    "VQLoss",
    "VampPrior",
    "VectorQuantizer",
    "VonMisesFisherEncoder",
    "binarize",
    "code_usage",
    "conv_hierarchy",
    "data",
    "distributions",
    "evaluation",
    "experiment",
    "fit",
    "flows",
    "functional",
    "information",
    "latent_usage",
    "likelihoods",
    "load_weights",
    "log_likelihood",
    "nn",
    "objectives",
    "plot",
    "quantizers",
    "save_weights",
    "testing",
    "to_levels",
    "training",
]
