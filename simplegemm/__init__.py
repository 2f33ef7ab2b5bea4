"""Fast matrix multiplication for GPUs: `gemm(A, B)` is A @ B.T, with B stored as N x K."""

from .core import startup

startup.end_quietly_on_ctrl_c()

from . import configs
from .frontend.activations import quantize_activations
from .frontend.api import gemm, plan
from .frontend.released import alias_released_modules
from .quantized import Quantized, quantize
from .torch_ops.autograd import linear, matmul
from .torch_ops.grouped import grouped_mm
from .torch_ops.layers import switch_layers
from .torch_ops.pretrained.loading import from_pretrained
from .torch_ops.routing.enabling import disable, enable, summary

__all__ = [
    "Quantized",
    "configs",
    "disable",
    "enable",
    "from_pretrained",
    "gemm",
    "grouped_mm",
    "linear",
    "matmul",
    "plan",
    "quantize",
    "quantize_activations",
    "summary",
    "switch_layers",
]
__version__ = "0.1.0"

alias_released_modules()
