"""The importance-weighted autoencoder (Burda, Grosse and Salakhutdinov, 2016), with one stochastic layer or two."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import nn

import lvm


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 3000

    layers: Literal[1, 2] = 1
    """Stochastic layers: 50 latents, or 100 below 50."""
    samples: int = 5
    """Importance samples for each training example: the paper's k."""
    gradient: Literal["dreg", "pathwise"] = "dreg"
    """The doubly reparameterized gradient (DReG), or the paper's plain reparameterization."""
    encoder_lr: float | None = None
    """The encoders' learning rate, if not --lr. Under SOAP, a quarter of --lr suits them."""


def make_model(shape: Sequence[int], levels: int | None, layers: int = Settings.layers) -> lvm.VAE:
    mlp = partial(lvm.nn.MLP, activation=nn.Tanh)
    likelihood = lvm.likelihoods.for_levels(levels)
    latents = 50 if layers == 1 else 100
    encoder = lvm.GaussianEncoder(mlp(shape, [200, 200], 2 * latents), None if levels == 2 else levels)
    decoder = lvm.Decoder(mlp(latents, [200, 200], likelihood.parameter_shape(shape)), likelihood)
    if layers == 1:
        return lvm.VAE(encoder, decoder, lvm.StandardNormal(50))
    upper = lvm.VAE(  # a model of z₁, which serves as its prior
        encoder=lvm.GaussianEncoder(mlp(100, [100, 100], 2 * 50)),  # q(z₂ | z₁)
        decoder=lvm.GaussianEncoder(mlp(50, [100, 100], 2 * 100)),  # p(z₁ | z₂)
        prior=lvm.StandardNormal(50),
    )
    return lvm.StackedVAE(encoder, decoder, upper)


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("iwae", settings)
    data = experiment.data
    model = experiment.build(make_model)
    model.decoder.start_at(data.train.mean())
    encoders = [part.encoder for part in model.modules() if isinstance(part, lvm.VAE)]
    rates = None if settings.encoder_lr is None else dict.fromkeys(encoders, settings.encoder_lr)
    experiment.fit(lvm.IWAE(model, settings.samples, settings.gradient), rates=rates)
    experiment.report(model)


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
