"""The β-VAE (Higgins et al., 2017) on sprites: a heavier KL pushes each latent towards one factor of the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

import lvm
from lvm.evaluation import beta_vae_metric, embeddings, factor_information, mutual_information_gap
from lvm.objectives import BetaTCVAE, Capacity


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 8000

    data: str = "sprites"
    """sprites, the path of the dSprites .npz file, or any other images, which have no factors to score."""
    batch_size: int = 32
    lr: float = 3e-3
    eval_size: int | None = 500
    eval_samples: int = 100
    beta: float = 4.0
    """The weight of the penalty in the loss. The reported bound and likelihood never include it."""
    penalty: Literal["kl", "capacity", "total-correlation"] = "kl"
    """What β weighs: the KL, its distance from a rising capacity (try --beta 100), or its total correlation."""
    capacity: float = 15.0
    """With --penalty capacity, the KL in nats that is reached after --capacity-steps updates."""
    capacity_steps: int = 6000
    latents: int = 10


class Resize(nn.Module):
    """Bicubic resampling as two matrix products, which a CPU differentiates far faster than ``nn.Upsample``."""

    def __init__(self, old: Sequence[int], new: Sequence[int]) -> None:
        super().__init__()
        for name, before, after in zip(("rows", "columns"), old, new, strict=True):
            identity = torch.eye(before)[None, None]
            matrix = nn.functional.interpolate(identity, (after, before), mode="bicubic", antialias=True)[0, 0]
            self.register_buffer(name, matrix, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.rows @ images @ self.columns.T


def make_model(shape: Sequence[int], levels: int | None, latents: int = 10) -> lvm.VAE:
    """Two MLPs. They see and draw large images on a coarser grid, but the likelihood still scores every pixel."""
    likelihood, (channels, *size) = lvm.likelihoods.for_levels(levels), shape
    grid = [side if side <= 32 else max(side // 4, 16) for side in size]
    encoder = lvm.nn.MLP((channels, *grid), [256, 192, 128], 2 * latents)
    decoder = lvm.nn.MLP(latents, [128, 192, 256], likelihood.parameter_shape((channels, *grid)))
    return lvm.VAE(
        lvm.GaussianEncoder(nn.Sequential(Resize(size, grid), encoder), None if levels == 2 else levels),
        lvm.Decoder(nn.Sequential(decoder, Resize(grid, size)), likelihood),
        lvm.StandardNormal(latents),
    )


def make_objective(model: lvm.VAE, settings: Settings, data_size: int) -> lvm.ELBO:
    if settings.penalty == "total-correlation":
        return BetaTCVAE(model, data_size, settings.beta)
    if settings.penalty == "capacity":
        return lvm.ELBO(model, beta=Capacity(settings.capacity, settings.capacity_steps, settings.beta))
    return lvm.ELBO(model, beta=settings.beta)


def disentanglement(model: lvm.VAE, data: lvm.data.Data) -> dict[str, Any]:
    """Score the test split, or the training split of a small file: training never sees the factors."""
    split = (data.test if len(data.test) >= 1000 else data.train).subset(10_000)
    if split.factors is None or len(split) < 200:
        print("No β-VAE metric or MIG: they need at least 200 training examples with known factors.")
        return {"beta_vae_metric": None, "mig": None}
    codes, factors = embeddings(model, split), split.factors
    metric, mig = beta_vae_metric(codes, factors), mutual_information_gap(codes, factors)
    print(f"On {len(split):,} {split.name} examples: β-VAE metric {metric:.1%}, MIG {mig:.3f}")
    information = factor_information(codes, factors)
    return {"beta_vae_metric": metric, "mig": mig, "factor_split": split.name, "factor_information": information}


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("beta_vae", settings)
    data = experiment.data
    model = experiment.build(make_model, shape=data.shape, levels=data.levels, latents=settings.latents)
    shrink, decoder = model.encoder.net[0], model.decoder.net[0]
    decoder.set_output_bias(shrink(model.decoder.likelihood.initial(data.train.mean())))
    experiment.fit(make_objective(model, settings, len(data.train)))

    (usage,) = lvm.latent_usage(model, experiment.valid, samples=2)
    busiest = usage.kl_by_dimension.argsort(descending=True)[:10].tolist()  # one in each row, from the top
    lvm.plot.traversals(model, experiment.examples(model, 1)[0], experiment.path("traversals.png"), busiest)
    experiment.report(model, kl_by_dimension=usage.kl_by_dimension, **disentanglement(model, data))


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # the gradients of saturated pixels underflow, which is slow on a CPU
    lvm.experiment.launch(main, Settings)
