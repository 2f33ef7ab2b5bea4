"""Adds split-K's partial sums in a fixed order and applies the epilogue. K = 0 has no splits."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float64, Int64, cute

from ..common import ceil_div, divide, numeric, overlap_with_previous_launch, pointer, vector_at
from ..epilogue import finish_run, make_epilogue
from ..interface import FINISH_COLUMNS, FINISH_THREADS, FinishArguments, FinishSpec

LOADS_IN_FLIGHT = 16


class FinishKernel:
    shared_bytes = 0

    def __init__(self, spec: FinishSpec, capability: tuple[int, int]) -> None:
        self.spec = spec
        self.starts_early = capability >= (9, 0)

    @cute.jit
    def __call__(
        self,
        partials: Int64,
        c: Int64,
        bias: Int64,
        scale_a: Int64,
        scale_b: Int64,
        arguments: FinishArguments,
        alpha: Float64,
        beta: Float64,
        stream: CUstream,
    ) -> None:
        self.kernel(partials, c, bias, scale_a, scale_b, arguments, alpha, beta).launch(
            grid=(arguments.blocks, 1, 1),
            block=(FINISH_THREADS, 1, 1),
            min_blocks_per_mp=1,  # leaves registers for the loads in flight
            stream=stream,
            use_pdl=self.starts_early,
        )

    @cute.kernel
    def kernel(
        self,
        partials: Int64,
        c: Int64,
        bias: Int64,
        scale_a: Int64,
        scale_b: Int64,
        arguments: FinishArguments,
        alpha: Float64,
        beta: Float64,
    ) -> None:
        shape, strides = arguments.shape, arguments.partials
        places = (c, bias, scale_a, scale_b)
        epilogue = make_epilogue(self.spec.c, shape, arguments.epilogue, places, alpha, beta)
        first = pointer(numeric(self.spec.sums), partials)
        runs_per_row = ceil_div(shape.columns, FINISH_COLUMNS)
        run = Int64(cute.arch.block_idx()[0] * FINISH_THREADS + cute.arch.thread_idx()[0])
        while run < arguments.runs:
            column = cutlass.Int32(run % runs_per_row) * FINISH_COLUMNS
            row = cutlass.Int32(run // runs_per_row % shape.rows)
            batch1, batch0 = divide(cutlass.Int32(run // runs_per_row // shape.rows), shape.batch0)
            start = first + (row * strides.row + column + batch0 * strides.batch0)
            sums = cute.make_rmem_tensor(FINISH_COLUMNS, first.dtype)
            sums.fill(0)
            if cutlass.const_expr(self.starts_early):
                overlap_with_previous_launch()
            for split in cutlass.range(0, arguments.splits, LOADS_IN_FLIGHT, unroll=1):
                terms = cute.make_rmem_tensor((FINISH_COLUMNS, LOADS_IN_FLIGHT), first.dtype)
                terms.fill(0)
                for i in cutlass.range_constexpr(LOADS_IN_FLIGHT):
                    partial = vector_at(start + (split + i) * strides.batch1, FINISH_COLUMNS)
                    if split + i < arguments.splits:
                        terms[None, i].store(partial.load())
                for i in cutlass.range_constexpr(LOADS_IN_FLIGHT):
                    sums.store(sums.load() + terms[None, i].load())
            finish_run(epilogue, sums, row, column, (batch0, batch1))
            run += cute.arch.grid_dim()[0] * FINISH_THREADS
