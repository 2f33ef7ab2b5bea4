"""Tiles of A and B, from global memory into the stages of shared memory.

A line is a tile's contiguous run: a row if the operand is K-major, a column if not. The threads
lie side by side along the lines, 16 bytes each, and cover the tile in a few passes.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.nvgpu import CopyUniversalOp, LoadCacheMode, cpasync

from ...configs.atom import Atom
from ...configs.mma import MmaConfig
from ...core.problem import VECTOR_BYTES
from ..common import aligned_matrices, divide, matrix_of, numeric, pointer
from ..interface import GemmSpec
from ..records import GemmArguments
from ..scheduler import Position
from ..unaligned import gather_vector


class Loads(NamedTuple):
    """One thread's part in loading one operand."""

    atom: cute.CopyAtom
    source: cute.Tensor  # (vector, pass, step)
    shared: cute.Tensor  # (vector, pass), in the first stage
    held: cute.Tensor  # (vector, pass): registers, for loads that cannot go straight to a stage
    cursor: cute.Tensor  # one register: the address of the next vector to fetch
    pass_bytes: Int64
    step_bytes: Int64
    rows_left: Int32  # from this thread's first vector to the operand's edge
    k_left: Int32  # the same along K, in step 0
    lines_per_pass: int
    k_major: bool


