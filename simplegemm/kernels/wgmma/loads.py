"""The producer's side: tiles of A and B into swizzled shared memory."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from .. import pointers
from ..common import aligned_matrices, ceil_div, matrix_of
from ..interface import GemmSpec
from ..records import GemmArguments, Strides, View
from . import block_scales
from .instructions import operand_type
from .narrowing import Parts, parts_of
from .pipeline import Pipeline, wait_until_empty


class TmaOperand(NamedTuple):
    atom: cute.CopyAtom
    multicast_atom: cute.CopyAtom | None  # which is slower, even with only one receiver
    coordinates: cute.Tensor  # (rows, K, batch0, batch1), as TMA addresses them
    rows: Int32
    policy: Int64
    pointers: Strides | None


class TileLoad(NamedTuple):
    """A row of tiles, and the stages that they go to."""

    operand: TmaOperand
    source: cute.Tensor  # (TMA, step)
    destination: cute.Tensor  # (TMA, stage)
    parts: Int32 | None = None  # how many to load, if those two have a middle mode of parts


class Multicast(NamedTuple):
    """The blocks that need the same tiles of an operand. They take turns to load them for all."""

    mask: Int32  # a bit for each, by its rank in the cluster
    count: Int32
    turn: Int32  # the first step that this block loads


def swizzled_layout(
    dtype: type[cutlass.Numeric], shape: tuple[int, int, int], row_major: bool, parts: int = 1
) -> cute.ComposedLayout:
    """(rows, columns, stage), with the widest swizzle that divides the contiguous dimension.

    Its rows can be loaded in so many `parts`.
    """
    run_bytes = math.gcd((shape[1] if row_major else shape[0] // parts) * dtype.width // 8, 128)
    name = ("K_" if row_major else "MN_") + (f"SW{run_bytes}" if run_bytes > 16 else "INTER")
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[name], dtype)
    return cute.tile_to_shape(atom, shape, order=(0, 1, 2) if row_major else (1, 0, 2))


def allocate_swizzled(
    smem: cutlass.memory.SmemAllocator, dtype: type[cutlass.Numeric], layout: cute.ComposedLayout
) -> cute.Tensor:
    return smem.allocate_tensor(dtype, layout.outer, byte_alignment=1024, swizzle=layout.inner)


def make_operand(
    matrices: cute.Tensor,
    view: View,
    layout: cute.ComposedLayout,
    policy: Int64,
    multicasts: bool = False,
) -> TmaOperand:
    tile = (cute.size(layout, [0]), cute.size(layout, [1]))
    make = partial(
        cpasync.make_tiled_tma_atom, gmem_tensor=matrices, smem_layout_=layout, cta_tiler=tile
    )
    atom, coordinates = make(cpasync.CopyBulkTensorTileG2SOp())
    multicast_atom = make(cpasync.CopyBulkTensorTileG2SMulticastOp()).atom if multicasts else None
    return TmaOperand(
        atom, multicast_atom, coordinates, matrices.shape[0], policy, pointers.kept(view.strides)
    )


def make_operands(
    spec: GemmSpec, arguments: GemmArguments, layouts: list, multicasts: bool
) -> tuple:
    """A and B, and then the gate, which shares B's stages half and half."""
    (a_shape, b_shape), (a_layout, b_layout) = arguments.operand_shapes, layouts
    if spec.is_gated:
        b_layout = _first_rows(b_layout, cute.size(b_layout, [0]) // 2)
    if parts := parts_of(spec):
        a_layout = a_layout if parts.side else _first_rows(a_layout, parts.size)
        b_layout = _first_rows(b_layout, parts.size) if parts.side else b_layout
    sides = [(spec.a, a_shape, spec.k_major[0], a_layout, arguments.a_policy)]
    sides += [(spec.b, b_shape, spec.k_major[1], b_layout, arguments.b_policy)] * 2
    views = (arguments.a, arguments.b, *arguments.gate)
    if spec.grouped_axis == "k":
        views = tuple(_left_aligned(each, spec.a.size * Int64(arguments.k)) for each in views)
    matrices = [
        aligned_matrices(operand_type(dtype), view, shape, k_major)
        for view, (dtype, shape, k_major, _, _) in zip(views, sides, strict=False)
    ]
    return tuple(
        make_operand(each, view, *side[3:], multicasts)
        for each, view, side in zip(matrices, views, sides, strict=False)
    )


def _left_aligned(view: View, bytes_of_k: Int64) -> View:
    """For batch coordinates (begin, group). A right-aligned view starts outside its matrix, and
    TMA's loads can fault on such an address.
    """
    return view._replace(address=view.address + bytes_of_k * view.strides.batch0)


def _first_rows(layout: cute.ComposedLayout, rows: int) -> cute.ComposedLayout:
    outer = cute.composition(layout.outer, (rows, None, None))
    return cute.make_composed_layout(layout.inner, 0, outer)


def stages_of(sA: cute.Tensor, sB: cute.Tensor, is_gated: bool) -> tuple:
    """For each of `make_operands`."""
    if not is_gated:
        return sA, sB
    half = (cute.size(sB, [0]) // 2, cute.size(sB, [1]))
    return sA, *(cute.local_tile(sB, half, (side, 0, None)) for side in (0, 1))


def place_tiles(
    axis: str | None, start: tuple, tile: Sequence[int], sizes: Sequence, units: tuple
) -> list[Int32]:
    """`pull_back` along M and N. Before a group's first row lie those of another, so it stays."""
    pairs = zip("mn", start, tile, sizes, units, strict=False)
    return [each[0] if own == axis else pull_back(*each) for own, *each in pairs]


def partition_all(
    axis: str | None,
    operands: tuple,
    stages: tuple,
    tops: list,
    origin: list,
    batch: tuple,
    parts: Parts | None = None,
    filled: Int32 | None = None,
) -> tuple[TileLoad, ...]:
    """Past a group's last row TMA reads the next group's, which is faster than filling in zeros."""
    rows = [
        top + batch[0] - operand.rows if own == axis else top
        for own, top, operand in zip("mnn", (*tops, tops[1]), operands, strict=False)
    ]
    first_k = origin[2]
    if axis == "k":  # The first step begins before the group, where TMA fills in zeros.
        length, depth = operands[0].coordinates.shape[1] - first_k, cute.size(stages[0], [1])
        first_k = length - depth * cutlass.max(ceil_div(length, depth), 1)
        batch = (batch[0] - length, batch[1])
    return tuple(
        partition_parts(*each, batch, parts.size, filled)
        if parts and side == parts.side
        else partition_loads(*each, batch, first_k)
        for side, each in enumerate(zip(operands, stages, rows, strict=False))
    )


def pull_back(start: Int32, length: int, size: Int32, unit: int) -> Int32:
    """Where the tile that owns the rows from `start` on begins.

    TMA fills rows past the edge with zeros at a quarter of its speed. So an edge tile moves back
    over its neighbour, in whole units, and drops those sums in the epilogue.
    """
    return cutlass.min(start, ceil_div(cutlass.max(size - length, 0), unit) * unit)


def partition_loads(
    operand: TmaOperand, stages: cute.Tensor, top: Int32, batch: tuple[Int32, Int32], first_k: Int32
) -> TileLoad:
    tile = (cute.size(stages, [0]), cute.size(stages, [1]))
    matrix = cute.domain_offset(
        (top, first_k), matrix_of(operand.coordinates, operand.pointers, batch)
    )
    tiles = cute.local_tile(matrix, tile, (0, None))  # (BLK, BLK_K, step)
    destination, source = cpasync.tma_partition(
        operand.atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in (stages, tiles))
    )
    return TileLoad(operand, source, destination)


def partition_parts(
    operand: TmaOperand, stages: cute.Tensor, top: Int32, batch: tuple, size: int, filled: Int32
) -> TileLoad:
    part = (size, cute.size(stages, [1]))
    matrix = cute.domain_offset((top, 0), matrix_of(operand.coordinates, operand.pointers, batch))
    tiles = cute.local_tile(matrix, part, (None, None))  # (size, BLK_K, part, step)
    rooms = cute.local_tile(stages, part, (None, 0, None))  # (size, BLK_K, part, stage)
    destination, source = cpasync.tma_partition(
        operand.atom, 0, cute.make_layout(1), *(cute.group_modes(x, 0, 2) for x in (rooms, tiles))
    )
    return TileLoad(operand, source, destination, ceil_div(cutlass.max(filled, 0), size))


@cute.jit
def prefetch(loads: tuple[TileLoad, ...], first_k: Int32, count: Int32) -> None:
    """Into L2, which stays coherent, so this need not wait for the kernel before."""
    for i in cutlass.range(count, unroll=1):
        for load in loads:
            cute.prefetch(load.operand.atom, load.source[None, first_k + i])


@cute.jit
def load_shared_steps(
    pipeline: Pipeline,
    loads: tuple[TileLoad, ...],
    step: Int32,
    first_k: Int32,
    count: Int32,
    multicasts: tuple[Multicast, Multicast],
    scales: tuple,
) -> None:
    """Each case has a loop of its own. Choosing in every step would take longer than a small tile's
    wgmmas do.
    """
    (of_a, of_b), steps = multicasts, (pipeline, loads, step, first_k, count, scales)
    if of_a.count == 1:
        if of_b.count == 1:
            load_steps(*steps)
        else:
            load_steps(*steps, (None, of_b))
    elif of_b.count == 1:
        load_steps(*steps, (of_a, None))
    else:
        load_steps(*steps, multicasts)


@cute.jit
def load_steps(
    pipeline: Pipeline,
    loads: tuple[TileLoad, ...],
    step: Int32,
    first_k: Int32,
    count: Int32,
    scales: tuple = (),
    multicasts: tuple[Multicast | None, Multicast | None] = (None, None),
) -> None:
    """A's load is None if other warps gather its rows."""
    of_a, of_b = tuple(filter(None, loads[:1])), loads[1:]
    size = sum(map(_bytes_of, of_a + of_b))
    turns = tuple([Int32(getattr(each, "turn", 0)) for each in multicasts])
    for i in cutlass.range(count, unroll=1):
        stage = wait_until_empty(pipeline, step + i)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full.iterator + stage, size)
        turns = (
            _take_turn(pipeline, of_a, first_k + i, stage, multicasts[0], turns[0]),
            _take_turn(pipeline, of_b, first_k + i, stage, multicasts[1], turns[1]),
        )
        if cutlass.const_expr(len(scales)):
            block_scales.load(scales, first_k + i, stage, pipeline.full.iterator + stage)


