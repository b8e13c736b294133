"""The β-VAE (Higgins et al., 2017) on sprites: a heavier KL pushes each latent towards one factor of the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

import lvm
from lvm.evaluation import beta_vae_metric, embeddings, factor_information, mutual_information_gap
from lvm.nn import MLP, ConvDecoder, ConvEncoder
from lvm.objectives import BetaRamp, BetaTCVAE, Capacity


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 1200

    data: str = "sprites"
    """sprites, the path of the dSprites .npz file, or any other images, which have no factors to test."""
    batch_size: int = 64
    lr: float = 4e-3
    optimizer: Literal["adam", "soap"] = "soap"
    eval_size: int | None = 500
    eval_samples: int = 32
    beta: float = 4.0
    """The weight of the penalty in the loss. The reported bound and likelihood never include it."""
    penalty: Literal["kl", "capacity", "total-correlation"] = "kl"
    """What β weighs: the KL, its distance from a rising capacity (try --beta 100), or its total correlation."""
    start_beta: float | None = None
    """A β above 1 falls from here, so that position is learned first. By default pixels / 40; 0 keeps β constant."""
    capacity: float = 15.0
    """With --penalty capacity, the KL to reach, in nats."""
    ramp_steps: int = 400
    """Updates until the weight has fallen to β, or the capacity has risen."""
    latents: int = 10
    """The number of latent dimensions."""
    channels: tuple[int, ...] = (32, 32, 64, 64)
    """The widths of the convolutions, each of which halves the image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_beta is not None and not 0 <= self.start_beta < math.inf:
            raise ValueError(f"--start-beta must be a finite number of at least 0, got {self.start_beta}.")


def make_model(
    shape: Sequence[int],
    levels: int | None,
    latents: int = Settings.latents,
    channels: Sequence[int] = Settings.channels,
) -> lvm.VAE:
    """Convolutions of stride 2, two dense layers of 256 units, and their mirror image, after Burgess et al. (2018)."""
    likelihood = lvm.likelihoods.for_levels(levels)
    encoder = nn.Sequential(ConvEncoder(shape, 256, channels, blocks=0), nn.SiLU(), MLP(256, [256], 2 * latents))
    pixels = ConvDecoder(256, likelihood.parameter_shape(shape), channels, blocks=0)
    return lvm.VAE(
        lvm.GaussianEncoder(encoder, None if levels == 2 else levels),
        lvm.Decoder(nn.Sequential(MLP(latents, [256], 256), nn.SiLU(), pixels), likelihood),
        lvm.StandardNormal(latents),
    )


def make_objective(model: lvm.VAE, settings: Settings, train: lvm.data.Split) -> lvm.ELBO:
    beta, steps = settings.beta, settings.ramp_steps
    if settings.penalty == "capacity":
        return lvm.ELBO(model, beta=Capacity(settings.capacity, steps, beta))
    start = torch.Size(train.shape).numel() / 40 if settings.start_beta is None else settings.start_beta
    falls = start > beta > 1
    if settings.penalty == "total-correlation":
        return BetaTCVAE(model, len(train), beta, annealing=BetaRamp(start - beta, 0, steps) if falls else None)
    return lvm.ELBO(model, beta=BetaRamp(start, beta, steps) if falls else beta)


def disentanglement(model: lvm.VAE, experiment: lvm.experiment.Experiment) -> dict[str, Any]:
    """Test the held-out split, or the training split of a small file: training never sees the factors."""
    split = (experiment.held_out if len(experiment.held_out) >= 1000 else experiment.data.train).subset(10_000)
    if split.factors is None or len(split) < 200:
        print("No β-VAE metric or MIG: they need at least 200 training examples with known factors.")
        return {"beta_vae_metric": None, "mig": None}
    codes, factors = embeddings(model, split), split.factors
    metric, mig = beta_vae_metric(codes, factors), mutual_information_gap(codes, factors)
    print(f"On {len(split):,} {split.name} examples: β-VAE metric {metric:.1%}, MIG {mig:.3f}")
    scored = {"factor_split": split.name, "factor_examples": len(split)}
    return {"beta_vae_metric": metric, "mig": mig, "factor_information": factor_information(codes, factors)} | scored


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("beta_vae", settings)
    data = experiment.data
    model = experiment.build(make_model)
    model.decoder.start_at(data.train.mean())
    experiment.fit(make_objective(model, settings, data.train))

    (usage,) = lvm.evaluation.latent_usage(model, experiment.valid, samples=2)
    busiest = usage.kl_by_dimension.argsort(descending=True)[:10].tolist()  # one in each row, from the top
    lvm.plot.traversals(model, experiment.examples(model, 1)[0], experiment.path("traversals.png"), busiest)
    experiment.report(model, kl_by_dimension=usage.kl_by_dimension, **disentanglement(model, experiment))


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
