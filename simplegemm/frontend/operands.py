"""Checks a call's arguments and describes them as a Problem."""

import math
from numbers import Complex
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..configs import Config
from ..core import dtypes
from ..core.dtypes import DType
from ..core.problem import ACTIVATIONS, MAX_SIZE, VECTOR_BYTES, Buffer, Matrix, Problem
from .arrays import Tensors
from .overlap import Footprint, overlaps_itself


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
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    *,
    reads_product: bool = True,
    reads_c: bool = False,
    activation: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
) -> Problem:
    is_scaled = scale_a is not None or scale_b is not None
    output = output_type(a, b, c, out_dtype, is_scaled)
    batch, m, n, k = _sizes(a, b)
    _check_terms(output, bias is not None, activation, is_scaled)
    check_beta(c, reads_c)
    if c is None:
        c = torch.empty((*batch, m, n), dtype=output.torch, device="meta")
    elif c.shape != (*batch, m, n):
        raise ValueError(f"C has shape {tuple(c.shape)}; A and B give {(*batch, m, n)}")
    elif overlaps_itself(Footprint.of(c)):
        raise ValueError(
            f"C overlaps itself (shape {tuple(c.shape)}, strides {c.stride()}); "
            "pass a C whose elements each have their own memory"
        )
    scales = _scale(scale_a, m, batch, Buffer.SCALE_A), _scale(scale_b, n, batch, Buffer.SCALE_B)
    k = k if reads_product else 0
    return Problem(
        batch=batch,
        a=_matrix(a, (m, k), batch, Buffer.A),
        b=_matrix(b, (n, k), batch, Buffer.B),
        c=_matrix(c, (m, n), batch, Buffer.C),
        bias=None if bias is None else _bias(bias, m, n, output),
        reads_c=reads_c,
        activation=activation,
        scale_a=scales[0] if k else None,  # with no product, a NaN in a scale must not reach C
        scale_b=scales[1] if k else None,
        precision=_precision(dtypes.BY_TORCH[a.dtype], precision),
    )


def check_placement(tensors: Tensors) -> None:
    device = tensors.a.device
    for name, tensor in tensors.named():
        if tensor.device.type not in ("cuda", "cpu"):
            raise ValueError(f"{name} is on {tensor.device}; put it on a GPU or the CPU")
        if tensor.device != device:
            raise ValueError(
                f"{name} is on {tensor.device} but A is on {device}; put them on one device"
            )
        if tensor.data_ptr() % tensor.dtype.to_real().itemsize:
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


def _check_terms(output: DType, has_bias: bool, activation: Any, is_scaled: bool) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}; use None or one of {ACTIVATIONS}")
    if output == dtypes.INT32 and (has_bias or activation):
        raise ValueError("an int32 result takes no bias or activation; pass a float out_dtype")
    if output.is_complex and (activation or is_scaled):
        raise ValueError("a complex result takes no activation or scales; leave them out")


def _precision(dtype: DType, precision: Any) -> str | None:
    if precision is not None and not (isinstance(precision, str) and precision in dtype.precisions):
        choices = " or ".join(map(repr, (None, *dtype.precisions)))
        raise ValueError(f"precision is {precision!r}; {dtype.torch} operands take {choices}")
    return None if precision == "ieee" else precision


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


def _shapes(a: Tensor, b: Tensor) -> str:
    return f"A has shape {tuple(a.shape)} and B has shape {tuple(b.shape)}"


def _sizes(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], int, int, int]:
    check_shapes(a, b)
    (m, k), n = a.shape[-2:], b.shape[-2]
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{_shapes(a, b)}; their batch dimensions must be equal or 1") from None
    for name, size in (("M", m), ("N", n), ("K", k), ("the batch count", math.prod(batch))):
        if size > MAX_SIZE:
            raise ValueError(f"{name} is {size:,}; the limit is {MAX_SIZE:,}")
    return batch, m, n, k


def _matrix(tensor: Tensor, shape: tuple[int, int], batch: tuple[int, ...], at: Buffer) -> Matrix:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    *batch_strides, row, column = (stride if size > 1 else 0 for size, stride in pairs)
    padded = (0,) * (len(batch) - len(batch_strides)) + tuple(batch_strides)
    alignment = math.gcd(tensor.data_ptr(), VECTOR_BYTES)
    dtype = dtypes.BY_TORCH[tensor.dtype]
    return Matrix(dtype, shape, (row, column), padded, alignment, at, conjugated=tensor.is_conj())


def _bias(bias: Tensor, m: int, n: int, output: DType) -> Matrix:
    if bias.shape != (n,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be a vector of N, ({n},)")
    if dtypes.BY_TORCH.get(bias.dtype) not in (allowed := dtypes.biases_for(output)):
        choices = ", ".join(str(dtype.torch) for dtype in allowed)
        raise TypeError(f"bias is {bias.dtype}; a result of {output} takes one of {choices}")
    return _matrix(bias.detach()[None], (m, n), (), Buffer.BIAS)


def _scale(scale: Tensor | None, rows: int, batch: tuple[int, ...], at: Buffer) -> Matrix | None:
    if scale is None:
        return None
    name = at.name.lower()
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} is {scale.dtype}; it must be torch.float32")
    if scale.numel() == 1:
        scale = scale.detach().reshape(1, 1)
    full = (*batch, rows, 1)
    sizes = zip(scale.shape[::-1], full[::-1], strict=False)
    if not 2 <= scale.ndim <= len(full) or any(size not in (1, most) for size, most in sizes):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; it must hold one element, "
            f"or one for each row of {name[-1].upper()}, as ({rows}, 1)"
        )
    return _matrix(scale, (rows, 1), batch, at)
