"""A warp's sums, regrouped in shared memory so that each thread stores 16 bytes of C at once."""

import cutlass
from cutlass import Int32, cute

from ...configs.mma import STRIP_PADDING, STRIP_ROWS
from ...core.operand import VECTOR_BYTES
from ..common import divide, offset, vector_at
from ..epilogue import EpilogueParams, finish_run
from ..interface import FINISH_COLUMNS


@cute.jit
def store_sums(
    epilogue: EpilogueParams,
    acc: cute.Tensor,  # (2, cells down, cells across)
    scratch: cute.Pointer,  # this warp's own shared memory
    corner: tuple[Int32, Int32],
    batch: tuple[Int32, Int32],
    gate_run: cutlass.Constexpr[int],
) -> None:
    """Unless `gate_run` is 0, every other run of so many sums is the gate's."""
    bottom, right = (corner[side] + 8 * cute.size(acc, [side + 1]) for side in (0, 1))
    is_inside = (bottom <= epilogue.shape.rows) & (right <= epilogue.shape.columns)
    if cutlass.const_expr(epilogue.fusion):
        _store_strips(epilogue, acc, scratch, corner, batch, is_final=False, gate_run=gate_run)
    elif is_inside & (epilogue.arguments.is_plain != 0):
        # With alpha alone the sums can be rounded first, which leaves less to regroup.
        rounded = cute.make_fragment_like(acc, epilogue.c.dtype)
        rounded.store((acc.load().to(type(epilogue.alpha)) * epilogue.alpha).to(epilogue.c.dtype))
        _store_strips(epilogue, rounded, scratch, corner, batch, is_final=True)
    else:
        _store_strips(epilogue, acc, scratch, corner, batch, is_final=False)


@cute.jit
def _store_strips(
    epilogue: EpilogueParams,
    values: cute.Tensor,
    scratch: cute.Pointer,
    corner: tuple[Int32, Int32],
    batch: tuple[Int32, Int32],
    is_final: cutlass.Constexpr[bool],
    gate_run: cutlass.Constexpr[int] = 0,
) -> None:
    """Lanes write a strip of rows in pairs, as they hold them, and read it back in runs."""
    lane, width = cute.arch.thread_idx()[0] & 31, 8 * cute.size(values, [2])
    strip, pitch = cute.recast_ptr(scratch, dtype=values.element_type), width + STRIP_PADDING
    first_pair = vector_at(strip + ((lane >> 2) * pitch + 2 * (lane & 3)), 2).iterator
    pairs = cute.make_layout((2, 2, width // 8), stride=(1, 8 * pitch, 8))
    tCsC = cute.make_tensor(first_pair, pairs)
    tCrC = cute.flat_divide(values, (2, 2))[None, None, 0, None, None]  # (2, 2, strip, cell)
    strips, length = cute.size(tCrC, [2]), 8 * VECTOR_BYTES // epilogue.c.dtype.width
    if cutlass.const_expr(not is_final):  # the terms of more neighbours would spill beside the sums
        length = min(length, FINISH_COLUMNS)
    stored = width // 2 if cutlass.const_expr(gate_run) else width
    if cutlass.const_expr(gate_run):
        length = min(length, gate_run)
    top, left = divide(lane * length, stored)
    rows_at_once, column = 32 * length // stored, corner[1] + left
    if cutlass.const_expr(gate_run):
        left += left & -gate_run
    first_run = epilogue.c + offset(epilogue.arguments.c.strides, corner[0] + top, column, batch)
    # Real loops keep the code of the terms to one copy. Registers take only constant indices.
    for index in cutlass.range(strips, unroll=strips if is_final else 1):
        for constant in cutlass.range_constexpr(strips):
            if index == constant:
                cute.autovec_copy(tCrC[None, None, constant, None], tCsC)
        cute.arch.sync_warp()
        runs = STRIP_ROWS // rows_at_once
        for run in cutlass.range(runs, unroll=runs if is_final else 1):
            line = top + run * rows_at_once
            neighbours = cute.make_rmem_tensor(length, values.element_type)
            neighbours.store(vector_at(strip + (line * pitch + left), length).load())
            if cutlass.const_expr(is_final):
                down = (index * STRIP_ROWS + run * rows_at_once) * epilogue.arguments.c.strides.row
                vector_at(first_run + down, length).store(neighbours.load())
            else:
                row = corner[0] + index * STRIP_ROWS + line
                of_gate = vector_at(strip + (line * pitch + left + gate_run), length)
                finish_run(epilogue, neighbours, row, column, batch, of_gate)
        cute.arch.sync_warp()
