"""The passes before and after the real product that stands for a complex one.

Both see a complex matrix as real pairs: its strides count real numbers.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float64, Int32, Int64, cute

from ..common import numeric, offset, overlap_with_previous_launch, pointer, vector_at
from ..interface import (
    COPY_ROWS_PER_THREAD,
    COPY_THREADS,
    CombineArguments,
    CombineSpec,
    ExpandArguments,
    ExpandSpec,
    Strides,
)
from .repack import locate

ROWS = COPY_ROWS_PER_THREAD


class _Pass:
    shared_bytes = 0

    def __init__(self, spec: ExpandSpec | CombineSpec, capability: tuple[int, int]) -> None:
        self.real = numeric(spec.real)
        self.starts_early = capability >= (9, 0)

    def start(self, kernel: object, blocks: Int32, stream: CUstream) -> None:
        kernel.launch(
            grid=(blocks, 1, 1),
            block=(COPY_THREADS, 1, 1),
            stream=stream,
            use_pdl=self.starts_early,
        )

    def load(
        self, address: Int64, strides: Strides, rows: list[Int32], column: Int32, batch: tuple
    ) -> cute.Tensor:
        """(real or imaginary, row). The parts load apart, as a pair need not be aligned."""
        pairs = cute.make_rmem_tensor((2, ROWS), self.real)
        for i, row in enumerate(rows):
            start = pointer(self.real, address) + offset(strides, row, column, batch)
            pairs[0, i], pairs[1, i] = vector_at(start, 1)[0], vector_at(start + 1, 1)[0]
        return pairs

    def store_pair(self, at: cute.Pointer, first: cutlass.Numeric, second: cutlass.Numeric) -> None:
        pair = cute.make_rmem_tensor(2, self.real)
        pair[0], pair[1] = first, second
        vector_at(at, 2).store(pair.load())


class ExpandKernel(_Pass):
    """Writes each x + iy as the block [[x, +-y], [+-y, +-x]], or as its first row alone."""

    @cute.jit
    def __call__(
        self,
        source: Int64,
        destination: Int64,
        arguments: ExpandArguments,
        alpha: Float64,
        beta: Float64,
        stream: CUstream,
    ) -> None:
        self.start(self.kernel(source, destination, arguments), arguments.copy.blocks, stream)

    @cute.kernel
    def kernel(self, source: Int64, destination: Int64, arguments: ExpandArguments) -> None:
        copy = arguments.copy
        rows, column, batch, is_inside = locate(copy, cute.arch.block_idx()[0], 1, ROWS)
        upper, lower, corner = (sign.to(self.real) for sign in arguments.signs)
        if cutlass.const_expr(self.starts_early):
            overlap_with_previous_launch()
        if is_inside:
            pairs = self.load(source, copy.source, rows, column, batch)
            for i in cutlass.range_constexpr(ROWS):
                x, y = pairs[0, i], pairs[1, i]
                at = offset(copy.destination, rows[i], column, batch)
                block = pointer(self.real, destination) + at
                self.store_pair(block, x, upper * y)
                if arguments.second_row != 0:
                    self.store_pair(block + arguments.second_row, lower * y, corner * x)


class CombineKernel(_Pass):
    """C = alpha * product + beta * C + bias. The product may lie in C itself."""

    @cute.jit
    def __call__(
        self,
        product: Int64,
        c: Int64,
        bias: Int64,
        alpha_imaginary_bits: Int64,
        beta_imaginary_bits: Int64,
        arguments: CombineArguments,
        alpha: Float64,
        beta: Float64,
        stream: CUstream,
    ) -> None:
        imaginary_bits = (alpha_imaginary_bits, beta_imaginary_bits)
        kernel = self.kernel(product, c, bias, imaginary_bits, arguments, alpha, beta)
        self.start(kernel, arguments.copy.blocks, stream)

    @cute.kernel
    def kernel(
        self,
        product: Int64,
        c: Int64,
        bias: Int64,
        imaginary_bits: tuple,
        arguments: CombineArguments,
        alpha: Float64,
        beta: Float64,
    ) -> None:
        copy, signs = arguments.copy, arguments.signs
        rows, column, batch, is_inside = locate(copy, cute.arch.block_idx()[0], 1, ROWS)
        alpha_imaginary, beta_imaginary = (bits.bitcast(Float64) for bits in imaginary_bits)
        total = cute.make_rmem_tensor((2, ROWS), self.real)
        total.fill(0.0)
        if cutlass.const_expr(self.starts_early):
            overlap_with_previous_launch()
        if is_inside:
            if signs.product != 0:
                pairs = self.load(product, copy.source, rows, column, batch)
                self.add(total, pairs, signs.product, alpha, alpha_imaginary)
            if signs.old_c != 0:
                pairs = self.load(c, copy.destination, rows, column, batch)
                self.add(total, pairs, signs.old_c, beta, beta_imaginary)
            if signs.bias != 0:
                pairs = self.load(bias, arguments.bias, rows, column, batch)
                self.add(total, pairs, signs.bias, Float64(1), Float64(0))
            for i in cutlass.range_constexpr(ROWS):
                at = pointer(self.real, c) + offset(copy.destination, rows[i], column, batch)
                x, y = total[0, i], total[1, i] * signs.c.to(self.real)
                if copy.is_aligned != 0:
                    self.store_pair(at, x, y)
                else:
                    vector_at(at, 1)[0], vector_at(at + 1, 1)[0] = x, y

    @cute.jit
    def add(
        self, total: cute.Tensor, pairs: cute.Tensor, sign: Int32, real: Float64, imaginary: Float64
    ) -> None:
        for i in cutlass.range_constexpr(ROWS):
            x, y = pairs[0, i], pairs[1, i] * sign.to(self.real)
            total[0, i] += x * real.to(self.real)
            total[1, i] += y * real.to(self.real)
            if imaginary != 0:  # a real factor must not turn an infinity into a NaN
                total[0, i] -= y * imaginary.to(self.real)
                total[1, i] += x * imaginary.to(self.real)
