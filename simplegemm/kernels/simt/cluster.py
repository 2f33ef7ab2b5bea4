"""Split-K in one launch, on Hopper: a cluster's blocks add their sums through shared memory."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from ...configs.simt import LANES
from ..common import divide, vector_at
from ..epilogue import EpilogueParams, finish_run
from ..records import GemmArguments
from ..wgmma.cluster import add_splits
from .kernel import SimtKernel


class ClusterSimtKernel(SimtKernel):
    @cute.jit
    def __call__(self, arguments: GemmArguments, stream: CUstream) -> None:
        splits = arguments.schedule.splits.value
        self.launch(self.kernel(arguments), arguments.blocks, stream, cluster_size=splits)

    @cute.jit
    def store_sums(
        self,
        epilogue: EpilogueParams,
        acc: cute.Tensor,
        smem: cute.Pointer,
        corner: tuple[Int32, Int32],
        batch: tuple[Int32, Int32],
    ) -> None:
        """The threads that have the same patch, one in each block, take its runs in turn."""
        vector, threads, (rows, columns) = self.vector, self.config.threads, acc.shape
        own = smem + cute.arch.thread_idx()[0] * vector
        sums = cute.make_rmem_tensor(vector, acc.element_type)
        for run in cutlass.range_constexpr(0, rows * columns, vector):
            for i in cutlass.range_constexpr(vector):
                sums[i] = acc[run // columns, run % columns + i]
            vector_at(own + run * threads, vector).store(sums.load())
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()

        split, splits = cute.arch.block_idx_in_cluster(), cute.arch.block_in_cluster_dim()[0]
        matrix = (batch[0], batch[1] - split)
        for run in cutlass.range(split * vector, rows * columns, splits * vector, unroll=1):
            row, column = divide(run, columns)
            row += corner[0] + (row & -vector) * (LANES[0] - 1)
            (whole,) = add_splits([vector_at(own + run * threads, vector)], splits)
            finish_run(epilogue, whole, row, corner[1] + column * LANES[1], matrix)
        cute.arch.cluster_arrive_relaxed()  # no block may exit while another reads its sums
        cute.arch.cluster_wait()
