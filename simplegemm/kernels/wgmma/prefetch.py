"""Starts a launch's first loads while its producers still work out their tiles.

That takes them over half a microsecond. So the consumers of all blocks, idle until then, share out
the start of every row and prefetch it into L2. This also fills the TLBs.
"""

import cutlass
from cutlass import Int32, Int64, cute

from ..common import divide, pointer
from ..records import PREFETCH_BYTES, Prefetch


@cute.jit
def prefetch_first_loads(address: Int64, plan: Prefetch, threads: cutlass.Constexpr[int]) -> None:
    """L2 stays coherent, so this need not wait for the kernel before."""
    index = cute.arch.thread_idx()[0] + threads * cute.arch.block_idx()[0]
    while index < plan.count:
        run, piece = divide(index, plan.pieces)
        split, run = divide(run, plan.runs)
        start = address + split * plan.split_pitch + run * plan.pitch + piece * PREFETCH_BYTES
        cute.arch.prefetch(pointer(Int32, start).llvm_ptr, cache_level="L2")
        index += threads * cute.arch.grid_dim()[0]
