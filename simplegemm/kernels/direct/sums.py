"""The second launch of a split K: a patch is one element of C, and its terms are partial sums."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from ..common import element, vector_at
from .kernel import DirectKernel
from .patch import Patch, times


class SumKernel(DirectKernel):
    @cute.jit
    def main_loop(self, arguments: Any, patch: Patch, lane: Int32, acc: cute.Tensor) -> None:
        """B holds the partial sums, and its second batch stride steps from split to split."""
        shared, count = arguments.product, self.spec.config.blk[2]
        row = cutlass.min(patch.rows.first, shared.shape.rows - 1)
        column = cutlass.min(patch.columns.first, shared.shape.columns - 1)
        start = element(self.wide, shared.b, row, column, patch.batch)
        total, parts = self.run_of(acc, 0), self.run_length
        for first in cutlass.range(lane, shared.k, count * shared.lanes, unroll=1):
            terms = cute.make_rmem_tensor((parts, count), self.wide)
            terms.fill(0)
            for i in cutlass.range_constexpr(count):
                split = first + i * shared.lanes
                partial = vector_at(start + times(split, shared.b.strides.batch1), parts)
                if split < shared.k:
                    terms[None, i].store(partial.load())
            for i in cutlass.range_constexpr(count):
                total.store(total.load() + terms[None, i].load())
