"""The passes before and after the real product that stands for a complex one.

Both see a complex matrix as real pairs: its strides count real numbers.
"""

import cutlass
from cutlass import Int32, cute

from ..base import Kernel
from ..common import element, numeric, vector_at
from ..interface import COPY_ROWS_PER_THREAD, COPY_THREADS, CombineSpec, ExpandSpec
from ..records import CombineArguments, ComplexTerm, ExpandArguments, View
from .repack import locate

ROWS = COPY_ROWS_PER_THREAD


class _Pass(Kernel):
    threads = COPY_THREADS

    def __init__(self, spec: ExpandSpec | CombineSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.real = numeric(spec.real)

    def load(self, view: View, rows: list[Int32], column: Int32, batch: tuple) -> cute.Tensor:
        """(real or imaginary, row). The parts load apart, as a pair need not be aligned."""
        pairs = cute.make_rmem_tensor((2, ROWS), self.real)
        for i, row in enumerate(rows):
            start = element(self.real, view, row, column, batch)
            pairs[0, i], pairs[1, i] = vector_at(start, 1)[0], vector_at(start + 1, 1)[0]
        return pairs

    def store_pair(self, at: cute.Pointer, first: cutlass.Numeric, second: cutlass.Numeric) -> None:
        pair = cute.make_rmem_tensor(2, self.real)
        pair[0], pair[1] = first, second
        vector_at(at, 2).store(pair.load())


class ExpandKernel(_Pass):
    """Writes each x + iy as the block [[x, +-y], [+-y, +-x]], or as its first row alone."""

    record = ExpandArguments

    @cute.kernel
    def kernel(self, arguments: ExpandArguments) -> None:
        copy = arguments.copy
        rows, column, batch, is_inside = locate(copy, cute.arch.block_idx()[0], 1, ROWS)
        upper, lower, corner = (sign.to(self.real) for sign in arguments.signs)
        self.wait_for_prior_grid()
        if is_inside:
            pairs = self.load(copy.source, rows, column, batch)
            for i in cutlass.range_constexpr(ROWS):
                x, y = pairs[0, i], pairs[1, i]
                block = element(self.real, copy.destination, rows[i], column, batch)
                self.store_pair(block, x, upper * y)
                if arguments.second_row != 0:
                    self.store_pair(block + arguments.second_row, lower * y, corner * x)


class CombineKernel(_Pass):
    """C = alpha * product + beta * C + bias. The product may lie in C itself."""

    record = CombineArguments

    @cute.kernel
    def kernel(self, arguments: CombineArguments) -> None:
        copy = arguments.copy
        rows, column, batch, is_inside = locate(copy, cute.arch.block_idx()[0], 1, ROWS)
        total = cute.make_rmem_tensor((2, ROWS), self.real)
        total.fill(0.0)
        self.wait_for_prior_grid()
        if is_inside:
            for term in arguments.terms:
                if term.sign != 0:
                    pairs = self.load(term.view, rows, column, batch)
                    for i in cutlass.range_constexpr(ROWS):
                        added = scale_pair(term, pairs[0, i], pairs[1, i])
                        total[0, i], total[1, i] = total[0, i] + added[0], total[1, i] + added[1]
            for i in cutlass.range_constexpr(ROWS):
                at = element(self.real, copy.destination, rows[i], column, batch)
                x, y = total[0, i], total[1, i] * arguments.sign.to(self.real)
                if copy.is_aligned != 0:
                    self.store_pair(at, x, y)
                else:
                    vector_at(at, 1)[0], vector_at(at + 1, 1)[0] = x, y


def scale_pair(term: ComplexTerm, x: cutlass.Numeric, y: cutlass.Numeric) -> tuple:
    """x + iy times the term's factor. A real factor must not turn an infinity into a NaN."""
    wide, y = type(x), y * term.sign.to(type(y))
    real, imaginary = term.factor.to(wide), term.imaginary_factor.to(wide)
    return tuple(
        wide(cutlass.select_(imaginary == 0, own * real, own * real + other * imaginary))
        for own, other in ((x, -y), (y, x))
    )
