"""From sums to C: loads the epilogue's terms, applies them and rounds once."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from ..core.dtypes import BIASES, FP32, DType
from ..core.epilogue import ACTIVATIONS, apply
from ..core.roles import ROLES, VECTORS
from . import activations
from .common import element, numeric, offset, pointer, vector_at
from .records import EpilogueArguments, Shape


class EpilogueParams(NamedTuple):
    """The arguments, with the types that the kernel was compiled for."""

    arguments: EpilogueArguments
    c: cute.Pointer
    alpha: cutlass.Numeric  # of the type that the epilogue computes in: fp32, fp64 or int32
    beta: cutlass.Numeric

    @property
    def shape(self) -> Shape:
        return self.arguments.shape


def make_epilogue(dtype: DType, arguments: EpilogueArguments) -> EpilogueParams:
    wide, c = numeric(dtype.sum_type), pointer(numeric(dtype), arguments.c.address)
    return EpilogueParams(arguments, c, wide(arguments.alpha), wide(arguments.beta))


@cute.jit
def load_vector(
    epilogue: EpilogueParams,
    name: cutlass.Constexpr[str],
    places: list[tuple[Int32, Int32]],
    batch: tuple[Int32, Int32],
) -> cute.Tensor:
    """A scale or an input at each (row, column). Places past C's edge read the edge."""
    (view, given), role = epilogue.arguments.vectors[VECTORS.index(name)], ROLES[name]
    shape, wide = epilogue.shape, type(epilogue.alpha)
    values = cute.make_rmem_tensor(len(places), wide)
    values.fill(role.neutral)
    if given != 0:
        for code in cutlass.range_constexpr(len(BIASES)):
            dtype = BIASES[code]
            if cutlass.const_expr(dtype is FP32 if role.scales else dtype.bits <= wide.width):
                if given == code + 1:
                    for i in cutlass.range_constexpr(len(places)):
                        row = cutlass.min(places[i][0], shape.rows - 1)
                        column = cutlass.min(places[i][1], shape.columns - 1)
                        term = vector_at(element(numeric(dtype), view, row, column, batch), 1)[0]
                        values[i] = term.to(numeric(dtype.sum_type)).to(wide)
    return values


def finish_values(
    epilogue: EpilogueParams, sums: cute.Tensor, activate: Callable, **terms: Any
) -> cute.TensorSSA:
    """`terms` are those of `apply`: each a scalar, or a value for each sum."""
    values = sums.load().to(type(epilogue.alpha))
    return apply(values, _fma, activate, alpha=epilogue.alpha, beta=epilogue.beta, **terms)


def _fma(x: cute.TensorSSA, y: Any, z: Any) -> cute.TensorSSA:
    """Spelled out, so that every kernel rounds alike."""
    if not x.dtype.is_float:
        return x * y + z
    y, z = (
        each if isinstance(each, cute.TensorSSA) else cute.full_like(x, each) for each in (y, z)
    )
    return cute.math.fma(x, y, z)


def activate(activation: str | None, values: cute.TensorSSA) -> cute.TensorSSA:
    if activation is None:
        return values
    results = cute.make_rmem_tensor(values.shape, values.dtype)
    for i in range(cute.size(results)):
        results[i] = getattr(activations, activation)(values[i])
    return results.load()


@cute.jit
def _activate_by_code(chosen: Int32, values: cute.TensorSSA) -> cute.TensorSSA:
    if cutlass.const_expr(values.dtype.is_float):
        if chosen != 0:
            for code in cutlass.range_constexpr(len(ACTIVATIONS)):
                if chosen == code + 1:
                    values = activate(ACTIVATIONS[code], values)
    return values


def _load_terms(epilogue: EpilogueParams, places: list, batch: tuple[Int32, Int32]) -> dict:
    """For neighbours in one row, which share A's scale."""
    terms = {}
    for name in VECTORS if type(epilogue.alpha).is_float else ():
        is_shared = ROLES[name].scales == "A"
        values = load_vector(epilogue, name, places[:1] if is_shared else places, batch)
        terms[name] = values[0] if is_shared else values.load()
    return terms


@cute.jit
def finish_run(
    epilogue: EpilogueParams,
    sums: cute.Tensor,
    row: Int32,
    column: Int32,
    batch: tuple[Int32, Int32],
) -> None:
    """Turn the sums of a few neighbours in one row into elements of a C with any strides.

    `column` is a multiple of their count. What lies past C's edge is dropped. The terms are chosen
    at run time, so one compiled kernel serves every combination.
    """
    options, columns, length = epilogue.arguments, epilogue.shape.columns, cute.size(sums)
    start, step = (
        epilogue.c + offset(options.c.strides, row, column, batch),
        options.c.strides.column,
    )
    is_inside, is_whole = row < epilogue.shape.rows, column + length <= columns
    # The usual case jumps over no code: in a short kernel, each jump waits for instructions.
    if is_inside & is_whole & (options.is_plain != 0):
        plain = finish_values(epilogue, sums, partial(activate, None))
        vector_at(start, length).store(plain.to(start.dtype))
    elif is_inside & (column < columns):
        is_vector = (options.c_is_aligned != 0) & is_whole
        terms = _load_terms(epilogue, [(row, column + i) for i in range(length)], batch)
        c = cute.make_rmem_tensor(length, start.dtype)
        c.fill(-0.0 if cutlass.const_expr(start.dtype.is_float) else 0)
        if options.reads_c != 0:
            if is_vector:
                c.store(vector_at(start, length).load())
            else:
                for i in cutlass.range_constexpr(length):
                    c[i] = vector_at(start + cutlass.min(i, columns - 1 - column) * step, 1)[0]
        old_c, chosen = c.load().to(type(epilogue.alpha)), options.activation
        values = finish_values(
            epilogue, sums, partial(_activate_by_code, chosen), old_c=old_c, **terms
        )
        c.store(values.to(start.dtype))
        if is_vector:
            vector_at(start, length).store(c.load())
        else:
            for i in cutlass.range_constexpr(length):
                if column + i < columns:
                    vector_at(start + i * step, 1)[0] = c[i]
