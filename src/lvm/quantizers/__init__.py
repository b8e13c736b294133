"""Vector quantization. A quantizer is any module that meets `Quantizer`."""

from lvm.quantizers.codes import CodeUsage, Quantized, Quantizer, code_usage, look_up, nearest_code
from lvm.quantizers.vector import VectorQuantizer

__all__ = ["CodeUsage", "Quantized", "Quantizer", "VectorQuantizer", "code_usage", "look_up", "nearest_code"]
