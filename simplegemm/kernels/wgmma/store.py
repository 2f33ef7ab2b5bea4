"""The persistent kernel's way out: each warp stores its own accumulators, with no block barrier.

A warp holds 16 rows of every 64. It passes them through shared memory in chunks of up to 128
bytes a row, and TMA writes each chunk to C while the warp goes on. A swapped tile holds C.T, of
which 16 rows make only 32 bytes of C, so there the four warps of a warpgroup store together.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warp

from ...configs import Sm90
from ...core.problem import MAX_SIZE
from ...core.workspace import CACHE_LINE_BYTES
from .. import pointers
from ..common import matrix_of, offset, vector_at, window
from ..epilogue import EpilogueParams, Loaded, finish_values, load_vector
from ..interface import GemmSpec
from ..operations import activate
from ..records import Shape, Strides
from .narrowing import parts_of


class Output(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor  # (M, N, batch0, batch1), as TMA addresses them
    aligned_c: cute.Tensor  # the same matrices in memory
    epilogue: EpilogueParams
    policy: Int64
    pointers: Strides | None
    others: tuple  # an atom and coordinates for each further result

    def of_result(self, place: int) -> "Output":
        atom, coordinates = self.others[place - 1] if place and self.others else self[:2]
        epilogue = self.epilogue.of_result(place)
        return self._replace(atom=atom, coordinates=coordinates, epilogue=epilogue)


class Corner(NamedTuple):
    """Where a warp's first accumulator belongs in C."""

    row: Int32
    column: Int32
    batch: tuple[Int32, Int32]
    first_row: Int32  # what lies above this, or left of the next, belongs to another tile
    first_column: Int32
    end: Int32  # ... and so does what lies from here on along the side that narrows

    def unless(self, is_dropped: Boolean) -> "Corner":
        return self._replace(first_row=cutlass.select_(is_dropped, Int32(MAX_SIZE), self.first_row))