@cute.jit
def _take_turn(
    pipeline: Pipeline, loads: tuple, k: Int32, stage: Int32, shared: Multicast | None, turn: Int32
) -> Int32:
    """Returns the steps until the next turn."""
    if cutlass.const_expr(shared is None):
        for load in loads:
            _copy(pipeline, load, k, stage)
    else:
        if turn == 0:
            for load in loads:
                _copy(pipeline, load, k, stage, mcast_mask=cutlass.Int16(shared.mask))
        turn = Int32(cutlass.select_(turn == 0, shared.count, turn)) - 1
    return turn


def _bytes_of(load: TileLoad) -> Int32 | int:
    box = cute.size(load.destination, [0]) * load.destination.element_type.width // 8
    return box if load.parts is None else box * load.parts


@cute.jit
def _copy(pipeline: Pipeline, load: TileLoad, k: Int32, stage: Int32, **options: object) -> None:
    atom = load.operand.multicast_atom if cutlass.const_expr(bool(options)) else load.operand.atom
    options |= {"tma_bar_ptr": pipeline.full.iterator + stage, "cache_policy": load.operand.policy}
    if cutlass.const_expr(load.parts is None):
        cute.copy(atom, load.source[None, k], load.destination[None, stage], **options)
    else:
        for i in cutlass.range(load.parts, unroll=1):
            cute.copy(atom, load.source[None, i, k], load.destination[None, i, stage], **options)
