"""The direct kernel for complex numbers, which it multiplies as they lie: nothing is expanded."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from ..common import element, vector_at
from ..direct_interface import ComplexArguments
from ..records import ComplexTerm
from .kernel import DirectKernel
from .patch import Batch


class ComplexKernel(DirectKernel):
    record, parts = ComplexArguments, 2

    def add_term(self, arguments: Any, total: cute.Tensor, a: list, b: list) -> None:
        fma, imaginary = cute.math.fma, a[1] * arguments.a_sign.to(self.wide)
        total[0] = fma(-imaginary, b[1], fma(a[0], b[0], total[0]))
        total[1] = fma(imaginary, b[0], fma(a[0], b[1], total[1]))

    def scaled(self, arguments: Any, sums: cute.Tensor) -> cute.TensorSSA:
        values, alpha = cute.make_fragment_like(sums), arguments.epilogue.terms[0]
        for i in range(0, self.run_length, 2):
            values[i], values[i + 1] = self.times(alpha, sums[i], sums[i + 1])
        return values.load()

    @cute.jit
    def finish(
        self, arguments: Any, sums: cute.Tensor, row: Int32, column: Int32, batch: Batch
    ) -> None:
        shape, (c, terms, sign) = arguments.product.shape, arguments.epilogue
        for i in cutlass.range_constexpr(self.run_length // 2):
            if (row < shape.rows) & (column + i < shape.columns):
                x, y = self.times(terms[0], sums[2 * i], sums[2 * i + 1])
                for term in terms[1:]:
                    if term.sign != 0:
                        at = element(self.wide, term.view, row, column + i, batch)
                        added = self.times(term, vector_at(at, 1)[0], vector_at(at + 1, 1)[0])
                        x, y = x + added[0], y + added[1]
                to = element(self.wide, c, row, column + i, batch)
                vector_at(to, 1)[0], vector_at(to + 1, 1)[0] = x, y * sign.to(self.wide)

    def times(self, term: ComplexTerm, x: Any, y: Any) -> tuple:
        """A real factor must not turn an infinity into a NaN."""
        real, imaginary = term.factor.to(self.wide), term.imaginary_factor.to(self.wide)
        y = y * term.sign.to(self.wide)
        return tuple(
            self.wide(cutlass.select_(imaginary == 0, own * real, own * real + other * imaginary))
            for own, other in ((x, -y), (y, x))
        )
