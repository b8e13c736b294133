"""The vector-quantized auto-encoder with one level of codes."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from lvm.decoders import Decoder
from lvm.likelihoods import Likelihood
from lvm.models.vq_base import QuantizedBase
from lvm.models.vq_parts import count_codes, grid_of, quantize_on, run, values_on
from lvm.nn import ConvDecoder, ConvEncoder
from lvm.quantizers import Quantized, VectorQuantizer


class VQVAE(QuantizedBase):
    """An encoder, a codebook and a decoder, and then a prior over the codes.

    Van den Oord, Vinyals and Kavukcuoglu (2017), "Neural Discrete Representation Learning". Train it by `lvm.VQLoss`,
    then its prior by `lvm.MaximumLikelihood` on `encode_all`.

    Args:
        encoder: a plain network that returns (batch, dim, *grid). Pixels reach it rescaled to −1..1.
        quantizer: a `lvm.VectorQuantizer`, or any `lvm.quantizers.Quantizer`.
        decoder: a part, called on the codes' values. It may be autoregressive.
        prior: any module with ``log_prob(codes)`` and ``sample(n)``, over codes shaped ``code_shape``, which is
            (1, *grid). It may also be assigned later.
        grid: needed if the encoder has no ``output_shape``.

    Examples:
        >>> import lvm, torch
        >>> encoder = lvm.nn.ConvEncoder((1, 9, 12), 8, spatial=True)
        >>> decoder = lvm.Decoder(lvm.nn.ConvDecoder(encoder.output_shape, (1, 9, 12)), lvm.likelihoods.Bernoulli())
        >>> model = VQVAE(encoder, lvm.VectorQuantizer(32, 8), decoder)
        >>> codes = model.encode(torch.zeros(5, 1, 9, 12))
        >>> codes.shape, model.decode(codes).sample().shape
        (torch.Size([5, 1, 3, 3]), torch.Size([5, 1, 9, 12]))
    """

    quantizer: nn.Module

    def __init__(
        self,
        encoder: nn.Module,
        quantizer: nn.Module,
        decoder: nn.Module,
        prior: nn.Module | None = None,
        *,
        grid: Sequence[int] | None = None,
    ) -> None:
        shape = (1, *grid_of(encoder, grid, "grid"))
        super().__init__(shape, prior, encoder=encoder, quantizer=quantizer, decoder=decoder)

    @classmethod
    def for_images(
        cls,
        shape: Sequence[int],
        likelihood: Likelihood,
        codes: int = 512,
        dim: int = 16,
        channels: Sequence[int] = (32, 64),
    ) -> "VQVAE":
        """Return a convolutional model of images (C, H, W), whose grid is halved once for each of ``channels``."""
        encoder = ConvEncoder(shape, dim, channels, spatial=True)
        decoder = ConvDecoder(encoder.output_shape, likelihood.parameter_shape(shape), channels)
        return cls(encoder, VectorQuantizer(codes, dim), Decoder(decoder, likelihood))

    def encode(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """Return the indices of the codes, as an int64 image of one channel: (batch, 1, *grid)."""
        return self.observe(x, context)

    def codebooks(self) -> dict[str, tuple[int, int]]:
        return {"": (count_codes(self.quantizer), math.prod(self.code_shape))}

    def quantize(self, x: Tensor, context: Tensor | None) -> tuple[Tensor, list[Quantized]]:
        level = quantize_on(self.code_shape[1:], self.quantizer, run(self.encoder, x, context))
        return level.values, [level]

    def lookup(self, codes: Tensor, context: Tensor | None = None) -> Tensor:
        return values_on(self.code_shape[1:], self.quantizer, codes)