def swizzled_tile(
    config: MmaConfig, atom: Atom, start: cute.Pointer, rows: int, k_major: bool
) -> cute.Tensor:
    """(rows, BLK_K), in the first stage."""
    depth, size = config.blk[2], atom.size
    line = min(depth if k_major else rows, 128 // size)
    order = (1, 0) if k_major else (0, 1)
    patch = cute.make_ordered_layout((8, line) if k_major else (line, 8), order)
    layout = cute.tile_to_shape(patch, (rows, depth), order[::-1])
    swizzle = cute.make_swizzle(*config.swizzle(atom, line, k_major))
    return cute.make_tensor(start, cute.make_composed_layout(swizzle, 0, layout))


def in_stage(part: cute.Tensor, stage: Int32) -> cute.Tensor:
    """A stage is known by its distance in bytes from the first, which costs the loop one add."""
    start = part.iterator
    address = start.toint() + stage
    moved = cute.make_ptr(start.dtype, address, start.memspace, assumed_align=VECTOR_BYTES)
    return cute.make_tensor(moved, part.layout)


def make_both_loads(
    spec: GemmSpec, arguments: GemmArguments, tiles: tuple, at: Position, origin: list, step: Int32
) -> tuple[Loads, Loads]:
    """Of A and of B, from `step` on. A group begins at `origin`."""
    matrices = []
    for side, view in zip((0, 1, 1), (arguments.a, arguments.b, *arguments.gate), strict=False):
        dtype, shape = numeric((spec.a, spec.b)[side]), arguments.operand_shapes[side]
        batch = aligned_matrices(dtype, view, shape, spec.k_major[side])
        matrices.append(matrix_of(batch, view.strides, at[2:]))
    if spec.grouped_axis == "k":
        matrices = [_part(each, 1, origin[2], arguments.k) for each in matrices]
    elif spec.grouped_axis == "m":
        end = at.batch0
        matrices[0] = _part(matrices[0], 0, origin[0] + end - matrices[0].shape[0], end)
    a, b = map(make_loads, (spec.config,) * 2, matrices, tiles, at, (step, step), spec.k_major)
    return a, _interleaved(b, matrices[1:], tiles[1], at.n, step, spec) if spec.is_gated else b


def _part(matrix: cute.Tensor, axis: int, begin: Int32, end: Int32) -> cute.Tensor:
    """`axis` is not the contiguous one, so the part is as aligned as the whole."""
    shape = [end - begin if own == axis else size for own, size in enumerate(matrix.shape)]
    start = (matrix.iterator + Int64(begin) * matrix.stride[axis]).toint()
    layout = cute.make_layout(tuple(shape), stride=matrix.stride)
    return cute.make_tensor(pointer(matrix.element_type, start, VECTOR_BYTES), layout)


def _interleaved(
    loads: Loads, weights: list, tile: cute.Tensor, tile_row: Int32, step: Int32, spec: GemmSpec
) -> Loads:
    """The tile takes a few rows of B and of the gate in turn, so each thread reads only one."""
    (rows, depth), dtype, run = map(cute.size, tile.shape), tile.element_type, spec.gate_run
    pair, row = divide(weights[0].shape[0] - tile_row * rows - loads.rows_left, 2 * run)
    is_gate, size = row >= run, dtype.width // 8
    row, k = (
        tile_row * (rows // 2) + pair * run + (row & run - 1),
        weights[0].shape[1] - loads.k_left,
    )
    starts = [
        (each.iterator + (Int64(row) * each.stride[0] + Int64(k) * each.stride[1])).toint()
        for each in weights
    ]
    pitches = [Int64(each.stride[0 if loads.k_major else 1]) for each in weights]
    start, pitch = (Int64(cutlass.select_(is_gate, x[1], x[0])) for x in (starts, pitches))
    pitch = cute.assume(pitch, divby=VECTOR_BYTES // size)
    per_pass = pitch * (loads.lines_per_pass // (1 + loads.k_major))
    per_step = depth if loads.k_major else pitch * depth
    first = loads.source[None, 0, 0].layout
    shape = (first.shape[0], cute.size(loads.source, [1]), cute.size(loads.source, [2]))
    layout = cute.make_layout(shape, stride=(first.stride[0], per_pass, per_step))
    loads.cursor[0] = start + Int64(step) * per_step * size
    return loads._replace(
        source=cute.make_tensor(pointer(dtype, start, VECTOR_BYTES), layout),
        pass_bytes=Int64(per_pass * size),
        step_bytes=Int64(per_step * size),
        rows_left=(weights[0].shape[0] - row) * (1 + loads.k_major),
    )


def make_loads(
    config: MmaConfig,
    matrix: cute.Tensor,
    tile: cute.Tensor,
    tile_row: Int32,
    first_step: Int32,
    k_major: bool,
) -> Loads:
    dtype, thread = matrix.element_type, cute.arch.thread_idx()[0]
    rows, depth = cute.size(tile, [0]), cute.size(tile, [1])
    vector = 8 * VECTOR_BYTES // dtype.width
    along = (depth if k_major else rows) // vector
    lines = config.threads // along
    op = cpasync.CopyG2SOp(LoadCacheMode.GLOBAL) if config.COPIES_ASYNC else CopyUniversalOp()
    atom = cute.make_copy_atom(op, dtype, num_bits_per_copy=8 * VECTOR_BYTES)
    order = 1 if k_major else -1
    threads = cute.make_ordered_layout((lines, along)[::order], (1, 0)[::order])
    values = cute.make_layout((1, vector)[::order])
    mine = cute.make_tiled_copy_tv(atom, threads, values).get_slice(thread)

    passes = (None, *(None, 0)[::order])
    source = mine.partition_S(cute.local_tile(matrix, (rows, depth), (tile_row, None)))
    source = source[(*passes, None)]
    destination = mine.partition_D(tile)[passes]
    row, k = mine.partition_S(cute.make_identity_tensor((rows, depth)))[0]
    held = cute.make_rmem_tensor(destination.shape, dtype)
    rows_left, k_left = matrix.shape[0] - tile_row * rows - row, matrix.shape[1] - k
    cursor = cute.make_rmem_tensor(1, Int64)
    cursor[0] = source[None, 0, first_step].iterator.toint()
    size = dtype.width // 8
    pass_bytes = Int64(matrix.stride[0 if k_major else 1]) * (lines * size)
    step_bytes = Int64(matrix.stride[1]) * (depth * size)
    if not config.COPIES_ASYNC:
        # Through a shuffle, or the assembler works it out again just before each step's loads.
        rows_left = cute.arch.shuffle_sync_bfly(rows_left, 0)
    return Loads(
        atom,
        source,
        destination,
        held,
        cursor,
        pass_bytes,
        step_bytes,
        rows_left,
        k_left,
        lines,
        k_major,
    )


@cute.jit
def fetch_edge(loads: Loads, step: Int32, depth: cutlass.Constexpr[int]) -> None:
    """Load a step into registers, with zeros for all that lies past an edge."""
    left = (loads.rows_left, loads.k_left - step * depth)
    lines, length = left if cutlass.const_expr(loads.k_major) else left[::-1]
    vector, passes = cute.size(loads.held, [0]), cute.size(loads.held, [1])
    loads.held.fill(0)
    if length >= vector:
        for i in cutlass.range_constexpr(passes):
            if i * loads.lines_per_pass < lines:
                cute.autovec_copy(loads.source[None, i, step], loads.held[None, i])
    elif length > 0:
        for i in cutlass.range_constexpr(passes):
            count = cutlass.select_(i * loads.lines_per_pass < lines, length, Int32(0))
            gather_vector(loads.source[None, i, step].iterator, 1, count, loads.held[None, i])


def fetch(loads: Loads, wanted: Boolean, to: cute.Tensor, part: int, of: int) -> None:
    """Start one part of a step that lies wholly inside K.

    Rows past the edge may hold anything: they reach only sums that the epilogue drops.
    """
    passes = cute.size(to, [1])
    rows_left = cutlass.select_(wanted, loads.rows_left, Int32(0))
    for i in range(-(-passes * part // of), -(-passes * (part + 1) // of)):
        inside = cute.make_rmem_tensor(1, Boolean)
        inside[0] = (i * loads.lines_per_pass if loads.k_major else 0) < rows_left
        start = pointer(to.element_type, loads.cursor[0], VECTOR_BYTES)
        vector = cute.make_tensor(start, loads.source[None, 0, 0].layout)
        cute.copy(loads.atom, vector, to[None, i], pred=inside)
        is_last = i == passes - 1
        loads.cursor[0] += loads.step_bytes - i * loads.pass_bytes if is_last else loads.pass_bytes


def deposit(loads: Loads, stage: Int32) -> None:
    cute.autovec_copy(loads.held, in_stage(loads.shared, stage))
