"""PixelCNN, and its gated form."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from torch import Tensor, nn

from lvm.autoregressive.image import AnyLikelihood, ImageModel, Options, layer_dilations
from lvm.nn.causal import ContextBias, GatedBlock, MaskedBlock, MaskedConv2d


def _first_size(given: int | None, kernel_size: int) -> int:
    return kernel_size if given is None else given


class MaskedTrunk(nn.Module):
    """A first layer that hides the pixel itself, then blocks that keep the order."""

    def __init__(self, first: MaskedConv2d, blocks: Sequence[nn.Module], context: int | None) -> None:
        super().__init__()
        self.first, self.condition, self.blocks = first, ContextBias(context, len(first.weight)), nn.ModuleList(blocks)

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        h = self.condition(self.first(x), context)
        for block in self.blocks:
            h = block(h, context)
        return h


class PixelCNN(ImageModel):
    """A convolution with mask A, residual blocks with mask B, and a 1×1 head.

    It is the cheapest of the family, and has a blind spot to the upper right. Van den Oord et al. (2016), "Pixel
    Recurrent Neural Networks".

    Args:
        shape: (channels, height, width).
        likelihood: one of `lvm.likelihoods`.
        channels: the width of the network.
        layers: the number of residual blocks.
        kernel_size: the width of the kernels, which is odd.
        first_kernel_size: that of the first layer, if it differs. The paper has 7.
        dilations: the dilation of each block, cycled.
        options: ``context``, ``latents``, ``embed``, ``input_dropout`` and ``context_dropout``, as for `ImageModel`.

    Examples:
        >>> import lvm
        >>> model = PixelCNN((3, 5, 7), lvm.likelihoods.Categorical(4), channels=8, layers=2)
        >>> model.log_prob(model.sample(2)).shape
        torch.Size([2])
    """

    def __init__(
        self,
        shape: Sequence[int],
        likelihood: AnyLikelihood,
        channels: int = 64,
        layers: int = 8,
        *,
        kernel_size: int = 3,
        first_kernel_size: int | None = None,
        dilations: int | Sequence[int] = 1,
        **options: Unpack[Options],
    ) -> None:
        def trunk(features: int, context: int | None) -> nn.Module:
            first = MaskedConv2d(features, channels, _first_size(first_kernel_size, kernel_size), "A")
            block = partial(MaskedBlock, channels, kernel_size, context=context)
            return MaskedTrunk(first, [block(dilation=d) for d in layer_dilations(dilations, layers)], context)

        super().__init__(shape, likelihood, channels, trunk, **options)


class _GatedTrunk(nn.ModuleList):
    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        vertical = horizontal = x
        for block in self:
            vertical, horizontal = block(vertical, horizontal, context)
        return horizontal


class GatedPixelCNN(ImageModel):
    """Gated blocks with a vertical and a horizontal stack, which leave no blind spot.

    The arguments are those of `PixelCNN`; ``layers`` counts the blocks after the first. Van den Oord et al. (2016),
    "Conditional Image Generation with PixelCNN Decoders".

    Examples:
        >>> import lvm, torch
        >>> model = GatedPixelCNN((1, 5, 7), lvm.likelihoods.Bernoulli(), channels=8, layers=2, context=10)
        >>> model.sample(10, context=torch.arange(10)).shape
        torch.Size([10, 1, 5, 7])
    """

    def __init__(
        self,
        shape: Sequence[int],
        likelihood: AnyLikelihood,
        channels: int = 64,
        layers: int = 8,
        *,
        kernel_size: int = 3,
        first_kernel_size: int | None = None,
        dilations: int | Sequence[int] = 1,
        **options: Unpack[Options],
    ) -> None:
        def trunk(features: int, context: int | None) -> nn.Module:
            blocks = [GatedBlock(features, channels, _first_size(first_kernel_size, kernel_size), "A", context=context)]
            for dilation in layer_dilations(dilations, layers):
                blocks.append(GatedBlock(channels, channels, kernel_size, dilation=dilation, context=context))
            return _GatedTrunk(blocks)

        super().__init__(shape, likelihood, channels, trunk, **options)
