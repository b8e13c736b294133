"""The CIFAR-10 recipe of DeepMind's Sonnet notebook, which logs an error of 0.056 and a perplexity of 326.

The error is the mean squared error over the data's variance, and the perplexity that of a batch of 32 images.
"""

import math
from itertools import pairwise
from pathlib import Path

import torch
import tyro
from torch import Tensor, nn

import lvm

CODES, DIM, BATCH = 512, 64, 32


class Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.ReLU(), nn.Conv2d(128, 32, 3, padding=1), nn.ReLU(True), nn.Conv2d(32, 128, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def build(shape: tuple[int, ...], variance: float) -> lvm.VQVAE:
    """Return the notebook's model. Its loss, a mean over elements, is ours over half the number of pixel values."""
    channels, grid = shape[0], (shape[1] // 4, shape[2] // 4)
    encoder = nn.Sequential(
        *(nn.Conv2d(channels, 64, 4, 2, 1), nn.ReLU(True), nn.Conv2d(64, 128, 4, 2, 1), nn.ReLU(True)),
        *(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU(True), Residual(), Residual(), nn.ReLU(True)),
        nn.Conv2d(128, DIM, 1),
    )
    decoder = nn.Sequential(
        *(nn.Conv2d(DIM, 128, 3, padding=1), Residual(), Residual(), nn.ReLU(True)),
        *(nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ReLU(True), nn.ConvTranspose2d(64, channels, 4, 2, 1)),
    )
    for layer in [*encoder.modules(), *decoder.modules()]:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):  # Sonnet's initialisation
            std = (layer.in_channels * math.prod(layer.kernel_size)) ** -0.5
            nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
            nn.init.zeros_(layer.bias)
    commitment = 0.25 * math.prod(shape) / (2 * DIM * math.prod(grid))
    likelihood = lvm.likelihoods.Gaussian(math.sqrt(variance))
    quantizer = lvm.VectorQuantizer(CODES, DIM, commitment=commitment, decay=0.99)
    return lvm.VQVAE(encoder, quantizer, lvm.Decoder(decoder, likelihood), grid=grid).to(
        memory_format=torch.channels_last
    )


def measure(model: lvm.VQVAE, images: Tensor, variance: float) -> dict[str, float]:
    """Return the error and the usage over all images, and the mean perplexity of their whole batches."""
    error = sum((model.reconstruct(x) - x).square().sum().item() for x in images.split(100))
    codes = model.encode_all(images)
    whole = codes.split(BATCH)[: max(len(codes) // BATCH, 1)]
    return {
        "error": error / images.numel() / variance,
        "perplexity": sum(lvm.code_usage(batch, CODES).perplexity.item() for batch in whole) / len(whole),
        "usage": lvm.code_usage(codes, CODES).usage.item(),
    }


def main(data: str = "cifar10", out: Path = Path("runs/sonnet"), steps: int = 10_000, seed: int = 0) -> None:
    """Train, or resume, and print the figures of the last training batches and of each split."""
    loaded = lvm.data.load(data)
    splits = {name: getattr(loaded, name).images[:] / 255 - 0.5 for name in ("train", "valid", "test")}
    variance = splits["train"].var().item()
    torch.manual_seed(seed)
    model = build(loaded.shape, variance)
    options = {"steps": steps, "batch_size": BATCH, "lr": 3e-4, "schedule": None, "seed": seed, "device": "cpu"}
    run = lvm.fit(lvm.VQLoss(model), splits["train"], out=out, **options)

    # The notebook logs means over its last 100 batches. Each row of our log is a mean since the row before.
    pairs = pairwise([{"step": 0}, *run.history])
    rows = [(row["step"] - before["step"], row) for before, row in pairs if row["step"] > steps - 100]
    distortion, perplexity = (
        sum(span * row[f"train/{name}"] for span, row in rows) / sum(span for span, _ in rows)
        for name in ("distortion", "perplexity")
    )
    error = 2 * distortion / math.prod(loaded.shape) - math.log(2 * math.pi * variance)
    result = {"last batches": {"error": error, "perplexity": perplexity, "batches": sum(span for span, _ in rows)}}
    result |= {name: measure(model, images, variance) for name, images in splits.items()}
    lvm.training.write_json(out / "result.json", result)
    lvm.plot.reconstructions(model, splits["test"][:32], out / "reconstructions.png")
    for name, figures in result.items():
        print(f"{name:13}", "  ".join(f"{key} {value:.4g}" for key, value in figures.items()))


if __name__ == "__main__":
    tyro.cli(main)
