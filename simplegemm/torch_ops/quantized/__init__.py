"""Layers whose weights are quantized, and how models come by them."""
