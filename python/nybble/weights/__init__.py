"""Weights in every stored format, held in the few layouts that the kernels read."""

from nybble.weights.quantizers import quantize
from nybble.weights.weight import Weight, dequantize

__all__ = ["Weight", "dequantize", "quantize"]