class ChunkStore:
    """The chunks of one warp, numbered down and then across, so that neighbours share a bias."""

    def __init__(self, config: Sm90, spec: GemmSpec) -> None:
        assert spec.terms
        stored, results = config.as_stored(spec.terms), spec.terms.result_types(spec.c)
        self.rows, self.columns = stored.mma_tile[0] // config.groups_per_tile, stored.mma_tile[1]
        self.terms, self.transposes = spec.terms, config.is_swapped
        self.is_right_aligned, self.parts = spec.grouped_axis == "m", parts_of(spec)
        self.widest = max(results, key=lambda dtype: dtype.size)
        # Many results share a lane's registers, so their chunks are as narrow as fp32's.
        size = 4 if len(results) > 2 else self.widest.size
        self.shape = self.height, self.width = stored.chunk_shape(size)  # of a store
        self.count = stored.chunk_count(size)
        self.length = self.width // 2  # values that one lane holds of a chunk
        room = config.room_for_stores(spec.a, spec.b, spec.precision)
        room //= stored.store_buffer_bytes(size) * self.widest.size // size
        self.buffers = min(room, self.count * len(results))

    def place(self, chunk: int) -> tuple[int, int]:
        """Which block of 64 rows the chunk is in, and its first column."""
        across, down = divmod(chunk, self.rows // 64)
        return down, across * self.width

    def part(self, registers: cute.Tensor, chunk: int) -> cute.Tensor:
        down, left = self.place(chunk)
        return window(
            registers, down * cute.size(registers) // (self.rows // 64) + left // 2, self.length
        )

    def corner_of(self, corner: Corner, chunk: int) -> Corner:
        down, left = self.place(chunk)
        return corner._replace(row=corner.row + 64 * down, column=corner.column + left)

    def vector_places(self, corner: Corner) -> dict[str, list]:
        """Of a vector along M, a lane holds its own rows. Of one along N, lane l holds columns l,
        l + 32 and so on, which saves registers.
        """
        lane, zero = cute.arch.lane_idx(), Int32(0)
        tops = [top + half for top in range(0, self.rows, 64) for half in (0, 8)]
        return {
            "row": [(corner.row + top + (lane >> 2), zero) for top in tops],
            "column": [(zero, corner.column + left + lane) for left in range(0, self.columns, 32)],
        }

    def load_named(self, epilogue: EpilogueParams, vectors: tuple, corner: Corner) -> list:
        places = self.vector_places(corner)
        return [load_vector(epilogue, name, places[each], corner.batch) for name, each in vectors]

    def load_vectors(self, epilogue: EpilogueParams, corner: Corner) -> list:
        """This warp's part of each of `terms.vectors`."""
        return self.load_named(epilogue, self.terms.vectors, corner)

    def prefetch(self, output: Output, corner: Corner) -> None:
        """C into L2, so that `preload` does not keep the tensor cores waiting for memory.

        L2 also has to read an unaligned C, whose stores cover parts of sectors.
        """
        epilogue, size = output.epilogue, (self.rows, self.columns)
        for is_read, at in ((self.terms.reads_c, _old_c_at), (self.terms.unaligned_c, _c_at)):
            if is_read:
                address = partial(at, output, corner)
                prefetch_rows(address, epilogue.c.dtype, corner, size, epilogue.shape)

    def preload(self, output: Output, corner: Corner, chunk: int, part: cute.Tensor) -> None:
        """The old C, into the registers that the result will take."""
        if self.terms.reads_c:
            at = self.corner_of(corner, chunk)
            load_pairs(partial(_old_c_at, output, at), at, output.epilogue.shape, part)

    def convert(
        self,
        epilogue: EpilogueParams,
        corner: Corner,
        acc: cute.Tensor,
        vectors: list,
        chunk: int,
        rounded: cute.Tensor,
    ) -> list[cute.Tensor]:
        """The epilogue's arithmetic. `rounded` comes in preloaded, and is the first result."""
        terms = self.spread_named(self.terms.vectors, iter(vectors), chunk)
        if self.terms.reads_c:
            terms["old_c"] = rounded.load().to(type(epilogue.alpha))
        chosen = partial(activate, self.terms.activation)
        values = finish_values(epilogue, self.part(acc, chunk), chosen, **terms)
        rounded.store(values.to(rounded.element_type))
        return [rounded]

    def spread_named(self, vectors: tuple, loaded: Iterator[Loaded], chunk: int) -> dict:
        return {name: self.spread(next(loaded).widened(), chunk, each) for name, each in vectors}

    def spread(self, vector: cute.Tensor, chunk: int, one_for_each: str) -> cute.TensorSSA:
        """The vector's value at each of this lane's places in a chunk."""
        down, left = self.place(chunk)
        spread = cute.make_rmem_tensor((2, 2, self.width // 8), Float32)  # column, row, group
        for group, i in product(range(self.width // 8), range(2)):
            if one_for_each == "row":
                spread[0, i, group] = spread[1, i, group] = vector[2 * down + i]
            else:
                register, holder = divmod(left + 8 * group + i, 32)
                holder += 2 * (cute.arch.lane_idx() & 3)
                term = cute.arch.shuffle_sync(vector[register], holder)
                spread[i, 0, group] = spread[i, 1, group] = term
        return window(spread, 0, self.length).load()

    def store(
        self, output: Output, sC: cute.Tensor, corner: Corner, chunk: int, parts: list[cute.Tensor]
    ) -> None:
        """`sC` is (height, width, buffer)."""
        buffer = sC[None, None, chunk % self.buffers]
        self.store_through(output, buffer, self.corner_of(corner, chunk), chunk, parts[0])

    def store_through(
        self, output: Output, buffer: cute.Tensor, at: Corner, turn: int, rounded: cute.Tensor
    ) -> None:
        """`turn` counts this tile's stores."""
        # A chunk of another tile goes past C's edge, where nothing is written.
        is_own = (at.row >= at.first_row) & (at.column >= at.first_column)
        if self.parts:
            is_own &= at[self.parts.side] < at.end
        top = at.row if self.is_right_aligned else at.row & -self.height
        at = at._replace(row=cutlass.select_(is_own, top, output.epilogue.shape.rows))
        if self.transposes:
            self._store_as_warpgroup(output, buffer, at, turn, rounded)
            return
        if not self.terms.unaligned_c and not 0 < turn < self.buffers:
            # Wait until TMA has read what this buffer held. Each tile starts again at buffer 0.
            cute.arch.cp_async_bulk_wait_group(self.buffers - 1 if turn else 0, read=True)
        cute.arch.sync_warp()
        self._to_shared(rounded, buffer)
        if self.terms.unaligned_c:
            cute.arch.sync_warp()
            self._store_by_rows(output.epilogue, buffer, at)
        else:
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            self._store_with_tma(output, buffer, at)

    @cute.jit
    def _store_as_warpgroup(
        self,
        output: Output,
        buffer: cute.Tensor,
        at: Corner,
        chunk: cutlass.Constexpr[int],
        rounded: cute.Tensor,
    ) -> None:
        """The first warp starts the copies. Before each barrier it frees the next buffer too."""
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        barrier = {"barrier_id": 3 + (warp >> 2), "number_of_threads": 128}
        if cutlass.const_expr(chunk == 0 or self.buffers == 1):
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.barrier(**barrier)
        self._to_shared(rounded, buffer)
        cute.arch.fence_proxy("async.shared", space="cta")
        if cutlass.const_expr(1 < self.buffers <= chunk + 1 < self.count):
            cute.arch.cp_async_bulk_wait_group(self.buffers - 2, read=True)
        cute.arch.barrier(**barrier)
        if warp & 3 == 0:
            self._store_with_tma(output, buffer, at)

    def _to_shared(self, rounded: cute.Tensor, buffer: cute.Tensor) -> None:
        dtype, height = rounded.element_type, self.height
        if dtype.width == 16:
            atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(self.transposes, 4), dtype)
        else:
            op, pair = cute.nvgpu.CopyUniversalOp(), 2 * dtype.width
            atom = cute.make_copy_atom(op, dtype, num_bits_per_copy=pair)
        # (thread, value) -> row + height * column: where the tensor core leaves each accumulator.
        shape = ((4, 8, height // 16), (2, 2, self.width // 8))
        layout = cute.make_layout(shape, stride=((2 * height, 1, 16), (height, 8, 8 * height)))
        copy = cute.make_tiled_copy(atom, layout, self.shape)
        destination = copy.get_slice(cute.arch.thread_idx()[0] % (2 * height)).partition_D(buffer)
        source = cute.make_tensor(rounded.iterator, cute.make_layout(destination.shape))
        cute.copy(copy, source, destination)

    def _store_with_tma(self, output: Output, buffer: cute.Tensor, at: Corner) -> None:
        matrix = matrix_of(output.coordinates, output.pointers, at.batch)
        box = cute.local_tile(cute.domain_offset(at[:2], matrix), self.shape, (0, 0))
        source, destination = cpasync.tma_partition(
            output.atom,
            0,
            cute.make_layout(1),
            cute.group_modes(buffer, 0, 2),
            cute.group_modes(box, 0, 2),
        )
        cute.copy(output.atom, source, destination, cache_policy=output.policy)
        cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def _store_by_rows(self, epilogue: EpilogueParams, buffer: cute.Tensor, at: Corner) -> None:
        """For a C that TMA cannot address: neighbouring lanes write neighbouring elements."""
        strides, shape = epilogue.arguments.c.strides, epilogue.shape
        rows = shape.rows - at.row
        columns = cutlass.min(self.width, shape.columns - at.column)
        for column in cutlass.range(cute.arch.lane_idx(), columns, 32, unroll=1):
            start = epilogue.c + offset(strides, at.row, at.column + column, at.batch)
            if rows >= 16:
                elements = buffer[None, column].load()
                for row in cutlass.range_constexpr(16):
                    vector_at(start + row * strides.row, 1)[0] = elements[row]
            else:
                for last_row in cutlass.range(rows, unroll=1):
                    vector_at(start + last_row * strides.row, 1)[0] = buffer[last_row, column]


def _c_at(output: Output, corner: Corner, row: Int32, column: Int32) -> cute.Pointer:
    epilogue = output.epilogue
    return epilogue.c + offset(epilogue.arguments.c.strides, row, column, corner.batch)


def _old_c_at(output: Output, corner: Corner, row: Int32, column: Int32) -> cute.Pointer:
    matrix = pointers.coordinates(output.pointers, corner.batch)
    return output.aligned_c[(row, None, *matrix)].iterator + column


def prefetch_rows(
    address: Callable, dtype: type[cutlass.Numeric], corner: Corner, size: tuple, shape: Shape
) -> None:
    """A warp's rows of a matrix, in a tile's part of this `size`."""
    lane, line = cute.arch.lane_idx(), 8 * CACHE_LINE_BYTES // dtype.width
    for top, left in product(range(0, size[0], 64), range(0, size[1], 2 * line)):
        row = cutlass.min(corner.row + top + (lane & 15), shape.rows - 1)
        column = cutlass.min(corner.column + left + line * (lane >> 4), shape.columns - 1)
        cute.arch.prefetch(address(row, column).llvm_ptr, cache_level="L2")


@cute.jit
def load_pairs(
    address: cutlass.Constexpr[Callable], at: Corner, shape: Shape, values: cute.Tensor
) -> None:
    """A lane's part of one chunk. Two addresses serve all its loads, which saves registers."""
    lane = cute.arch.lane_idx()
    pairs = cute.recast_tensor(values, getattr(cutlass, f"Int{2 * values.element_type.width}"))
    pairs.fill(0)  # or the assembler keeps the registers for values that it never had
    column = at.column + 2 * (lane & 3)
    rows = [cutlass.min(at.row + top + (lane >> 2), shape.rows - 1) for top in (0, 8)]
    starts = [address(row, column) for row in rows]
    for i in cutlass.range_constexpr(cute.size(values) // 4):
        if shape.columns - column > 8 * i:
            for half in cutlass.range_constexpr(2):
                pair = vector_at(starts[half] + 8 * i, 2)
                pairs[2 * i + half] = cute.recast_tensor(pair, pairs.element_type)[0]
