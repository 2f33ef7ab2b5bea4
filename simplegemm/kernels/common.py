"""Small pieces that every kernel uses."""

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from ..core.dtypes import DType
from . import pointers
from .records import Divisor, Shape, Strides, View


def numeric(dtype: DType) -> type[cutlass.Numeric]:
    return getattr(cutlass, dtype.dsl)


def pointer(dtype: type[cutlass.Numeric], address: Int64, alignment: int = 0) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=alignment or None)


def offset(strides: Strides, row: Int32, column: Int32, batch: tuple[Int32, Int32]) -> Int64:
    """In elements. The strides are 64 bits wide, and so is the arithmetic."""
    within = row * strides.row + column * strides.column
    return within + pointers.distance(strides, batch)


def element(
    dtype: type[cutlass.Numeric], view: View, row: Int32, column: Int32, batch: tuple[Int32, Int32]
) -> cute.Pointer:
    return pointer(dtype, view.address) + offset(view.strides, row, column, batch)


def aligned_matrices(
    dtype: type[cutlass.Numeric], view: View, shape: Shape, row_major: bool
) -> cute.Tensor:
    """(rows, columns, batch0, batch1), with the contiguous dimension known to the compiler."""
    vector = 128 // dtype.width
    strides, shape = pointers.batch_dimensions(view.strides, shape, vector)
    row, column, batch0, batch1 = (cute.assume(stride, divby=vector) for stride in strides)
    stride = (row, 1, batch0, batch1) if row_major else (1, column, batch0, batch1)
    layout = cute.make_layout(tuple(shape), stride=stride)
    return cute.make_tensor(pointer(dtype, view.address, 16), layout)


def matrix_of(
    matrices: cute.Tensor, strides: Strides | None, batch: tuple[Int32, Int32]
) -> cute.Tensor:
    """One of `aligned_matrices`, or of their TMA coordinates."""
    matrix: cute.Tensor = matrices[(None, None, *pointers.coordinates(strides, batch))]
    return matrix


def vector_at(start: cute.Pointer, length: int) -> cute.Tensor:
    """`length` elements that the caller knows to be aligned for a single access."""
    size = length * start.dtype.width // 8
    aligned = cute.make_ptr(start.dtype, start.toint(), start.memspace, assumed_align=min(size, 16))
    return cute.make_tensor(aligned, cute.make_layout(length))


def window(registers: cute.Tensor, start: int, length: int) -> cute.Tensor:
    """A run of a register array, as a flat tensor."""
    return cute.make_tensor(registers.iterator + start, cute.make_layout(length))


def divide(dividend: Int32, divisor: Divisor | Int32 | int) -> tuple[Int32, Int32]:
    """divmod for numbers that are never negative, which needs no sign corrections."""
    unsigned = Uint32(dividend)
    if isinstance(divisor, Divisor):
        high = cute.arch.mul_hi(unsigned, Uint32(divisor.multiplier))
        quotient, divisor = Int32((high + unsigned) >> Uint32(divisor.shift)), divisor.value
    else:
        quotient = Int32(unsigned // Uint32(divisor))
    return quotient, dividend - quotient * divisor


def ceil_div(dividend: Int32, divisor: Divisor | int) -> Int32:
    value = divisor.value if isinstance(divisor, Divisor) else divisor
    return divide(dividend + value - 1, divisor)[0]
