"""Copies matrices into aligned rows of 16-bit numbers, for a kernel that cannot take them as they
are: fp8 becomes fp16, which rounds nothing, or A's columns take the order of a permuted weight.
"""

import cutlass
from cutlass import Float16, Int32, cute

from ..base import Kernel
from ..common import divide, element, numeric, pointer, vector_at
from ..fp8 import convert
from ..interface import ROWS_THREADS, ROWS_WIDTH
from ..records import RowsArguments


class RowsKernel(Kernel):
    record, threads = RowsArguments, ROWS_THREADS

    @cute.kernel
    def kernel(self, arguments: RowsArguments) -> None:
        shape, bits = arguments.shape, getattr(cutlass, f"Int{self.spec.dtype.bits}")
        row, block = divide(cute.arch.block_idx()[0], arguments.across)
        matrix, row = divide(row, shape.rows)
        batch = divide(matrix, shape.batch0)[::-1]
        first = (block * ROWS_THREADS + cute.arch.thread_idx()[0]) * ROWS_WIDTH
        self.wait_for_prior_grid()
        if first < shape.columns:
            codes = cute.make_rmem_tensor(ROWS_WIDTH, bits)
            for i in cutlass.range_constexpr(ROWS_WIDTH):
                column = cutlass.min(first + i, shape.columns - 1)
                for order in arguments.permutation:
                    column = vector_at(pointer(Int32, order) + column, 1)[0]
                codes[i] = vector_at(element(bits, arguments.source, row, column, batch), 1)[0]
            values = convert(cute.recast_tensor(codes, numeric(self.spec.dtype)).load(), Float16)
            to = element(Float16, arguments.destination, row, first, batch)
            vector_at(to, ROWS_WIDTH).store(values)  # its rows are padded
