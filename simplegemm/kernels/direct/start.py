"""A block's first steps on Hopper: its turn among the launches, and a prefetch for later blocks."""

import cutlass
from cutlass import Int32, cute

from ...core.operand import VECTOR_BYTES
from ..direct_interface import STEP_BITS, Product
from .patch import times


@cute.jit
def wait_for_prior_grid(shared: Product) -> None:
    cute.arch.griddepcontrol_wait()
    if shared.lets_next_start != 0:
        cute.arch.griddepcontrol_launch_dependents()


@cute.jit
def read_ahead(shared: Product) -> None:
    """This keeps the memory bus busy while blocks multiply and store."""
    for i in cutlass.range_constexpr(2):
        view, ahead = (shared.a, shared.b)[i], shared.ahead[i]
        if (cute.arch.thread_idx()[0] == 0) & (ahead.share != 0):
            own = times(cute.arch.block_idx()[0], ahead.step) >> STEP_BITS
            first = (own + ahead.lead) & -VECTOR_BYTES
            if first < ahead.end:
                size = Int32(cutlass.min(ahead.end - first, ahead.share))
                text = "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};"
                cute.arch.inline_ptx(text, read_only_args=[view.address + first, size])
