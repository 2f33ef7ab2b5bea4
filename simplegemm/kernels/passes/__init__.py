"""Kernels that run before or after a product, at the speed of memory."""
