"""The main Hopper kernel: one block on each SM, looping over tiles."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from ...configs.sm90 import MAX_SUM_REGISTERS, Sm90
from ...core.dtypes import promotes
from ...core.problem import MAX_SIZE
from ..base import Kernel
from ..common import aligned_matrices, numeric
from ..epilogue import make_epilogue
from ..interface import GemmSpec
from ..records import GemmArguments, Schedule, Shape
from ..scheduler import Position, Work, count_work, get_work, locate
from .instructions import make_mma, operand_type
from .loads import (
    TmaOperand,
    allocate_swizzled,
    load_steps,
    make_operand,
    partition_loads,
    pull_back,
    swizzled_layout,
)
from .mainloop import MainLoop, begin, complete, make_main_loop, multiply
from .pipeline import Pipeline, make_pipeline, wait_until_empty
from .store import ChunkStore, Corner, Output
from .stream_k import hand_over, take_over

PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240  # a thread, when two consumers share the SM


class PersistentKernel(Kernel):
    record = GemmArguments

    def __init__(self, spec: GemmSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        config = spec.config
        assert isinstance(config, Sm90) and config.cluster and config.stages and spec.terms
        self.config, self.k_major, self.threads = config, spec.k_major, 128 * (config.consumers + 1)
        self.tile, self.cluster, self.stages = config.blk, config.cluster, config.stages
        self.blocks = self.cluster[0] * self.cluster[1]
        self.groups, self.consumers = config.groups_per_tile, config.consumers
        self.pingpong = config.schedule == "pingpong"
        self.chunks = ChunkStore(
            rows=self.tile[0] // self.groups,
            columns=self.tile[1],
            width=config.chunk_columns(spec.c.size),
            buffers=config.store_buffers(spec.a.size, spec.c.size),
            terms=spec.terms,
        )
        # Given the registers, a rounded tile waits in them and leaves during the next main loop.
        terms, held = spec.terms, config.accumulators * spec.c.size // 4
        busy = (
            terms.reads_c + bool(terms.activation) + len(dict(terms.vectors).keys() - {"scale_a"})
        )
        needed = config.sum_registers(promotes(spec.a, spec.precision)) + held + 16 * busy
        self.defers = not self.pingpong and needed <= MAX_SUM_REGISTERS

    def shared_layouts(self) -> list[cute.ComposedLayout]:
        (m, n, k), spec, chunks = self.tile, self.spec, self.chunks
        buffers = 4 * self.consumers * chunks.buffers
        return [
            swizzled_layout(operand_type(spec.a), (m, k, self.stages), self.k_major[0]),
            swizzled_layout(operand_type(spec.b), (n, k, self.stages), self.k_major[1]),
            swizzled_layout(numeric(spec.c), (16, chunks.width, buffers), True),
        ]

    @cute.jit
    def __call__(self, arguments: GemmArguments, stream: CUstream) -> None:
        spec, shape = self.spec, arguments.epilogue.shape
        a_shape, b_shape = arguments.operand_shapes
        mA = aligned_matrices(operand_type(spec.a), arguments.a, a_shape, self.k_major[0])
        mB = aligned_matrices(operand_type(spec.b), arguments.b, b_shape, self.k_major[1])
        mC = aligned_matrices(numeric(spec.c), arguments.aligned_c, shape, True)
        a_layout, b_layout, c_layout = self.shared_layouts()
        store_atom, c_coordinates = cpasync.make_tiled_tma_atom(
            cpasync.CopyBulkTensorTileS2GOp(), mC, c_layout, (16, self.chunks.width)
        )
        epilogue = make_epilogue(spec.c, arguments.epilogue)
        kernel = self.kernel(
            make_operand(mA, a_layout, self.cluster[1], arguments.a_policy),
            make_operand(mB, b_layout, self.cluster[0], arguments.b_policy),
            Output(store_atom, c_coordinates, mC, epilogue, arguments.c_policy),
            arguments.schedule,
            arguments.workspace,
        )
        cluster = (self.blocks, 1, 1) if self.blocks > 1 else None
        self.launch(kernel, arguments.blocks, stream, cluster=cluster, min_blocks_per_mp=1)

    @cute.kernel
    def kernel(
        self, a: TmaOperand, b: TmaOperand, output: Output, schedule: Schedule, workspace: Int64
    ) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 4 * self.consumers:
            for atom in (a.atom, b.atom, output.atom):
                cpasync.prefetch_descriptor(atom)
        smem = cutlass.memory.SmemAllocator()
        pipeline = make_pipeline(smem, self.stages, 1, 4 * self.groups * self.blocks)
        a_layout, b_layout, c_layout = self.shared_layouts()
        sA = allocate_swizzled(smem, operand_type(self.spec.a), a_layout)  # (BLK_M, BLK_K, stage)
        sB = allocate_swizzled(smem, operand_type(self.spec.b), b_layout)  # (BLK_N, BLK_K, stage)
        sC = allocate_swizzled(smem, numeric(self.spec.c), c_layout)  # (16, width, buffer)
        if cutlass.const_expr(self.blocks > 1):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        if warp >= 4 * self.consumers:
            if cutlass.const_expr(self.consumers == 2):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == 4 * self.consumers:
                self.produce(pipeline, a, b, sA, sB, schedule)
        else:
            if cutlass.const_expr(self.consumers == 2):
                cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.wait_for_prior_grid()
            mma = make_mma((self.spec.a, self.spec.b), self.tile[1], self.k_major)
            loop = make_main_loop(pipeline, mma, sA, sB, (warp >> 2) % self.groups, self.groups)
            own_buffers = cute.local_tile(
                sC, (16, self.chunks.width, self.chunks.buffers), (0, 0, warp)
            )
            consume = self.consume_deferring if cutlass.const_expr(self.defers) else self.consume
            consume(loop, output, own_buffers, schedule, workspace, warp)
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    def place_in_cluster(self) -> tuple[Int32, Int32, Int32]:
        """This block's worker, and its row and column among the worker's blocks."""
        block = cute.arch.block_idx()[0]
        rank = block & (self.blocks - 1)
        return block // self.blocks, rank & (self.cluster[0] - 1), rank // self.cluster[0]

    @cute.jit
    def produce(
        self,
        pipeline: Pipeline,
        a: TmaOperand,
        b: TmaOperand,
        sA: cute.Tensor,
        sB: cute.Tensor,
        schedule: Schedule,
    ) -> None:
        worker, row, column = self.place_in_cluster()
        rows, columns = self.cluster
        same_row, same_column = Int16((1 + (1 << rows)) << row), Int16(3 << (rows * column))
        stage_bytes = self.config.stage_bytes(self.spec.a.size)
        step = Int32(0)
        for index in cutlass.range(count_work(schedule, worker), unroll=1):
            work = get_work(schedule, worker, index)
            at = locate(schedule, work.tile)
            top, left = self.origin(self.own_start(at), (a.rows, b.rows))
            loads = (
                partition_loads(a, sA, top, at[2:], column, columns, same_row),
                partition_loads(b, sB, left, at[2:], row, rows, same_column),
            )
            if index == 0:  # only now, so that the arithmetic above runs beside the last kernel
                cute.arch.griddepcontrol_wait()
            load_steps(pipeline, loads, stage_bytes, step, work.first_step, work.steps)
            step += work.steps
        if cutlass.const_expr(self.blocks > 1):
            # Other blocks still signal this one's barriers, so it must not exit before they have.
            for i in cutlass.range(self.stages, unroll=1):
                wait_until_empty(pipeline, step + i)

    @cute.jit
    def consume(
        self,
        loop: MainLoop,
        output: Output,
        sC: cute.Tensor,
        schedule: Schedule,
        workspace: Int64,
        warp: Int32,
    ) -> None:
        """Multiply a tile, then store it. In ping-pong, each warpgroup takes every other tile.

        While the second one waits for its first turn, it rehearses the epilogue (index -1) on a
        tile that owns no rows, so that the real one does not wait for instructions from memory.
        """
        worker = self.place_in_cluster()[0]
        count, first = count_work(schedule, worker), Int32(0)
        for index in cutlass.range(-int(self.pingpong), count, unroll=1):
            work, is_real = get_work(schedule, worker, cutlass.max(index, 0)), index >= 0
            end = first + work.steps * Int32(is_real)
            if not self.pingpong or index & 1 == warp >> 2:
                at = self.corner(schedule, work, output.epilogue.shape, warp)
                at = at._replace(first_row=cutlass.select_(is_real, at.first_row, Int32(MAX_SIZE)))
                vectors = self.chunks.load_vectors(output.epilogue, at)
                self.chunks.prefetch_old_c(output, at)
                if is_real:
                    if self.pingpong and index > 0:  # wait for the tensor cores
                        cute.arch.barrier(barrier_id=1 + (index & 1), number_of_threads=256)
                    begin(loop, self.spec)
                    multiply(loop, self.spec, first, first, end)
                    if self.pingpong and index + 1 < count:  # pass them on
                        cute.arch.barrier_arrive(barrier_id=2 - (index & 1), number_of_threads=256)
                    complete(loop, self.spec, end)
                    self.share_sums(loop.acc, work, workspace, warp)
                if work.finishes:
                    for chunk in cutlass.range_constexpr(self.chunks.count):
                        part = cute.make_rmem_tensor(self.chunks.length, sC.element_type)
                        if cutlass.const_expr(self.chunks.terms.reads_c):
                            self.chunks.load_old_c(output, at, chunk, part)
                        self.chunks.convert(output.epilogue, loop.acc, vectors, chunk, part)
                        self.chunks.store(output, sC, at, chunk, part)
            first = end

    @cute.jit
    def consume_deferring(
        self,
        loop: MainLoop,
        output: Output,
        sC: cute.Tensor,
        schedule: Schedule,
        workspace: Int64,
        warp: Int32,
    ) -> None:
        """Keep each rounded tile in registers, and store it bit by bit under the next main loop."""
        worker, chunks = self.place_in_cluster()[0], self.chunks.count
        held = cute.make_rmem_tensor(cute.size(loop.acc), sC.element_type)
        parts = [self.chunks.part(held, chunk) for chunk in range(chunks)]
        is_holding, first = Boolean(False), Int32(0)
        held_at = Corner(first, first, (first, first), first, first)  # unused until it holds
        for index in cutlass.range(count_work(schedule, worker), unroll=1):
            work = get_work(schedule, worker, index)
            step, end = first, first + work.steps
            at = self.corner(schedule, work, output.epilogue.shape, warp)
            self.chunks.prefetch_old_c(output, at)
            begin(loop, self.spec)
            pace = cutlass.min(cutlass.max(work.steps // (chunks + 2), 1), 8)
            for chunk in cutlass.range_constexpr(chunks):
                pause = cutlass.min(step + pace, end)
                multiply(loop, self.spec, first, step, pause)
                step = pause
                if is_holding:
                    self.chunks.store(output, sC, held_at, chunk, parts[chunk])
                if cutlass.const_expr(self.chunks.terms.reads_c):
                    self.chunks.load_old_c(output, at, chunk, parts[chunk])
            vectors = self.chunks.load_vectors(output.epilogue, at)
            multiply(loop, self.spec, first, step, end)
            complete(loop, self.spec, end)
            self.share_sums(loop.acc, work, workspace, warp)
            for chunk in cutlass.range_constexpr(chunks):
                self.chunks.convert(output.epilogue, loop.acc, vectors, chunk, parts[chunk])
            held_at, is_holding, first = at, work.finishes, end
        if is_holding:
            for chunk in cutlass.range_constexpr(chunks):
                self.chunks.store(output, sC, held_at, chunk, parts[chunk])

    @cute.jit
    def share_sums(self, acc: cute.Tensor, work: Work, workspace: Int64, warp: Int32) -> None:
        """Stream-K: the worker with a tile's last steps collects the others' sums, in order."""
        warps = 4 * self.groups
        slot = cute.arch.block_idx()[0] * warps + warp % warps
        if work.finishes:
            helpers = self.place_in_cluster()[0] - work.first_helper
            for behind in cutlass.range(1, helpers + 1, unroll=1):
                take_over(workspace, slot - behind * warps * self.blocks, acc)
        else:
            hand_over(workspace, slot, acc)

    def own_start(self, at: Position) -> tuple[Int32, Int32]:
        """The first row and column of C that this block is to store."""
        _, row, column = self.place_in_cluster()
        rows, columns = self.cluster
        return (at.m * rows + row) * self.tile[0], (at.n * columns + column) * self.tile[1]

    def origin(self, start: tuple[Int32, Int32], sizes: tuple[Int32, Int32]) -> list[Int32]:
        return list(map(pull_back, start, self.tile, sizes, (16, self.chunks.width)))

    def corner(self, schedule: Schedule, work: Work, shape: Shape, warp: Int32) -> Corner:
        at = locate(schedule, work.tile)
        start = self.own_start(at)
        top, left = self.origin(start, shape[:2])
        top += (warp >> 2) % self.groups * (self.tile[0] // self.groups) + 16 * (warp & 3)
        # Split-K's partial sums are a second batch dimension.
        return Corner(top, left, (at.batch0, at.batch1 + work.split), *start)
