"""The β-VAE (Higgins et al., 2017) on sprites: a heavier KL pushes each latent towards one factor of the data."""

from collections.abc import Sequence
from dataclasses import dataclass

import lvm


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 3000

    data: str = "sprites"
    batch_size: int = 32
    eval_size: int | None = 500
    eval_samples: int = 100
    beta: float = 4.0
    """The weight of the KL in the loss. The reported bound and likelihood never include it."""
    latents: int = 10


def make_model(shape: Sequence[int], levels: int | None, latents: int = 10) -> lvm.VAE:
    likelihood = lvm.likelihoods.for_levels(levels)
    channels = (8, 16, 32, 64)
    return lvm.VAE(
        lvm.GaussianEncoder(lvm.nn.ConvEncoder(shape, 2 * latents, channels), None if levels == 2 else levels),
        lvm.Decoder(lvm.nn.ConvDecoder(latents, likelihood.parameter_shape(shape), channels), likelihood),
        lvm.StandardNormal(latents),
    )


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("beta_vae", settings)
    data = experiment.data
    model = experiment.build(make_model, shape=data.shape, levels=data.levels, latents=settings.latents)
    model.decoder.start_at(data.train.mean())
    experiment.fit(lvm.ELBO(model, beta=settings.beta))

    (usage,) = lvm.latent_usage(model, experiment.valid, samples=2)
    busiest = usage.kl_by_dimension.argsort(descending=True)[:10].tolist()  # one in each row, from the top
    lvm.plot.traversals(model, experiment.examples(model, 1)[0], experiment.path("traversals.png"), busiest)
    experiment.report(model, kl_by_dimension=usage.kl_by_dimension)


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
