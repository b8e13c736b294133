"""A VAE with a VampPrior (Tomczak and Welling, 2018): the prior mixes the posteriors of learned pseudo-inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

import lvm


@dataclass
class Settings(lvm.experiment.Settings):
    default_steps = 2000

    eval_samples: int = 200
    prior: Literal["vamp", "standard"] = "vamp"
    """The standard normal prior is there to compare with."""
    components: int = 500
    """The number of pseudo-inputs."""
    latents: int = 40
    """The number of latent dimensions."""
    warmup: int = 400
    """KL annealing: updates over which the KL's weight rises from 0 to 1."""


class Gated(nn.Module):
    """The paper's dense layer: one linear function times the sigmoid of another."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.value, self.gate = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.value(x) * self.gate(x).sigmoid()


def gated_mlp(inputs: Sequence[int], outputs: Sequence[int]) -> nn.Module:
    return nn.Sequential(nn.Flatten(), Gated(math.prod(inputs), 300), Gated(300, 300), lvm.nn.MLP(300, [], outputs))


def make_model(
    shape: Sequence[int],
    levels: int | None,
    prior: str = Settings.prior,
    components: int = Settings.components,
    latents: int = Settings.latents,
) -> lvm.VAE:
    likelihood = lvm.likelihoods.for_levels(levels)
    encoder = lvm.GaussianEncoder(gated_mlp(shape, [2 * latents]), None if levels == 2 else levels)
    decoder = lvm.Decoder(gated_mlp([latents], likelihood.parameter_shape(shape)), likelihood)
    if prior == "standard":
        return lvm.VAE(encoder, decoder, lvm.StandardNormal(latents))
    return lvm.VAE(encoder, decoder, lvm.VampPrior(encoder, shape, components, levels))


def main(settings: Settings) -> None:
    experiment = lvm.experiment.Experiment("vamp_prior", settings)
    data = experiment.data
    model = experiment.build(make_model)
    model.decoder.start_at(data.train.mean())
    if settings.prior == "vamp":
        model.prior.start_at(data.train.subset(settings.components).images)
    experiment.fit(lvm.ELBO(model, beta=lvm.objectives.Warmup(settings.warmup)))
    if settings.prior == "vamp":
        inputs = model.prior.inputs[:64].clamp(0, 1) if data.levels else model.prior.inputs[:64]
        lvm.plot.grid(inputs, experiment.path("pseudo_inputs.png"))
    experiment.report(model)


if __name__ == "__main__":
    lvm.experiment.launch(main, Settings)
