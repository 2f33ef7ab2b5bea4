"""The vendor's BLAS, reached through PyTorch: what the benchmark compares with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.dtypes import Precision
from ..frontend.reference import ACTIVATIONS
from .operands import Operands
from .timing import Work

PEER = "hipBLAS" if torch.version.hip else "cuBLAS"


class NoPeerError(ValueError):
    """PyTorch has no call for this problem."""


def work(
    data: Operands, alpha: complex, beta: complex, activation: str | None, precision: str | None
) -> Work:
    """Terms that no single call takes are applied afterwards, as a PyTorch user would."""
    if data.a.dtype.itemsize == 1 or data.scale_a is not None:
        call = _in_steps(data, alpha, beta, activation, precision)
    else:
        call = _with_addmm(data, alpha, beta, activation)
    if data.a.dtype in (torch.float32, torch.complex64):
        return partial(_with_tf32, precision == Precision.TF32, call)
    return call


def try_once(peer: Work) -> None:
    """The 8-bit calls refuse many sizes and types, and which ones depends on the release."""
    try:
        peer()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise NoPeerError(f"{PEER} cannot run it: {cause}") from None


def _with_addmm(data: Operands, alpha: Any, beta: Any, activation: str | None) -> Work:
    a, b, c, bias = data.a, data.b.mT, data.c, data.bias
    widen: dict[str, Any] = {} if c.dtype == a.dtype else {"out_dtype": c.dtype}
    if bias is not None and c.ndim == 2 and not beta and not widen:
        if activation is None:
            return partial(torch.addmm, bias, a, b, alpha=alpha, out=c)
        if activation in ("relu", "gelu_tanh"):
            gelu = activation != "relu"
            return partial(torch._addmm_activation, bias, a, b, alpha=alpha, use_gelu=gelu, out=c)
    if beta or alpha != 1:
        accumulate = torch.addmm if c.ndim == 2 else torch.baddbmm
        product = partial(accumulate, c, a, b, alpha=alpha, beta=beta, out=c, **widen)
    else:
        product = partial(torch.mm if c.ndim == 2 else torch.bmm, a, b, out=c, **widen)
    if bias is None and activation is None:
        return product
    return lambda: ACTIVATIONS[activation](product() if bias is None else product().add_(bias))


def _in_steps(
    data: Operands, alpha: Any, beta: Any, activation: str | None, precision: str | None
) -> Work:
    c = data.c
    fuses_bias = _is_fp8(data.a) and alpha == 1 and c.dtype != torch.float32
    bias = None if fuses_bias else data.bias
    data = data._replace(bias=data.bias if fuses_bias else None)
    sums = torch.empty_like(c) if beta else c
    matrices = [data._replace(c=sums)]
    if c.ndim > 2:  # the 8-bit calls take no batch
        matrices = [_one_of_batch(matrices[0], index) for index in range(len(c))]
    products = [_scaled_product(each, precision) for each in matrices]

    def call() -> Tensor:
        for product in products:
            product()
        if alpha != 1:
            sums.mul_(alpha if c.is_floating_point() else int(alpha))
        if beta:
            torch.add(sums, c, alpha=beta if c.is_floating_point() else int(beta), out=c)
        return ACTIVATIONS[activation](c if bias is None else c.add_(bias))

    return call


def _one_of_batch(data: Operands, index: int) -> Operands:
    return Operands._make(each if each is None or each.ndim < 3 else each[index] for each in data)


def _scaled_product(data: Operands, precision: str | None) -> Callable[[], object]:
    a, b, c, bias, scale_a, scale_b = data
    if c.dtype == torch.int32:
        return partial(torch._int_mm, a, b.mT, out=c)
    if scale_a is None or scale_b is None:
        scale_a = scale_b = torch.ones((), device=a.device)
    down, across = scale_a, scale_b.mT if scale_b.ndim else scale_b
    if _is_fp8(a):  # only K-major operands, so any other is copied
        options = {
            "bias": bias,
            "out_dtype": c.dtype,
            "use_fast_accum": precision == Precision.FAST,
        }
        scaled_mm: Any = partial(torch._scaled_mm, out=c, **options)  # type: ignore[arg-type]
        return lambda: scaled_mm(a.contiguous(), b.contiguous().mT, down, across)
    multiply = torch._int_mm if a.dtype == torch.int8 else torch.mm
    return lambda: torch.mul(multiply(a, b.mT) * down, across, out=c)


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize == 1


def _with_tf32(allowed: bool, call: Work) -> object:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        return call()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
