"""Checks a call's arguments and describes them as a Problem."""

import math
from collections.abc import Sequence
from numbers import Complex
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..configs import Config
from ..core import block_scales, dtypes
from ..core.dtypes import DType, Precision
from ..core.epilogue import ACTIVATIONS, Epilogue, Scalar
from ..core.operand import VECTOR_BYTES, Operand
from ..core.problem import MAX_SIZE, Problem
from ..core.roles import ROLES, VECTORS, role_of
from .arrays import Tensors
from .overlap import Footprint, overlaps_itself
from .storage import check_storage


class Options(NamedTuple):
    """What decides a call's plan, besides its arrays. The values are not yet checked."""

    reads_product: bool = True
    reads_c: bool = False
    activation: Any = None
    out_dtype: Any = None
    precision: Any = None
    config: Any = None
    batch_invariant: Any = False
    program: str | None = None  # which holds the activation, if there is one
    weight: tuple[int, ...] | None = None  # of a Quantized B, as `packed.spread` gives it


def check_scalar(name: str, value: Any) -> float | complex:
    """A float, unless the value has an imaginary part."""
    if type(value) is int or type(value) is float:  # the test below takes ten times as long
        return float(value)
    if not isinstance(value, Complex):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a Python or NumPy number")
    number = complex(value)
    return number if number.imag else number.real


def check_coefficients(output: DType, alpha: float | complex, beta: float | complex) -> None:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if isinstance(value, complex):
            if not output.is_complex:
                raise TypeError(f"{name} is {value}; a result of {output} needs a real number")
        elif output == dtypes.INT32 and not (abs(value) < 2**31 and value == int(value)):
            raise ValueError(f"{name} is {value}; an int32 result needs a whole number below 2^31")


def check_config(config: Any) -> None:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config is {config!r}; pass None or an instance such as configs.Sm90()")


def check_beta(c: Tensor | None, reads_c: bool) -> None:
    if reads_c and c is None:
        raise ValueError("beta is not 0 but C is None; pass the C that beta scales")


def describe(
    A: Tensor,
    B: Tensor,
    C: Tensor | None = None,
    *in_order: Tensor | None,
    reads_product: Any = True,
    reads_c: Any = False,
    activation: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    batch_invariant: Any = False,
    result: DType | None = None,
    **vectors: Tensor | None,
) -> Problem:
    vectors |= zip(VECTORS, in_order, strict=False)
    given = {name: vector for name, vector in vectors.items() if vector is not None}
    output = result or output_type(A, B, C, out_dtype, has_scales(given))
    batch, m, n, k = _sizes(A, B)
    _check_terms(output, list(given), activation)
    check_beta(C, reads_c)
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant is {batch_invariant!r}; pass True or False")
    if C is None:
        C = torch.empty((*batch, m, n), dtype=output.torch, device="meta")
    elif C.shape != (*batch, m, n):
        raise ValueError(f"C has shape {tuple(C.shape)}; A and B give {(*batch, m, n)}")
    else:
        check_own_memory(C)
    k = k if reads_product else 0
    sides = {
        "A": describe_operand("A", A, (m, k), batch),
        "B": describe_operand("B", B, (n, k), batch),
    }
    inputs: dict = {}
    for name, vector in given.items():
        if side := ROLES[name].scales:
            scale = describe_scale(name, vector, A if side == "A" else B, sides[side].shape, batch)
            # With no product, a NaN in a scale must not reach C.
            sides[side] = sides[side]._replace(scale=scale if k else None)
        else:
            inputs[name] = describe_vector(name, vector, (m, n), batch, output)
    beta = Scalar.BETA if reads_c else Scalar.ZERO
    return Problem(
        batch=batch,
        a=sides["A"],
        b=sides["B"],
        c=describe_operand("C", C, (m, n), batch),
        epilogue=Epilogue(Scalar.ALPHA, beta, activation, **inputs),
        precision=_precision(dtypes.BY_TORCH[A.dtype], precision),
        batch_invariant=batch_invariant,
    )


def check_own_memory(c: Tensor) -> None:
    if not c.is_contiguous() and overlaps_itself(Footprint.of(c)):
        raise ValueError(
            f"C overlaps itself (shape {tuple(c.shape)}, strides {c.stride()}); "
            "pass a C whose elements each have their own memory"
        )


def has_scales(arguments: dict[str, Any]) -> bool:
    return any(role.scales and arguments.get(name) is not None for name, role in ROLES.items())


def check_placement(tensors: Tensors) -> None:
    device = tensors["A"].device
    for name, tensor in tensors.items():
        if tensor.device.type not in ("cuda", "cpu"):
            raise ValueError(f"{name} is on {tensor.device}; put it on a GPU or the CPU")
        if tensor.device != device:
            raise ValueError(
                f"{name} is on {tensor.device} but A is on {device}; put them on one device"
            )
        check_storage(name, tensor)
        # A checkpoint mapped from its file may start anywhere. Its copy on the GPU is aligned.
        if tensor.is_cuda and tensor.data_ptr() % tensor.dtype.to_real().itemsize:
            raise ValueError(f"{name} starts in the middle of an element; pass a copy of it")


def _input_type(a: Tensor, b: Tensor) -> DType:
    dtype, other = dtypes.BY_TORCH.get(a.dtype), dtypes.BY_TORCH.get(b.dtype)
    agree = dtype == other or (dtype in dtypes.FP8 and other in dtypes.FP8)
    if dtype is None or not dtype.outputs or not agree:
        supported = ", ".join(str(each.torch) for each in dtypes.INPUTS)
        raise TypeError(
            f"A is {a.dtype} and B is {b.dtype}; both must be one of {supported}, "
            "and only the float8 types can be mixed"
        )
    return dtype


