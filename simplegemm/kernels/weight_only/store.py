"""From a tile's sums to C. The accumulators are (4, tokens / 8, strip): see `multiply`."""

from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from ...configs.weight_only import SUMS_PADDING
from ...core.packing import STRIP_ROWS
from ...core.roles import ROLES
from ..common import divide, offset, vector_at, window
from ..epilogue import (
    EpilogueParams,
    finish_run,
    finish_values,
    load_vector,
    make_epilogue,
    run_program,
)
from ..fp8 import convert
from ..interface import FINISH_COLUMNS
from ..wgmma.cluster import add_splits
from .interface import WeightOnlyArguments, WeightOnlySpec


class Corner(NamedTuple):
    token: Int32
    row: Int32
    batch: tuple[Int32, Int32]


class Runs(NamedTuple):
    """A thread's share of a tile's sums, counted in runs of FINISH_COLUMNS neighbours."""

    first: Int32
    end: Int32
    step: Int32


class Store:
    def __init__(self, spec: WeightOnlySpec, gain: float) -> None:
        config = spec.config
        assert config.warps
        self.spec, self.threads, self.has_cluster = spec, 32 * config.warps, config.tma
        self.tokens, self.rows = config.blk[0], config.blk[1] // spec.weights
        self.strips = config.strips // spec.weights
        self.pitch = config.blk[1] + SUMS_PADDING
        self.gain, self.slices, self.team_warps = gain, config.slices, config.team_warps
        # As many as the registers hold, once the accumulators are free.
        self.runs_at_once = max(1, min(config.accumulators // 16, 4) // spec.weights)

    def first_place(self) -> tuple[Int32, Int32]:
        """The token and the row of this thread's first sum. Teams lie one below another."""
        warp, lane = divide(cute.arch.thread_idx()[0], 32)
        team, warp = divide(warp, self.team_warps) if self.slices > 1 else (0, warp)
        token = team * self.tokens + 2 * (lane & 3)
        return token, STRIP_ROWS * self.strips * warp + 2 * (lane >> 2)

    @cute.jit
    def __call__(
        self,
        arguments: WeightOnlyArguments,
        acc: cute.Tensor,
        sA: cute.Tensor,
        corner: Corner,
        split: Int32,
    ) -> None:
        acc.store(acc.load() * self.gain)
        if cutlass.const_expr(not self.spec.can_store_registers):
            self.through_shared(arguments, acc, sA, corner, split)
        elif arguments.stores_registers != 0:
            self.from_registers(arguments, acc, corner)
        else:
            self.through_shared(arguments, acc, sA, corner, split)

    def from_registers(
        self, arguments: WeightOnlyArguments, acc: cute.Tensor, corner: Corner
    ) -> None:
        """A lane has two neighbours in C, so a warp's store fills 32 bytes of four tokens each."""
        epilogue = make_epilogue(self.spec.c, arguments.epilogue, self.spec.fusion)
        token, row = self.first_place()
        token, row, strides = corner.token + token, corner.row + row, arguments.epilogue.c.strides
        first = epilogue.c + offset(strides, token, row, corner.batch)
        tokens, rows = epilogue.shape.rows - token, epilogue.shape.columns - row
        places = [(token, row + STRIP_ROWS * x + i) for x in range(self.strips) for i in (0, 1)]
        products = (epilogue, epilogue.of_gate)[: self.spec.weights]
        terms = [_column_terms(each, places, corner.batch) for each in products]
        for cell, odd, strip in product(range(self.tokens // 8), (0, 1), range(self.strips)):
            sides = []
            for side, (scales, biases) in enumerate(terms):
                sums = acc[None, cell, side * self.strips + strip]
                pair = cute.make_tensor(sums.iterator + odd, cute.make_layout(2, stride=2))
                scale, bias = (window(each, 2 * strip, 2).load() for each in (scales, biases))
                sides.append(finish_values(epilogue, pair, scale_a=1.0, scale_b=scale, bias=bias))
            if self.spec.fusion:
                sides = run_program(epilogue, sides[0], sides[-1], [], convert)
            down, along = 8 * cell + odd, STRIP_ROWS * strip
            is_inside, values = (down < tokens) & (along < rows), convert(sides[0], first.dtype)
            _store_if(is_inside, first + down * strides.row + along, values)

    @cute.jit
    def through_shared(
        self,
        arguments: WeightOnlyArguments,
        acc: cute.Tensor,
        sA: cute.Tensor,
        corner: Corner,
        split: Int32,
    ) -> None:
        """Each block of a cluster adds up a part of the tile from all of them, in a fixed order."""
        epilogue = make_epilogue(self.spec.c, arguments.epilogue, self.spec.fusion)
        tokens = cutlass.min(self.tokens, epilogue.shape.rows - corner.token)
        thread, splits = cute.arch.thread_idx()[0], arguments.cluster_splits
        runs = Runs(thread, tokens * (self.rows // FINISH_COLUMNS), Int32(self.threads))
        self._sync_warps()  # the sums take the stages' place
        sums = self._share(acc, sA)
        if cutlass.const_expr(self.slices > 1):
            self._sync_warps()
            self._add_slices(sums, runs)
        if self.has_cluster and splits > 1:
            rank, split = cute.arch.block_idx_in_cluster(), Int32(0)
            runs = Runs(rank * self.threads + thread, runs.end, splits * self.threads)
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
            self._add_splits(sums, runs, splits)
            cute.arch.cluster_arrive_relaxed()
        elif cutlass.const_expr(self.slices == 1):
            self._sync_warps()
        batch = (corner.batch[0], corner.batch[1] + split)  # sums that go to memory are a batch
        self._finish(epilogue, sums, runs, corner._replace(batch=batch))
        if self.has_cluster and splits > 1:
            cute.arch.cluster_wait()  # no block may exit while another reads its sums

    def _sync_warps(self) -> None:
        cute.arch.barrier(barrier_id=1, number_of_threads=self.threads)

    def _share(self, acc: cute.Tensor, sA: cute.Tensor) -> cute.Pointer:
        """In shared memory, a line for each token: B's rows, and then the gate's."""
        first = cute.make_ptr(Float32, sA.iterator.toint(), sA.memspace, assumed_align=16)
        token, row = self.first_place()
        held = cute.make_layout(
            ((2, 2), self.tokens // 8, (self.strips, self.spec.weights)),
            stride=((self.pitch, 1), 8 * self.pitch, (STRIP_ROWS, self.rows)),
        )
        tCsC = cute.make_tensor(vector_at(first + (token * self.pitch + row), 2).iterator, held)
        cute.autovec_copy(cute.make_tensor(acc.iterator, held.shape), tCsC)
        return first

    def _vectors(self, sums: cute.Pointer, run: Int32, team: int = 0) -> list[cute.Tensor]:
        """A run's sums, for each weight."""
        token, place = divide(run, self.rows // FINISH_COLUMNS)
        first = sums + ((team * self.tokens + token) * self.pitch + place * FINISH_COLUMNS)
        return [vector_at(first + i * self.rows, FINISH_COLUMNS) for i in range(self.spec.weights)]

    @cute.jit
    def _add_slices(self, sums: cute.Pointer, runs: Runs) -> None:
        """Into the first team's sums."""
        run = runs.first
        while run < runs.end:
            for i in cutlass.range_constexpr(self.spec.weights):
                terms = [self._vectors(sums, run, team)[i] for team in range(self.slices)]
                terms[0].store(reduce(add, [each.load() for each in terms]))
            run += runs.step

    @cute.jit
    def _add_splits(self, sums: cute.Pointer, runs: Runs, splits: Int32) -> None:
        """Into this block's sums. Another's take long to come, so several runs wait at once."""
        first, count = runs.first, cutlass.const_expr(self.runs_at_once)
        while first < runs.end:
            some = [first + i * runs.step for i in range(count)]
            inside = [Int32(cutlass.select_(run < runs.end, run, first)) for run in some]
            own = [vector for run in inside for vector in self._vectors(sums, run)]
            totals = add_splits(own, splits)
            for i in cutlass.range_constexpr(len(own)):
                own[i].store(totals[i].load())
            first += count * runs.step

    @cute.jit
    def _finish(
        self, epilogue: EpilogueParams, sums: cute.Pointer, runs: Runs, corner: Corner
    ) -> None:
        run = runs.first
        while run < runs.end:
            token, place = divide(run, self.rows // FINISH_COLUMNS)
            own, row = self._vectors(sums, run), corner.row + place * FINISH_COLUMNS
            finish_run(epilogue, own[0], corner.token + token, row, corner.batch, own[-1])
            run += runs.step


@cute.jit
def _store_if(is_inside: cutlass.Boolean, start: cute.Pointer, values: cute.TensorSSA) -> None:
    if is_inside:
        vector_at(start, cute.size(values.shape)).store(values)


@cute.jit
def _column_terms(epilogue: EpilogueParams, places: list, batch: tuple) -> tuple:
    """B's scales and the biases. A plain product jumps only once."""
    scales, biases = [cute.make_rmem_tensor(len(places), Float32) for _ in range(2)]
    scales.fill(ROLES["scale_b"].neutral)
    biases.fill(ROLES["bias"].neutral)
    if epilogue.arguments.is_plain == 0:
        scales.store(load_vector(epilogue, "scale_b", places, batch).widened().load())
        biases.store(load_vector(epilogue, "bias", places, batch).widened().load())
    return scales, biases
