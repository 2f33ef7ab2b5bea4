"""The kernel for GPUs without TMA. Every thread copies 16 bytes at a time with cp.async."""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute

from ...core.operand import VECTOR_BYTES
from ...core.packing import K_STEP
from ..common import divide, matrix_of
from ..scheduler import Work, whole_work
from .interface import WeightOnlyArguments
from .kernel import WeightOnlyKernel
from .multiply import stage_address, swizzled


class Tiles(NamedTuple):
    """A row of tiles in global memory, and the stages that they go to."""

    matrix: cute.Tensor  # (rows, columns)
    stages: cute.Tensor  # (rows, columns, stage)
    top: Int32


class Team(NamedTuple):
    """The threads that share a ring of stages: the block, or with sliced-K each warp."""

    thread: Int32
    first_stage: Int32
    first_step: Int32
    turns: Int32


class AsyncCopyKernel(WeightOnlyKernel):
    @cute.jit
    def __call__(self, arguments: WeightOnlyArguments, stream: CUstream) -> None:
        self.launch(self.kernel(self.matrices(arguments), arguments), arguments.blocks, stream)

    @cute.kernel
    def kernel(self, matrices: list, arguments: WeightOnlyArguments) -> None:
        stages, ahead = self.allocate_stages(cutlass.memory.SmemAllocator()), self.config.stages - 1
        if cutlass.const_expr(self.spec.grouped_axis):  # the kernel before may write the ends
            self.wait_for_prior_grid()
        work = whole_work(arguments.schedule, cute.arch.block_idx()[0])
        work, corner = self.place_work(arguments, work)
        if not self.spec.grouped_axis or work.steps > 0:
            tops, batches = self.first_rows(arguments, corner)
            own = [matrix_of(each, None, at) for each, at in zip(matrices, batches, strict=True)]
            parts, acc = tuple(map(Tiles, own, stages, tops)), self.new_sums()
            team = self.find_team(work)
            self.wait_for_prior_grid()
            for turn in cutlass.range(ahead, unroll=1):
                self.fill(parts, team, turn)
            for turn in cutlass.range(team.turns, unroll=1):
                cute.arch.cp_async_wait_group(ahead - 1)
                self.sync_team()  # this stage is full, and the one before it is free
                self.fill(parts, team, turn + ahead)
                self.multiply_step(stages, self.stage_of(team, turn), acc)
            self.store(arguments, acc, stages[0], corner, work.split)

    def find_team(self, work: Work) -> Team:
        thread, slices = cute.arch.thread_idx()[0], self.config.slices
        if slices == 1:
            return Team(thread, Int32(0), work.first_step, work.steps)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        turns = divide(work.steps + (slices - 1) - warp, slices)[0]
        return Team(thread & 31, warp * self.config.stages, work.first_step + warp, turns)

    def sync_team(self) -> None:
        (cute.arch.sync_warp if self.config.slices > 1 else cute.arch.sync_threads)()

    def stage_of(self, team: Team, turn: Int32) -> Int32:
        return team.first_stage + divide(turn, self.config.stages)[1]

    @cute.jit
    def fill(self, parts: tuple[Tiles, ...], team: Team, turn: Int32) -> None:
        step, stage = team.first_step + turn * self.config.slices, self.stage_of(team, turn)
        if turn < team.turns:
            for i in cutlass.range_constexpr(1, len(parts)):
                self.copy(parts[i], team.thread, step, stage)
            left = parts[0].matrix.shape[1] - step * K_STEP
            if left >= K_STEP:
                self.copy(parts[0], team.thread, step, stage, is_a=True)
            else:
                self.copy(parts[0], team.thread, step, stage, is_a=True, left=left)
        cute.arch.cp_async_commit_group()

    def copy(
        self,
        tiles: Tiles,
        thread: Int32,
        step: Int32,
        stage: Int32,
        is_a: bool = False,
        left: Int32 | None = None,
    ) -> None:
        """Columns from `left` on become zeros. Rows past the edge reach only dropped sums."""
        (matrix, stages, top), threads = tiles, self.threads // self.config.slices
        rows, columns = (cute.size(stages, [i]) for i in (0, 1))
        size, is_row_major = matrix.element_type.width // 8, isinstance(matrix.stride[1], int)
        width, first = VECTOR_BYTES // size, stage_address(stages, stage)
        lines, along = (rows, columns // width) if is_row_major else (columns, rows // width)
        moved = Int64(Uint32(step)) * (matrix.stride[1] * columns * size)
        # A thread's vectors lie a whole number of lines apart, or in one line.
        first_line, first_vector = divide(thread, along) if along < threads else (0, thread)
        for done in range(0, lines * along, threads):
            line, vector = first_line + done // along, first_vector
            row, column = (line, vector * width) if is_row_major else (vector * width, line)
            start = matrix.iterator + cute.crd2idx((top + row, column), matrix.layout)
            source = Int64(start.toint()) + moved + done % along * VECTOR_BYTES
            place = swizzled(rows, line, vector) if is_a else (thread + done) * VECTOR_BYTES
            lengths = (
                [] if left is None else [cutlass.min(cutlass.max(left - column, 0), width) * size]
            )
            cute.arch.inline_ptx(
                "cp.async.cg.shared.global [{$r0}], [{$r1}], 16" + ", {$r2}" * len(lengths) + ";",
                read_only_args=[first + place, source, *lengths],
                predicate=(row < matrix.shape[0] - top) & (thread + done < lines * along),
            )