def output_type(a: Tensor, b: Tensor, c: Tensor | None, out_dtype: Any, is_scaled: bool) -> DType:
    dtype = _input_type(a, b)
    outputs = [dtypes.BY_NAME[name] for name in dtype.outputs]
    allowed = [each.torch for each in outputs if not (is_scaled and each == dtypes.INT32)]
    wanted = None if out_dtype is None else as_torch_dtype(out_dtype)
    if c is not None and wanted not in (None, c.dtype):
        raise TypeError(f"out_dtype is {out_dtype} but C is {c.dtype}; leave out_dtype out")
    name, chosen = ("out_dtype", wanted or allowed[0]) if c is None else ("C", c.dtype)
    if chosen not in allowed:
        choices, scaled = " or ".join(map(str, allowed)), " with scales" * is_scaled
        raise TypeError(f"{name} is {chosen}; {dtype.torch} operands{scaled} give {choices}")
    return dtypes.BY_TORCH[chosen]


def _check_terms(output: DType, vectors: list[str], activation: Any) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}; use None or one of {ACTIVATIONS}")
    if output == dtypes.INT32 and (vectors or activation):
        raise ValueError("an int32 result takes no bias or activation; pass a float out_dtype")
    if output.is_complex and (activation or set(vectors) - {"bias"}):
        raise ValueError("a complex result takes no activation or scales; leave them out")


def _precision(dtype: DType, precision: Any) -> Precision:
    if precision is not None and not (isinstance(precision, str) and precision in dtype.precisions):
        choices = " or ".join(map(repr, (None, *dtype.precisions)))
        raise ValueError(f"precision is {precision!r}; {dtype.torch} operands take {choices}")
    return Precision.named(precision)


def as_torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, str) and dtype in dtypes.BY_NAME:
        return dtypes.BY_NAME[dtype].torch
    try:
        name = dtype if dtype == "bfloat16" else np.dtype(dtype).name
        return getattr(torch, name)
    except (TypeError, AttributeError):
        raise TypeError(f"out_dtype is {dtype!r}; pass a torch or NumPy dtype") from None


def check_shapes(a: Tensor, b: Tensor) -> None:
    for name, tensor, form in (("A", a, "M x K"), ("B", b, "N x K")):
        if tensor.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {form}")
    if a.shape[-1] != b.shape[-1]:
        hint = " B looks like K x N: pass its transpose, B.mT (no copy is made)."
        raise ValueError(
            f"{_shapes(a, b)}; A is M x K and B is N x K, so the last sizes must match."
            + (hint if b.shape[-2] == a.shape[-1] else "")
        )


def broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size == 1 or size == most for size, most in sizes)


def _shapes(a: Tensor, b: Tensor) -> str:
    return f"A has shape {tuple(a.shape)} and B has shape {tuple(b.shape)}"


def _sizes(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], int, int, int]:
    check_shapes(a, b)
    (m, k), n = a.shape[-2:], b.shape[-2]
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    except ValueError:
        raise ValueError(f"{_shapes(a, b)}; their batch dimensions must be equal or 1") from None
    for name, size in (("M", m), ("N", n), ("K", k), ("the batch count", math.prod(batch))):
        if size > MAX_SIZE:
            raise ValueError(f"{name} is {size:,}; the limit is {MAX_SIZE:,}")
    return batch, m, n, k


def describe_operand(
    name: str, tensor: Tensor, shape: tuple[int, int], batch: tuple[int, ...]
) -> Operand:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    *batch_strides, row, column = (stride if size > 1 else 0 for size, stride in pairs)
    padded = (0,) * (len(batch) - len(batch_strides)) + tuple(batch_strides)
    alignment = math.gcd(tensor.data_ptr(), VECTOR_BYTES)
    dtype = dtypes.BY_TORCH[tensor.dtype]
    return Operand(
        dtype, shape, (row, column), padded, alignment, name, conjugated=tensor.is_conj()
    )


def describe_vector(
    name: str, vector: Tensor, shape: tuple[int, int], batch: tuple[int, ...], output: DType
) -> Operand:
    """An input of the epilogue, as M x N."""
    axis = role_of(name).axes
    length = shape["mn".index(axis)]
    if vector.shape != (length,):
        wanted = f"a vector of {axis.upper()}, ({length},)"
        raise ValueError(f"{name} has shape {tuple(vector.shape)}; it must be {wanted}")
    if dtypes.BY_TORCH.get(vector.dtype) not in (allowed := dtypes.biases_for(output)):
        choices = ", ".join(str(dtype.torch) for dtype in allowed)
        raise TypeError(f"{name} is {vector.dtype}; a result of {output} takes one of {choices}")
    return describe_operand(name, vector.detach().unsqueeze("nm".index(axis)), shape, batch)


def describe_scale(
    name: str, scale: Tensor, of: Tensor, shape: tuple[int, int], batch: tuple[int, ...]
) -> Operand:
    role, rows = role_of(name), shape[0]
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} is {scale.dtype}; it must be torch.float32")
    if scale.numel() == 1:
        scale = scale.detach().reshape(1, 1)
    is_fp8 = dtypes.BY_TORCH[of.dtype] in dtypes.FP8
    blocks = block_scales.blocks_shape(of.shape, block_scales.HEIGHTS["n" in role.axes])
    is_blocked = is_fp8 and scale.shape[-2:] == blocks and blocks not in ((1, 1), (rows, 1))
    full = (*batch, *(blocks if is_blocked else (rows, 1)))
    if scale.ndim < 2 or not broadcasts_to(scale.shape, full):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; it must hold one element, "
            f"or one for each row of {role.scales}, as ({rows}, 1)"
            + f", or one for each block, as {blocks}"
            * is_fp8
        )
    return describe_operand(name, scale, shape, batch)._replace(is_blocked=is_blocked)
