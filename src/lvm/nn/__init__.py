"""Networks and layers: tensors in, tensors out."""

from lvm.nn.conv import ConvDecoder, ConvEncoder, ResidualBlock
from lvm.nn.inputs import Context, Rescale
from lvm.nn.mlp import MLP

__all__ = ["MLP", "Context", "ConvDecoder", "ConvEncoder", "Rescale", "ResidualBlock"]
