"""Puts A's columns in the order in which a permuted weight is stored, as for GPTQ's act-order."""

import cutlass
from cutlass import Int16, Int32, cute

from ..base import Kernel
from ..common import divide, element, pointer, vector_at
from .interface import GATHER_WIDTH, PASS_THREADS, GatherArguments


class GatherKernel(Kernel):
    record, threads = GatherArguments, PASS_THREADS

    @cute.kernel
    def kernel(self, arguments: GatherArguments) -> None:
        shape, order = arguments.shape, pointer(Int32, arguments.permutation)
        row, block = divide(cute.arch.block_idx()[0], arguments.across)
        matrix, row = divide(row, shape.rows)
        batch = divide(matrix, shape.batch0)[::-1]
        first = (block * PASS_THREADS + cute.arch.thread_idx()[0]) * GATHER_WIDTH
        self.wait_for_prior_grid()
        if first < shape.columns:
            values = cute.make_rmem_tensor(GATHER_WIDTH, Int16)
            for i in cutlass.range_constexpr(GATHER_WIDTH):
                column = vector_at(order + cutlass.min(first + i, shape.columns - 1), 1)[0]
                values[i] = vector_at(element(Int16, arguments.source, row, column, batch), 1)[0]
            to = element(Int16, arguments.destination, row, first, batch)
            vector_at(to, GATHER_WIDTH).store(values.load())  # its rows are padded
