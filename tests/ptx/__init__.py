"""Runs the project's compiled NVIDIA kernels on CPU tensors. docs/contributing.md says how."""
