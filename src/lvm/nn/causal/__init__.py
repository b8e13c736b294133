"""Causal layers. A network made of these and of elementwise functions can be sampled at the cost of about one pass.

The layers know only whole images. To sample, `tape` records one pass and finds how early each result can be known,
`program` orders the operations along the visits of a `schedule`, and `caches` keep what later positions will read.
"""

from lvm.nn.causal.blocks import CausalAttention, ContextBias, GatedActivation, GatedBlock, MaskedBlock, ShiftedBlock
from lvm.nn.causal.conv import MaskedConv2d, ShiftedConv2d, ShiftedDownsample, ShiftedUpsample
from lvm.nn.causal.linear import MaskedLinear, MaskedMLP
from lvm.nn.causal.symbol import CacheError

__all__ = [
    "CacheError",
    "CausalAttention",
    "ContextBias",
    "GatedActivation",
    "GatedBlock",
    "MaskedBlock",
    "MaskedConv2d",
    "MaskedLinear",
    "MaskedMLP",
    "ShiftedBlock",
    "ShiftedConv2d",
    "ShiftedDownsample",
    "ShiftedUpsample",
]
