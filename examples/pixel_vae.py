"""PixelVAE (Gulrajani et al., 2017): latents hold the overall shape, and a PixelCNN decoder fills in the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import nn

import lvm
from lvm.nn import MLP, ConvDecoder, ConvEncoder


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 1200

    batch_size: int = 32
    lr: float = 3e-3
    valid_size: int | None = 300
    eval_size: int | None = 500
    eval_samples: int = 32
    latents: Literal["one-level", "two-level", "deterministic"] = "one-level"
    """A vector; a map with a PixelCNN prior, below a vector; or a plain bottleneck, which gives no likelihood."""
    channels: int = 16
    """The width of the network."""
    stages: int = 2
    """How often the encoder halves the image. Each stage is twice as wide as the last, and the decoder mirrors them."""
    first_kernel: int = 3
    """The odd width of the PixelCNN's first kernel."""
    layers: int = 3
    """Residual blocks in the PixelCNN decoder."""


def make_model(
    shape: Sequence[int],
    levels: int | None,
    latents: str = Settings.latents,
    channels: int = Settings.channels,
    layers: int = Settings.layers,
    stages: int = Settings.stages,
    first_kernel: int = Settings.first_kernel,
) -> nn.Module:
    widths, features = [channels * 2**stage for stage in range(stages)], (channels // 2, *shape[1:])
    likelihood = lvm.likelihoods.for_levels(levels)
    pixels = lvm.PixelCNN(shape, likelihood, channels, layers, first_kernel_size=first_kernel, latents=features)

    def decoder(latent: Sequence[int]) -> lvm.Decoder:  # an autoregressive model stands where a likelihood would
        return lvm.Decoder(ConvDecoder(latent, features, widths), pixels)

    if latents == "deterministic":
        rescale = lvm.nn.Rescale(levels) if levels else nn.Identity()
        return lvm.models.AutoEncoder(nn.Sequential(rescale, ConvEncoder(shape, 10, widths)), decoder([10]))
    if latents == "one-level":
        encoder = lvm.GaussianEncoder(ConvEncoder(shape, 2 * 16, widths), levels)
        return lvm.VAE(encoder, decoder([16]), lvm.StandardNormal(16))

    net = ConvEncoder(shape, 2 * 2, widths, spatial=True)
    lower = (2, *net.output_shape[1:])
    lower_prior = lvm.PixelCNN(lower, lvm.likelihoods.Gaussian("per-pixel"), 32, 2, latents=(8, *lower[1:]))
    upper = lvm.VAE(
        encoder=lvm.GaussianEncoder(MLP(lower, [128], 2 * 16)),
        decoder=lvm.Decoder(MLP(16, [128], (8, *lower[1:])), lower_prior),
        prior=lvm.StandardNormal(16),
    )
    return lvm.StackedVAE(lvm.GaussianEncoder(net, levels), decoder(lower), upper)


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("pixel_vae", settings)
    model = experiment.build(make_model)
    if settings.latents == "deterministic":
        objective = lvm.objectives.Reconstruction(model)
    else:  # without a warm-up, the PixelCNN learns to do without the latents before they are of any use
        objective = lvm.ELBO(model, beta=lvm.objectives.Warmup(400))
    experiment.fit(objective)
    lvm.plot.decodings(model, experiment.examples(model, 8)[0], experiment.path("decodings.png"))
    experiment.report(model, likelihood=objective.has_bound)


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
