"""The NVIDIA back end: turns a problem into launches of CuTe DSL kernels."""

from .ahead import compile_ahead
from .planner import make_plan

__all__ = ["compile_ahead", "make_plan"]
