"""The kernels that launch one block for each tile of C, or each split of its K range."""

from typing import Any

import cutlass
from cutlass import cute

from .base import Kernel
from .groups import find_tile
from .records import GemmArguments
from .scheduler import whole_work


class BlockKernel(Kernel):
    """A subclass has `compute_tile(arguments, smem, place, work, at, origin)`."""

    record = GemmArguments
    shared_alignment: int

    @cute.kernel
    def kernel(self, arguments: GemmArguments) -> None:
        self.run_block(arguments)

    @cute.jit
    def run_block(self, arguments: GemmArguments) -> None:
        spec, schedule, (tile_m, tile_n, depth) = self.spec, arguments.schedule, self.config.blk
        if cutlass.const_expr(spec.grouped_axis):  # the kernel before may write the ends
            self.wait_for_prior_grid()
        block, place = cute.arch.block_idx()[0], self.place_of_thread()
        work, stored = whole_work(schedule, block), (tile_m, tile_n >> spec.is_gated, depth)
        work, at, origin = find_tile(spec.grouped_axis, arguments.ends, schedule, work, stored)
        smem = cutlass.memory.SmemAllocator().allocate(self.shared_bytes, self.shared_alignment)
        if not spec.grouped_axis or work.steps > 0:
            self.compute_tile(arguments, smem, place, work, at, origin)

    def place_of_thread(self) -> Any:
        """Where in the tile its sums lie."""
        raise NotImplementedError
