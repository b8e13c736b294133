"""The variational lossy autoencoder (Chen et al., 2017).

Its PixelCNN decoder sees only a small window, so anything larger has to pass through the latents, whose prior is an
autoregressive flow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import lvm


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 2000

    batch_size: int = 32
    lr: float = 3e-3
    valid_size: int | None = 300
    eval_size: int | None = 500
    eval_samples: int = 50
    latents: int = 32
    """The number of latent dimensions."""
    channels: int = 16
    """The width of the network."""
    stages: int = 2
    """How often the encoder halves the image. Each stage is twice as wide as the last, and the decoder mirrors them."""
    first_kernel: int = 3
    """The odd width of the PixelCNN's first kernel."""
    layers: int = 2
    """Masked 3×3 layers after the first. Each widens the decoder's window by one pixel."""
    free_bits: float = 4.0
    """Free bits: nats of KL that the loss does not penalize."""


def make_model(
    shape: Sequence[int],
    levels: int | None,
    latents: int = Settings.latents,
    channels: int = Settings.channels,
    layers: int = Settings.layers,
    stages: int = Settings.stages,
    first_kernel: int = Settings.first_kernel,
) -> lvm.VAE:
    widths, features = [channels * 2**stage for stage in range(stages)], (channels // 2, *shape[1:])
    likelihood = lvm.likelihoods.for_levels(levels)
    pixels = lvm.PixelCNN(shape, likelihood, channels, layers, first_kernel_size=first_kernel, latents=features)
    return lvm.VAE(
        encoder=lvm.GaussianEncoder(lvm.nn.ConvEncoder(shape, 2 * latents, widths), levels),
        decoder=lvm.Decoder(lvm.nn.ConvDecoder(latents, features, widths), pixels),
        prior=lvm.FlowPrior(latents, lvm.flows.autoregressive(latents, steps=4)),
    )


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("vlae", settings)
    model = experiment.build(make_model)
    experiment.fit(lvm.ELBO(model, beta=lvm.objectives.FreeBits(settings.free_bits)))
    lvm.plot.decodings(model, experiment.examples(model, 8)[0], experiment.path("decodings.png"))
    experiment.report(model)


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
