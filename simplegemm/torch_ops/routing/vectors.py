"""`mv`, `addmv` and `dot`, read as products of matrices with one column."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .operators import OPERATORS, Reading, read_product, read_sum


def _read_dot(first: Tensor, second: Tensor) -> Reading:
    return read_product(first.unsqueeze(0), second.unsqueeze(-1))


def _read_addmv(
    addend: Tensor, matrix: Tensor, vector: Tensor, *, out: Any = None, **coefficients: Any
) -> Reading:
    added = addend.unsqueeze(-1)
    column = added if out is addend else None if out is None else out.unsqueeze(-1)
    return read_sum(added, matrix, vector.unsqueeze(-1), out=column, **coefficients)


def _read_addmv_(addend: Tensor, *operands: Tensor, **coefficients: Any) -> Reading:
    return _read_addmv(addend, *operands, out=addend, **coefficients)


# PyTorch's `mv`, `mv.out` and `dot.out` call these.
READERS: dict[str, Callable[..., Reading]] = {
    "dot": _read_dot,
    "addmv": _read_addmv,
    "addmv.out": _read_addmv,
    "addmv_": _read_addmv_,
}
WITH_VECTORS = OPERATORS | {
    x: OPERATORS["addmm"]._replace(read=read) for x, read in READERS.items()
}


def kernel_for(
    name: str, of_matrices: Callable[..., Tensor], stock: Callable
) -> Callable[..., Tensor]:
    """`of_matrices` is the router's kernel, whose own results have a column too many."""

    def kernel(*arguments: Any, **keywords: Any) -> Tensor:
        out = arguments[0] if name == "addmv_" else keywords.get("out")
        if out is not None and out.shape != arguments[1].shape[:1]:  # Only PyTorch can resize it.
            return stock(*arguments, **keywords)
        result = of_matrices(*arguments, **keywords)
        if out is not None or result.ndim < 2:
            return result if out is None else out
        return torch.ops.aten._unsafe_view(result, () if name == "dot" else result.shape[:1])

    return kernel
