"""The distance between two images in the features of a pretrained network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from lvm._tensors import check_scale
from lvm._torch import channels_last, check_counts, check_weights, free_to_read, widen
from lvm.nn.pretrained import pretrained_timm
from lvm.precision import network_precision


class Perceptual(nn.Module):
    """A penalty for ``VQLoss(model, penalties={"perceptual": Perceptual(256)})``, on a frozen ``timm`` network.

    At each chosen stage, it takes the squared distance between the images' unit feature vectors, which lies in 0..4,
    and its mean over positions. The mean over stages is multiplied by ``weight`` and by the number of values in an
    image, so that it grows as the image's nats do. This is LPIPS without its learned weights: Zhang et al. (2018), "The
    Unreasonable Effectiveness of Deep Features as a Perceptual Metric". It needs the extra ``lvm[features]``.

    Args:
        levels: pixels go from 0 to levels − 1. For floats in 0..1, it is 2.
        weight: in nats for each value of an image.
        name: of a convolutional model, whose weights timm downloads from the Hugging Face Hub once.
        stages: which of its feature maps to compare, counted from the finest.
        weights: a local safetensors file of the model, in place of the download.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        levels: int,
        weight: float = 1.0,
        *,
        name: str = "resnet18.a1_in1k",
        stages: Sequence[int] = (0, 1, 2),
        weights: str | Path | None = None,
    ) -> None:
        super().__init__()
        if levels is None or levels < 2:
            raise ValueError(
                f"Perceptual needs the pixels' levels, such as 256, or 2 for floats in 0..1, got {levels}."
            )
        check_counts(stages=len(stages))
        check_weights(weight=weight)
        self.levels, self.weight = levels, weight
        self.net = pretrained_timm(name, weights, features_only=True, out_indices=tuple(stages))
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.net.pretrained_cfg[key])[:, None, None])

    def train(self, mode: bool = True) -> Self:
        """The network stays in eval mode, or its batch norms would learn."""
        self.training = mode
        return self

    def forward(self, x: Tensor, reconstruction: Tensor) -> Tensor:
        """Return the penalty of each pair of grey or colour images (N, C, H, W). Only the second gets a gradient."""
        if x.ndim != 4 or x.shape[1] not in (1, 3) or x.shape != reconstruction.shape:
            raise ValueError(
                "Perceptual compares images of one shape (N, 1 or 3, H, W), got "
                f"{tuple(x.shape)} and {tuple(reconstruction.shape)}."
            )
        if free_to_read(x):
            check_scale(x, self.levels, "images")
        with network_precision(x):
            pairs = zip(self._features(x.detach()), self._features(reconstruction), strict=True)
        distances = [(_unit(one) - _unit(other)).square().sum(1).mean((1, 2)) for one, other in pairs]
        return torch.stack(distances).mean(0) * (self.weight * x.shape[1:].numel())

    def _features(self, images: Tensor) -> list[Tensor]:
        return self.net(channels_last((images.to(self.mean.dtype) / (self.levels - 1) - self.mean) / self.std))


def _unit(features: Tensor) -> Tensor:
    """Scale each position's vector to length 1. One of zeros, as a ReLU gives, keeps a finite gradient."""
    features = widen(features)
    return features * (features.square().sum(1, keepdim=True) + 1e-6).rsqrt()
