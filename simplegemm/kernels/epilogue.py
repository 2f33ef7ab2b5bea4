"""From sums to C: activation(alpha * scales * sum + beta * C + bias), rounded once."""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Float64, Int32, Int64, cute

from ..core.dtypes import BIASES, DType
from ..core.problem import ACTIVATIONS
from . import activations
from .common import numeric, offset, pointer, vector_at
from .interface import EpilogueArguments, Scale, Shape


class Epilogue(NamedTuple):
    shape: Shape
    options: EpilogueArguments
    c: cute.Pointer
    bias_address: Int64
    scale_addresses: tuple[Int64, Int64]
    alpha: cutlass.Numeric  # of the type that the epilogue computes in: fp32, fp64 or int32
    beta: cutlass.Numeric


def make_epilogue(
    dtype: DType,
    shape: Shape,
    options: EpilogueArguments,
    addresses: tuple[Int64, Int64, Int64, Int64],
    alpha: Float64,
    beta: Float64,
) -> Epilogue:
    c, bias, *scales = addresses
    wide, start = numeric(dtype.sum_type), pointer(numeric(dtype), c)
    return Epilogue(shape, options, start, bias, tuple(scales), wide(alpha), wide(beta))


@cute.jit
def load_bias(epilogue: Epilogue, coordinates: list[tuple[Int32, Int32]]) -> cute.Tensor:
    """The bias at each (row, column), or zeros. Coordinates past C's edge read the edge."""
    options, shape, wide = epilogue.options, epilogue.shape, type(epilogue.alpha)
    values = cute.make_rmem_tensor(len(coordinates), wide)
    values.fill(0.0)
    for code in cutlass.range_constexpr(len(BIASES)):
        if cutlass.const_expr(8 * BIASES[code].size <= wide.width):
            if options.bias_type == code + 1:
                bias = pointer(numeric(BIASES[code]), epilogue.bias_address)
                for i in cutlass.range_constexpr(len(coordinates)):
                    row = cutlass.min(coordinates[i][0], shape.rows - 1)
                    column = cutlass.min(coordinates[i][1], shape.columns - 1)
                    at = row * options.bias_row_stride + column * options.bias_column_stride
                    term = vector_at(bias + at, 1)[0].to(numeric(BIASES[code].sum_type))
                    values[i] = term.to(wide)
    return values


@cute.jit
def load_scales(
    epilogue: Epilogue,
    side: cutlass.Constexpr[int],
    rows: list[Int32],
    batch: tuple[Int32, Int32],
) -> cute.Tensor:
    """The scales of these rows of A (side 0) or B (side 1), or ones."""
    scale: Scale = (epilogue.options.scale_a, epilogue.options.scale_b)[side]
    values = cute.make_rmem_tensor(len(rows), Float32)
    values.fill(1.0)
    if scale.is_given != 0:
        start = pointer(Float32, epilogue.scale_addresses[side])
        start += batch[0] * scale.batch0 + batch[1] * scale.batch1
        for i in cutlass.range_constexpr(len(rows)):
            row = cutlass.min(rows[i], epilogue.shape[side] - 1)
            values[i] = vector_at(start + row * scale.row, 1)[0]
    return values


def add_old_c(epilogue: Epilogue, values: cute.Tensor, old_c: cute.Tensor) -> None:
    values.store(values.load() + old_c.load().to(values.element_type) * epilogue.beta)


def activate(activation: str, values: cute.Tensor) -> None:
    for i in range(cute.size(values)):
        values[i] = getattr(activations, activation)(values[i])


@cute.jit
def finish_run(
    epilogue: Epilogue,
    sums: cute.Tensor,
    row: Int32,
    column: Int32,
    batch: tuple[Int32, Int32],
) -> None:
    """Turn the sums of a few neighbours in one row into elements of a C with any strides.

    `column` is a multiple of their count. What lies past C's edge is dropped. The terms are chosen
    at run time, so one compiled kernel serves every combination.
    """
    options, columns = epilogue.options, epilogue.shape.columns
    length, wide = cute.size(sums), type(epilogue.alpha)
    start = epilogue.c + offset(options.c, row, column, batch)
    is_inside, is_whole = row < epilogue.shape.rows, column + length <= columns
    # The usual case jumps over no code: in a short kernel, each jump waits for instructions.
    if is_inside & is_whole & (options.is_plain != 0):
        vector_at(start, length).store((sums.load().to(wide) * epilogue.alpha).to(start.dtype))
    elif is_inside & (column < columns):
        is_vector = (options.c_is_aligned != 0) & is_whole
        rounded = cute.make_rmem_tensor(length, epilogue.c.dtype)
        values = cute.make_rmem_tensor(length, wide)
        values.store(sums.load().to(wide))
        if cutlass.const_expr(wide.is_float):
            if (options.scale_a.is_given | options.scale_b.is_given) != 0:
                down = load_scales(epilogue, 0, [row], batch)[0].to(wide)
                across = load_scales(epilogue, 1, [column + i for i in range(length)], batch)
                # The scales go first: a huge and a tiny one must not overflow on their own.
                values.store(values.load() * (across.load().to(wide) * down))
        values.store(values.load() * epilogue.alpha)
        if options.reads_c != 0:
            if is_vector:
                rounded.store(vector_at(start, length).load())
            else:
                for i in cutlass.range_constexpr(length):
                    inside = cutlass.min(i, columns - 1 - column)
                    rounded[i] = vector_at(start + inside * options.c.column, 1)[0]
            add_old_c(epilogue, values, rounded)
        if cutlass.const_expr(wide.is_float):
            if options.bias_type != 0:
                bias = load_bias(epilogue, [(row, column + i) for i in range(length)])
                values.store(values.load() + bias.load())
            if options.activation != 0:
                for code in cutlass.range_constexpr(len(ACTIVATIONS)):
                    if options.activation == code + 1:
                        activate(ACTIVATIONS[code], values)
        rounded.store(values.load().to(rounded.element_type))
        if is_vector:
            vector_at(start, length).store(rounded.load())
        else:
            for i in cutlass.range_constexpr(length):
                if column + i < columns:
                    vector_at(start + i * options.c.column, 1)[0] = rounded[i]
