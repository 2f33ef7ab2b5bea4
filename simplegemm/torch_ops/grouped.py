"""`grouped_mm`: PyTorch's conventions for grouped products, with both passes on our kernels."""

from typing import Any

import torch
from torch import Tensor, fx

from ..core.operand import VECTOR_BYTES
from ..frontend.api import gemm
from ..frontend.operands import broadcasts_to
from .autograd import check_operands, has_own_product
from .product import is_transposed, needs_dispatcher, needs_grad

_library = torch.library.Library("simplegemm", "FRAGMENT")
_library.define(
    "grouped_mm(Tensor a, Tensor b, Tensor? ends, Tensor? bias, ScalarType? out_dtype) -> Tensor"
)
_OP = torch.ops.simplegemm.grouped_mm.default


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A product for each group, as `torch.nn.functional.grouped_mm`. `offs` holds the groups' ends.

    M x K by G x K x N cuts M, G x M x K by K x N cuts N, and M x K by K x N cuts K and gives
    G x M x N. Two 3-D operands take no `offs`. Where M is cut, `bias` is N or G x N; otherwise it
    broadcasts to the result. What lies past the last end is not written, in gradients either.
    """
    options: dict[str, Any] = {"offs": offs, "bias": bias, "out_dtype": out_dtype}
    if isinstance(mat_a, fx.Proxy) or isinstance(mat_b, fx.Proxy):
        return fx.Proxy.__torch_function__(grouped_mm, (), (mat_a, mat_b), options)
    check_operands(mat_a=mat_a, mat_b=mat_b)
    if has_own_product(mat_a) or has_own_product(mat_b):
        return torch._grouped_mm(mat_a, mat_b, **options)
    check_groups(mat_a, mat_b, offs)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is {out_dtype!r}; pass a torch.dtype or None")
    if mat_a.dtype != mat_b.dtype and not mat_a.dtype.itemsize == mat_b.dtype.itemsize == 1:
        raise TypeError(f"mat_a is {mat_a.dtype} and mat_b is {mat_b.dtype}; they must be alike")
    if mat_a.dtype.itemsize == 1 and out_dtype is None:
        raise TypeError(f"mat_a is {mat_a.dtype}, which no result can be; pass out_dtype")
    if bias is None:
        return _product(mat_a, mat_b, offs, None, out_dtype)
    if not isinstance(bias, Tensor):
        raise TypeError(f"bias is a {type(bias).__name__}; pass a torch tensor or None")
    if mat_a.ndim < mat_b.ndim:
        bias = _expanded(bias, (mat_b.shape[0], mat_b.shape[2]))
        return _product(mat_a, mat_b, offs, bias, out_dtype)
    bias = _expanded(bias, result_shape(mat_a, mat_b, offs))
    return _product(mat_a, mat_b, offs, None, out_dtype).add_(bias)


def check_groups(a: Tensor, b: Tensor, ends: Any) -> None:
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"mat_a has shape {tuple(a.shape)} and mat_b has shape {tuple(b.shape)}; "
            "grouped_mm takes M x K or G x M x K, and K x N or G x K x N"
        )
    if a.ndim == b.ndim == 3:
        if ends is not None:
            raise ValueError("offs is given, but two 3-D operands have nothing for it to cut")
        count = a.shape[0]
    elif not isinstance(ends, Tensor) or ends.dtype != torch.int32 or ends.ndim != 1:
        found = "None" if ends is None else f"a {type(ends).__name__}"
        found = f"{ends.ndim}-D and {ends.dtype}" if isinstance(ends, Tensor) else found
        raise TypeError(f"offs is {found}; pass a 1-D int32 tensor with the end of each group")
    elif not (count := ends.shape[0]):
        raise ValueError("offs is empty; it must hold the end of each group")
    for name, operand in (("mat_a", a), ("mat_b", b)):
        if operand.ndim == 3 and operand.shape[0] != count:
            raise ValueError(f"{name} has {operand.shape[0]} matrices, for {count} groups")


def _expanded(bias: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not broadcasts_to(bias.shape, shape):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, which does not broadcast to {shape}")
    return bias.expand(shape)


def result_shape(a: Tensor, b: Tensor, ends: Tensor | None) -> tuple[int, ...]:
    matrix = (a.shape[-2], b.shape[-1])
    return matrix if a.ndim != b.ndim else ((a if ends is None else ends).shape[0], *matrix)


def new_result(a: Tensor, b: Tensor, ends: Any, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """With PyTorch's strides: except on AMD's GPUs, each row starts on a 16-byte boundary."""
    shape, dtype = result_shape(a, b, ends), out_dtype or a.dtype
    step = 1 if torch.version.hip else VECTOR_BYTES // dtype.itemsize
    row = (shape[-1] + step - 1) // step * step
    return a.new_empty_strided(shape, (shape[-2] * row, row, 1)[-len(shape) :], dtype=dtype)


def as_gemm(a: Tensor, b: Tensor, result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`gemm`'s A, B and C. It cuts no columns, so such a product is run transposed."""
    return (b.mT, a, result.mT) if a.ndim > b.ndim else (a, b.mT, result)


def _multiply(a: Tensor, b: Tensor, ends: Any, bias: Any, out_dtype: Any) -> Tensor:
    result = new_result(a, b, ends, bias, out_dtype)
    if bias is None and not a.shape[-1]:  # `gemm` refuses groups of rows with nothing to sum.
        return result.zero_()
    with torch.no_grad():
        gemm(*as_gemm(a, b, result), bias=bias, groups=ends)
    return result


def _product(a: Tensor, b: Tensor, ends: Any, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """A plain call with no gradient skips the dispatcher, to save host time."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        run: Any = _OP
    elif needs_dispatcher(a, b, bias):
        run = _Transformed.apply
    elif needs_grad(a, b, bias) or a.is_meta or torch._C._len_torch_dispatch_stack():
        run = _OP
    else:
        run = _multiply
    return run(a, b, ends, bias, out_dtype)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, ends, *_ = inputs
    needs_a, needs_b, *_ = ctx.needs_input_grad
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, ends)
    ctx.dtype, ctx.transposed = a.dtype, (is_transposed(a), is_transposed(b))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """In every form, each gradient is a grouped product with the same ends."""
    a, b, ends = ctx.saved_tensors
    needs_a, needs_b, _, needs_bias, _ = ctx.needs_input_grad
    narrow = grad.to(ctx.dtype)
    return (
        _laid_out(narrow, b.mT, ends, ctx.transposed[0]) if needs_a else None,
        _laid_out(a.mT, narrow, ends, ctx.transposed[1]) if needs_b else None,
        None,
        _product(grad.new_ones(1, grad.shape[0]), grad, ends)[:, 0] if needs_bias else None,
        None,
    )


def _laid_out(a: Tensor, b: Tensor, ends: Tensor | None, transposed: bool) -> Tensor:
    """Autograd would copy a gradient whose layout is not its operand's."""
    return _product(b.mT, a.mT, ends).mT if transposed else _product(a, b, ends)


class _Transformed(torch.autograd.Function):
    """`torch.func` refuses the derivative that a custom op registers, but takes this."""

    generate_vmap_rule = True
    setup_context, backward = staticmethod(_save), staticmethod(_backward)

    @staticmethod
    def forward(a: Tensor, b: Tensor, ends: Any, bias: Any, out_dtype: Any) -> Tensor:
        return _OP(a, b, ends, bias, out_dtype)


_library.impl("grouped_mm", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, new_result, lib=_library)
torch.library.register_autograd(_OP, _backward, setup_context=_save, lib=_library)
