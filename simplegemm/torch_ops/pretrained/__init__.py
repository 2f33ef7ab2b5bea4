"""Loads quantized checkpoints of transformers. Only `loading` is imported before it is needed."""
