"""A very deep VAE (Child, 2021): many small layers of latents, from a coarse map down to the image's full size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import lvm


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 1000

    batch_size: int = 16
    lr: float = 4e-3
    valid_size: int | None = 300
    eval_size: int | None = 500
    eval_samples: int = 50
    layers: tuple[int, ...] = (0, 1, 2, 2)
    """Stochastic layers at the image's full size, at half of it, and so on."""
    channels: tuple[int, ...] = (16, 24, 32, 32)
    """The width of the networks: one number, or one for each resolution."""
    latents: tuple[int, ...] = (2,)
    """The channels of each latent map: one number, or one for each resolution."""
    components: int = 3
    """Logistics in each pixel's mixture, above 2 levels."""
    warmup: int = 200
    """Updates over which the KL's weight rises to 1 (KL annealing), so that all layers come into use."""
    free_bits: float = 0.0
    """Nats of each layer's KL that cost nothing in training, so that an unused layer has the chance to learn."""
    checkpoint: bool = False
    """Activation checkpointing: less memory for more time."""


def make_model(
    shape: Sequence[int],
    levels: int | None,
    layers: Sequence[int] = Settings.layers,
    channels: Sequence[int] = Settings.channels,
    latents: Sequence[int] = Settings.latents,
    components: int = Settings.components,
) -> lvm.TopDownVAE:
    likelihood = lvm.likelihoods.for_levels(levels, components)
    return lvm.models.deep_hierarchy(shape, likelihood, layers, channels=channels, latents=latents)


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("deep_vae", settings)
    model = experiment.build(make_model)
    model.checkpoint = settings.checkpoint
    model.decoder.start_at(experiment.data.train.mean())
    weight = lvm.objectives.FreeBits(settings.free_bits) if settings.free_bits else 1.0
    experiment.fit(lvm.ELBO(model, beta=lvm.objectives.Warmup(settings.warmup, to=weight)))

    x = experiment.examples(model, 8).x
    stages = model.coarse_to_fine(x)  # a row for each image: the coarsest latents alone, ..., all of them, the image
    rows = torch.cat([stages, x[:, None].to(stages.dtype)], 1)
    lvm.plot.grid(rows.flatten(0, 1), experiment.path("resolutions.png"), levels=model.levels, columns=rows.shape[1])
    experiment.report(model)  # curves.png has the KL of each layer, from kl_1 nearest to the pixels


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
