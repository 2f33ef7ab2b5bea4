"""Decides on the GPU which squares of C the moduli cannot serve, and multiplies those in fp64.

Every warp works out the same verdict from the rows' spreads, so no flags pass between kernels.
"""

import cutlass
from cutlass import Boolean, Int32, cute

from ..base import Kernel
from ..common import element, vector_at
from ..mma.kernel import MmaKernel
from ..records import Shape, View
from ..scheduler import locate
from ..simt.kernel import SimtKernel
from .interface import GUARD_TILE, Guard, GuardedArguments


def is_refused(guard: Guard, shape: Shape, row: Int32, column: Int32, matrix: Int32) -> Boolean:
    """Whether the square around this element of C is left to the native kernel."""
    widest_a = _widest(guard.a.spreads, row, shape.rows, matrix)
    return widest_a + _widest(guard.b.spreads, column, shape.columns, matrix) > guard.limit


def _widest(spreads: View, row: Int32, rows: Int32, matrix: Int32) -> Int32:
    first = (row & -GUARD_TILE) + cute.arch.lane_idx()
    own = [fact(spreads, first + i, rows, matrix) for i in range(0, GUARD_TILE, 32)]
    return cute.arch.warp_reduction(cutlass.max(*own), cutlass.max)


def fact(facts: View, row: Int32, rows: Int32, matrix: Int32) -> Int32:
    """A row past the edge reads the last one's."""
    at = element(Int32, facts, cutlass.min(row, rows - 1), 0, (matrix, 0))
    return Int32(vector_at(at, 1)[0])


class _Guarded(Kernel):
    """For a kernel that has one block for each tile, and whose tiles divide the guard's."""

    record = GuardedArguments

    @cute.kernel
    def kernel(self, arguments: GuardedArguments) -> None:
        product, (tile_m, tile_n, _) = arguments.product, self.spec.config.blk
        at, shape = locate(product.schedule, cute.arch.block_idx()[0]), product.epilogue.shape
        self.wait_for_prior_grid()
        if is_refused(arguments.guard, shape, at.m * tile_m, at.n * tile_n, at.batch0):
            self.run_block(product)


class GuardedMmaKernel(_Guarded, MmaKernel):
    pass


class GuardedSimtKernel(_Guarded, SimtKernel):
    pass
