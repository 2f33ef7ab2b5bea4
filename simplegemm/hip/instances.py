"""The compile-time facts of each shared library. No size is among them."""

from dataclasses import dataclass

from ..configs.gfx import Gfx
from ..core.dtypes import OCP_FP8
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import Problem


@dataclass(frozen=True)
class Build:
    source: str  # a file in hip/
    target: str
    macros: tuple[tuple[str, str], ...] = ()


def elementwise(target: str) -> Build:
    return Build("elementwise.cpp", target)


def complex_passes(target: str) -> Build:
    return Build("complex.cpp", target)


def gemm(problem: Problem, config: Gfx) -> Build:
    """The instance for a problem whose C is row-major."""
    blocking = config.blocking
    inputs, output, bias = problem.a.dtype, problem.c.dtype, problem.bias
    macros = {
        "A": inputs,
        "B": problem.b.dtype,
        "OCP_FP8": int(inputs in OCP_FP8),
        "SUM": inputs.sum_type,
        "REAL": output.sum_type,
        "OUTPUT": output,
        **dict(zip(("TILE_M", "TILE_N", "TILE_K"), config.blk, strict=True)),
        "MFMA": blocking.mfma_side(inputs),
        "PIPELINE": blocking.pipeline,
        "A_K_MAJOR": int(problem.a.is_row_major),
        "B_K_MAJOR": int(problem.b.is_row_major),
        "LOAD_VECTOR": VECTOR_BYTES // inputs.size if blocking.loads_vectors else 1,
        "STORE_VECTOR": VECTOR_BYTES // output.size if blocking.stores_vectors else 1,
        "SCALE_A": scale_kind(problem.scale_a),
        "SCALE_B": scale_kind(problem.scale_b),
        "READS_C": int(problem.reads_c),
        "HAS_BIAS": int(bias is not None),
        "BIAS": bias.dtype if bias else output,
        "BIAS_PER_ROW": int(bias is not None and bias.strides[0] != 0),
        "ACTIVATION": problem.activation or "none",
    }
    pairs = tuple((f"SG_{name}", str(value)) for name, value in macros.items())
    return Build("gemm.cpp", config.TARGET, pairs)


def scale_kind(scale: Operand | None) -> str:
    if scale is None:
        return "none"
    return "row" if scale.strides[0] or any(scale.batch_strides) else "tensor"
