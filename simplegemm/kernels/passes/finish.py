"""Adds split-K's partial sums in a fixed order and applies the epilogue. K = 0 has no splits."""

import cutlass
from cutlass import Int64, cute

from ..base import Kernel
from ..common import ceil_div, divide, numeric, pointer, vector_at
from ..epilogue import finish_run, make_epilogue
from ..interface import FINISH_COLUMNS, FINISH_THREADS, FinishSpec
from ..records import FinishArguments

LOADS_IN_FLIGHT = 16


class FinishKernel(Kernel):
    record, threads = FinishArguments, FINISH_THREADS

    def __init__(self, spec: FinishSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.launch_options["min_blocks_per_mp"] = 1  # leaves registers for the loads in flight

    @cute.kernel
    def kernel(self, arguments: FinishArguments) -> None:
        epilogue = make_epilogue(self.spec.c, arguments.epilogue, self.spec.fusion)
        shape, strides = epilogue.shape, arguments.partials.strides
        first = pointer(numeric(self.spec.sums), arguments.partials.address)
        runs_per_row = ceil_div(shape.columns, FINISH_COLUMNS)
        run = Int64(cute.arch.block_idx()[0] * FINISH_THREADS + cute.arch.thread_idx()[0])
        while run < arguments.runs:
            column = cutlass.Int32(run % runs_per_row) * FINISH_COLUMNS
            row = cutlass.Int32(run // runs_per_row % shape.rows)
            batch1, batch0 = divide(cutlass.Int32(run // runs_per_row // shape.rows), shape.batch0)
            start = first + (row * strides.row + column + batch0 * strides.batch0)
            sums = cute.make_rmem_tensor(FINISH_COLUMNS, first.dtype)
            sums.fill(0)
            self.wait_for_prior_grid()
            for split in cutlass.range(0, arguments.splits, LOADS_IN_FLIGHT, unroll=1):
                terms = cute.make_rmem_tensor((FINISH_COLUMNS, LOADS_IN_FLIGHT), first.dtype)
                terms.fill(0)
                for i in cutlass.range_constexpr(LOADS_IN_FLIGHT):
                    partial = vector_at(start + (split + i) * strides.batch1, FINISH_COLUMNS)
                    if split + i < arguments.splits:
                        terms[None, i].store(partial.load())
                sums.store(
                    sums.load() + _pairwise([terms[None, i].load() for i in range(LOADS_IN_FLIGHT)])
                )
            # A gate comes here only with K = 0, when its sums are zeros too.
            finish_run(epilogue, sums, row, column, (batch0, batch1), sums)
            run += cute.arch.grid_dim()[0] * FINISH_THREADS


def _pairwise(terms: list[cute.TensorSSA]) -> cute.TensorSSA:
    """A tree of sums rounds less than a chain."""
    half = len(terms) // 2
    return _pairwise(terms[:half]) + _pairwise(terms[half:]) if half else terms[0]
