"""What differs between real and complex numbers. Those multiply as they lie, with no expansion."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from ..common import element, numeric, vector_at
from ..direct_interface import ComplexArguments, DirectArguments, DirectSpec
from ..epilogue import finish_run, finish_values, make_epilogue
from ..passes.complex import scale_pair
from .patch import Batch


def arithmetic_of(spec: DirectSpec) -> "Real":
    return Complex(spec) if spec.a.is_complex else Real(spec)


class Real:
    record: type = DirectArguments
    parts = 1  # of a number

    def __init__(self, spec: DirectSpec) -> None:
        self.spec, self.wide = spec, numeric(spec.a.sum_type)

    def products(self, arguments: Any, a: list) -> list[tuple[int, Any, int]]:
        """The real products in a term: the sum's part, a factor from A, and B's part."""
        return [(0, a[0], 0)]

    def add_term(self, arguments: Any, total: cute.Tensor, a: list, b: list) -> None:
        for part, x, of_b in self.products(arguments, a):
            y, old = b[of_b], total[part]
            total[part] = cute.math.fma(x, y, old) if self.wide.is_float else x * y + old

    def scaled(self, arguments: Any, sums: cute.Tensor) -> cute.TensorSSA:
        """The whole epilogue, if alpha is its only term."""
        return finish_values(make_epilogue(self.spec.c, arguments.epilogue), sums)

    def finish(
        self, arguments: Any, sums: cute.Tensor, row: Int32, column: Int32, batch: Batch
    ) -> None:
        epilogue = make_epilogue(self.spec.c, arguments.epilogue, self.spec.fusion)
        finish_run(epilogue, sums, row, column, batch)


class Complex(Real):
    record, parts = ComplexArguments, 2

    def products(self, arguments: Any, a: list) -> list[tuple[int, Any, int]]:
        imaginary = a[1] * arguments.a_sign.to(self.wide)
        return [(0, a[0], 0), (1, a[0], 1), (0, -imaginary, 1), (1, imaginary, 0)]

    def scaled(self, arguments: Any, sums: cute.Tensor) -> cute.TensorSSA:
        values, alpha = cute.make_fragment_like(sums), arguments.epilogue.terms[0]
        for i in range(0, cute.size(sums), 2):
            values[i], values[i + 1] = scale_pair(alpha, sums[i], sums[i + 1])
        return values.load()

    @cute.jit
    def finish(
        self, arguments: Any, sums: cute.Tensor, row: Int32, column: Int32, batch: Batch
    ) -> None:
        shape, (c, terms, sign) = arguments.product.shape, arguments.epilogue
        for i in cutlass.range_constexpr(cute.size(sums) // 2):
            if (row < shape.rows) & (column + i < shape.columns):
                x, y = scale_pair(terms[0], sums[2 * i], sums[2 * i + 1])
                for term in terms[1:]:
                    if term.sign != 0:
                        at = element(self.wide, term.view, row, column + i, batch)
                        added = scale_pair(term, vector_at(at, 1)[0], vector_at(at + 1, 1)[0])
                        x, y = x + added[0], y + added[1]
                to = element(self.wide, c, row, column + i, batch)
                vector_at(to, 1)[0], vector_at(to + 1, 1)[0] = x, y * sign.to(self.wide)
