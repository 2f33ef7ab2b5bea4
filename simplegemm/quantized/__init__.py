"""Weights of 4 and 8 bits, for products with 16-bit activations."""

from .rounding import quantize
from .weights import Quantized

__all__ = ["Quantized", "quantize"]
