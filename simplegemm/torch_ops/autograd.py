"""`matmul` and `linear`: PyTorch's conventions, with both passes on our kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..core import dtypes
from ..frontend import cupy_calls, eager
from ..frontend.arrays import as_tensors, through_tensors
from ..frontend.operands import Options
from ..quantized import Quantized
from .product import is_one_gemm, product
from .quantized_product import quantized_product

PRECISIONS = {each.torch: each.precisions for each in dtypes.INPUTS}
ALL_PRECISIONS = (None, *dict.fromkeys(name for names in PRECISIONS.values() for name in names))
# The tensor subclasses of these packages trace or shard any operator, ours included.
TRANSPARENT_PACKAGES = ("torch._subclasses.", "torch.distributed.")


def matmul(A: Any, B: Any, *, precision: str | None = None) -> Any:
    """`A @ B`, as `torch.matmul`: B is K x N, batches broadcast, and either may be a vector.

    They may be torch tensors, DLPack arrays or NumPy arrays, and the result is of A's kind.
    `precision` is `gemm`'s. It is ignored for a type that does not offer it.
    """
    if isinstance(A, fx.Proxy) or isinstance(B, fx.Proxy):
        return fx.Proxy.__torch_function__(matmul, (), (A, B), {"precision": precision})
    if not isinstance(A, Tensor):  # Autocast is only for PyTorch's own results.
        result = cupy_calls.repeat((A, B, None), 1.0, 0.0, (matmul, precision))
        return _matmul_of_arrays(A, B, precision) if result is None else result
    if not isinstance(B, Tensor):
        return through_tensors(partial(matmul, precision=precision), A, B)
    if has_own_product(A) or has_own_product(B):
        check_operands(A=A, B=B)
        return torch.matmul(A, B)
    return _dense_matmul(autocast(A), autocast(B), precision)


def _matmul_of_arrays(A: Any, B: Any, precision: str | None) -> Any:
    result = through_tensors(partial(_dense_matmul, precision=precision), A, B)
    if cupy_calls.can_remember(arrays := (A, B, None), 1.0, key := (matmul, precision)):
        a, b = as_tensors(*arrays).values()
        a, b = torch.atleast_2d(a), b.mT if b.ndim > 1 else b[None]
        if is_one_gemm(a, b):
            options = Options(precision=_offered(precision, a))
            problem = eager.checked(tensors := {"A": a, "B": b}, 1.0, 0.0, options)
            cupy_calls.remember(arrays, 1.0, key, problem, tensors, result)
    return result


def _dense_matmul(A: Tensor, B: Tensor, precision: str | None) -> Tensor:
    check_operands(A=A, B=B)
    if not torch.jit.is_tracing() and A.shape[-1] != B.shape[-2 if B.ndim > 1 else 0]:
        raise ValueError(
            f"A has shape {tuple(A.shape)} and B has shape {tuple(B.shape)}; "
            "matmul takes A as M x K and B as K x N"
        )
    return _with_vectors(A, B.transpose(-1, -2) if B.ndim > 1 else B, None, precision)


def linear(
    x: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    precision: str | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`: the weight is N x K.

    `precision` is `gemm`'s. It is ignored for a type that does not offer it.
    """
    if isinstance(weight, Quantized):
        check_operands(x=x)
        return quantized_product(autocast(x), weight, bias)
    if isinstance(x, fx.Proxy) or isinstance(weight, fx.Proxy) or isinstance(bias, fx.Proxy):
        return fx.Proxy.__torch_function__(linear, (), (x, weight, bias), {"precision": precision})
    check_operands(x=x, weight=weight)
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"bias is a {type(bias).__name__}; pass a torch tensor or None")
    if x.layout == torch.jagged and isinstance(x.shape[-1], int) and weight.ndim == 2:
        return _with_values(x, linear(x.values(), weight, bias, precision=precision))
    if has_own_product(x) or has_own_product(weight):
        return nn.functional.linear(x, weight, bias)
    if not torch.jit.is_tracing():  # It would warn of every test of a size.
        if weight.ndim > 2 or x.shape[-1] != weight.shape[-1]:
            raise ValueError(
                f"x has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}; "
                "linear takes x as ... x K and weight as N x K"
            )
        if bias is not None and bias.numel() == 1:
            bias = bias.reshape(1).expand(weight.shape[0] if weight.ndim > 1 else 1)
    # The epilogue reads an fp32 bias as it is, so autocast need not round it.
    return _with_vectors(autocast(x), autocast(weight), bias, precision)


def check_precision(precision: Any) -> None:
    if precision not in ALL_PRECISIONS:
        raise ValueError(f"precision is {precision!r}; use one of {ALL_PRECISIONS}")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as `torch.autocast` would hand it to a product."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(tensor, Tensor) or tensor.is_meta:
        return tensor
    place = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if not is_eligible or not torch.is_autocast_enabled(place):
        return tensor
    dtype = torch.get_autocast_dtype(place)
    if tensor.is_cuda and tensor.dtype != dtype and tensor.requires_grad and tensor.is_leaf:
        # This returns a view of its operand, which autocast casts once for the whole block.
        return torch.einsum("...->...", tensor)
    return tensor.to(dtype)


def check_operands(**operands: Any) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            kind = type(operand).__name__
            raise TypeError(f"{name} is a {kind}; pass a torch tensor, or call gemm")
        if operand.ndim == 0:
            raise ValueError(f"{name} has no dimensions; pass a vector or a matrix")


def has_own_product(tensor: Tensor) -> bool:
    """Whether it is not a dense matrix of numbers: a nested, sparse or quantized one, say."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter:
        return tensor.is_nested or tensor.layout != torch.strided
    if kind.__module__.startswith(TRANSPARENT_PACKAGES):
        return False
    bases = [base for base in kind.__mro__ if not issubclass(nn.Parameter, base)]
    return any("__torch_function__" in vars(b) or "__torch_dispatch__" in vars(b) for b in bases)


def _with_values(jagged: Any, values: Tensor) -> Tensor:
    extents = jagged._ragged_idx, jagged._maybe_min_seqlen, jagged._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(
        values, jagged.offsets(), jagged.lengths(), *extents
    )


def _with_vectors(a: Tensor, b: Tensor, bias: Tensor | None, precision: str | None) -> Tensor:
    if b.ndim == 1:
        return _with_vectors(a, b[None], bias, precision).squeeze(-1)
    if a.ndim == 1:
        return _with_vectors(a[None], b, bias, precision).squeeze(-2)
    return product(a, b, bias, precision if precision is None else _offered(precision, a))


def _offered(precision: str | None, operand: Tensor) -> str | None:
    check_precision(precision)
    return precision if precision in PRECISIONS.get(operand.dtype, ()) else None
