"""The main Hopper kernel: one block on each SM, looping over tiles."""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from ...configs.sm90 import MAX_SUM_REGISTERS, Sm90
from ...core.dtypes import DType, promotes
from ...core.problem import MAX_SIZE, VECTOR_BYTES
from .. import pointers
from ..base import Kernel
from ..common import aligned_matrices, numeric
from ..epilogue import make_epilogue
from ..interface import GemmSpec
from ..parameters import AsStruct
from ..records import GemmArguments, Shape, View
from ..scheduler import HANDS_OVER
from . import block_scales, gather
from .cluster import Exchange, add_other_splits, find_place, owns
from .fused_store import FusedStore
from .instructions import make_mma, operand_type
from .loads import (
    TmaOperand,
    allocate_swizzled,
    make_operands,
    place_tiles,
    stages_of,
    swizzled_layout,
)
from .mainloop import MainLoop, begin, complete, make_main_loop, multiply_filled
from .narrowing import parts_of
from .pipeline import Peers, init_barriers, make_pipeline
from .prefetch import prefetch_first_loads
from .producer import produce
from .store import ChunkStore, Corner, Output
from .stream_k import hand_over, take_over
from .tasks import NO_MORE, QUEUE_LENGTH, Queue, Task, deal_items, make_queue, receive

REGISTERS = 504  # for one thread of the producer's warpgroup and one of each of two consumers
MAX_INTERVAL = 8  # steps between the stores of a tile that waits in registers


class Consumer(NamedTuple):
    """What a consumer warp works with."""

    warp: Int32
    queue: Queue
    loop: MainLoop
    exchange: Exchange
    workspace: Int64
    output: Output
    sC: cute.Tensor  # its own buffers: (height, width, buffer)


class PersistentKernel(Kernel):
    record = GemmArguments

    def __init__(self, spec: GemmSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        config = spec.config
        assert isinstance(config, Sm90) and config.stages and spec.terms
        self.tile, self.stages = config.mma_tile, config.stages
        self.groups, self.consumers = config.groups_per_tile, config.consumers
        self.threads, self.pingpong = 128 * (self.consumers + 1), config.schedule == "pingpong"
        self.chunks = (FusedStore if spec.fusion else ChunkStore)(config, spec)
        # Given the registers, a rounded tile waits in them and leaves during the next main loop.
        registers = partial(config.registers, promotes(spec.a, spec.precision), spec.terms)
        can_hold = registers(held=spec.c) <= MAX_SUM_REGISTERS
        self.defers = can_hold and not (self.pingpong or (spec.fusion and spec.fusion.outputs))
        # In ping-pong an old C waits there instead, so that the epilogue does not wait for it.
        self.preloads = can_hold and self.pingpong and spec.terms.reads_c and not spec.fusion
        # With no branch between two chunks, one is activated while the other is stored. That slows
        # a plain epilogue, and a gated one.
        self.overlaps_chunks = spec.terms.is_activated and not (spec.fusion and spec.fusion.is_long)
        # Two consumers take registers from the producer's warpgroup, if they need them.
        needed = registers(spec.c if self.defers or self.preloads else None)
        self.moves_registers = self.consumers == 2 and needed > 96
        self.producer_registers = 24 if needed > 192 else 40 if needed > 160 else 56
        if any(spec.block_scaled) or spec.gathers:  # it holds their addresses too
            self.producer_registers = max(self.producer_registers, 40)

    def shared_layouts(self) -> list[cute.ComposedLayout]:
        (m, n, k), spec, chunks = self.tile, self.spec, self.chunks
        buffers = 64 // chunks.height * self.consumers * chunks.buffers
        halves = 1 + spec.is_gated
        return [
            swizzled_layout(operand_type(spec.a), (m, k, self.stages), spec.k_major[0]),
            swizzled_layout(operand_type(spec.b), (n, k, self.stages), spec.k_major[1], halves),
            swizzled_layout(
                numeric(chunks.widest), (*chunks.shape, buffers), not chunks.transposes
            ),
        ]

    @cute.jit
    def __call__(self, arguments: GemmArguments, stream: CUstream) -> None:
        spec, shape, cluster = self.spec, arguments.epilogue.shape, arguments.cluster
        operands = make_operands(spec, arguments, self.shared_layouts()[:2], multicasts=True)
        mC, store_atom, c_coordinates = self.describe_result(spec.c, arguments.aligned_c, shape)
        results = zip(spec.terms.result_types(spec.c)[1:], arguments.epilogue.outputs, strict=True)
        stored = [] if cutlass.const_expr(spec.terms.unaligned_c) else list(results)
        others = tuple([self.describe_result(*each, shape)[1:] for each in stored])
        epilogue = make_epilogue(spec.c, arguments.epilogue, spec.fusion).for_launch()
        c_pointers = pointers.kept(arguments.aligned_c.strides)
        addresses = (arguments.a.address, arguments.b.address)
        pitch = Int32(arguments.a.strides.row * spec.a.size // VECTOR_BYTES)
        sources = [gather.Source(addresses[0], pitch, x, shape.rows) for x in arguments.gathered]
        rows_and_policies = [(each.rows, each.policy) for each in operands]
        prefetches = list(zip(addresses, arguments.prefetches, strict=False))
        kernel = self.kernel(
            AsStruct((arguments.schedule, cluster, rows_and_policies, prefetches)),
            operands,
            Output(store_atom, c_coordinates, mC, epilogue, arguments.c_policy, c_pointers, others),
            AsStruct((arguments.workspace, arguments.ends, sources)),
            # In a struct, the assembler would work out the scales' addresses again at every step.
            arguments.block_scales,
        )
        size = cluster.sharers.value * cluster.splits
        self.launch(kernel, arguments.blocks, stream, cluster_size=size, min_blocks_per_mp=1)

    def describe_result(self, dtype: DType, view: View, shape: Shape) -> tuple:
        """Its matrices, and the atom and coordinates with which TMA stores them."""
        chunk, row_major = self.chunks.shape, not self.chunks.transposes
        matrices = aligned_matrices(numeric(dtype), view, shape, row_major)
        layout = swizzled_layout(numeric(dtype), (*chunk, 1), row_major)
        op = cpasync.CopyBulkTensorTileS2GOp()
        return matrices, *cpasync.make_tiled_tma_atom(op, matrices, layout, chunk)

    @cute.kernel
    def kernel(
        self,
        for_first_loads: Any,
        operands: tuple[TmaOperand, ...],
        output: Output,
        others: Any,
        scales: tuple,
    ) -> None:
        """What the first loads need comes first, and close together: each 64 bytes of parameters
        miss the constant cache once, and the misses follow one another.
        """
        schedule, cluster, rows_and_policies, prefetches = for_first_loads
        workspace, ends, gathered = others
        spec, chunks, sharers = self.spec, self.chunks, cluster.sharers.value
        pairs = zip(operands, rows_and_policies, strict=True)
        operands = tuple([x._replace(rows=rows, policy=policy) for x, (rows, policy) in pairs])
        warp, producer = cute.arch.make_warp_uniform(cute.arch.warp_idx()), 4 * self.consumers
        # Every other warp takes a part of the set-up, so that the producer can start at once.
        if warp < producer:
            for address, plan in prefetches:
                prefetch_first_loads(address, plan, 32 * producer)
        if warp == producer + 3:
            for atom in (
                *[x.atom for x in operands],
                *[x.multicast_atom for x in operands],
                output.atom,
            ):
                cpasync.prefetch_descriptor(atom)
        smem, tile_warps = cutlass.memory.SmemAllocator(), 4 * self.groups
        writers = 1 + block_scales.writers(spec) + 32 * gather.warps(spec)
        pipeline = make_pipeline(smem, self.stages, writers, tile_warps * sharers, producer + 1)
        queue = make_queue(smem, QUEUE_LENGTH, producer + gather.warps(spec), by_warp=producer + 2)
        tickets = make_queue(smem, 1, sharers, by_warp=producer + 2)
        barriers = init_barriers(smem, [tile_warps * cluster.splits, tile_warps], producer + 2)
        a_layout, b_layout, c_layout = self.shared_layouts()
        sA = allocate_swizzled(smem, operand_type(spec.a), a_layout)  # (BLK_M, BLK_K, stage)
        sB = allocate_swizzled(smem, operand_type(spec.b), b_layout)  # (BLK_N, BLK_K, stage)
        sC = allocate_swizzled(smem, numeric(chunks.widest), c_layout)  # (height, width, buffer)
        pipeline = pipeline._replace(scales=block_scales.allocate(smem, spec, scales, chunks.shape))
        cute.arch.cluster_arrive_relaxed()
        if warp != producer:  # which first works out its tile
            cute.arch.cluster_wait()

        if warp >= producer:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(self.producer_registers)
            is_first_block = cute.arch.block_idx_in_cluster() == 0
            if warp == producer:
                queues, stages = (pipeline, queue, tickets), stages_of(sA, sB, spec.is_gated)
                groups = (spec.grouped_axis, ends, parts_of(spec), spec.gathers)
                work = (schedule, cluster, workspace)
                produce(*queues, operands, stages, *work, chunks.shape, *groups)
            elif (warp == producer + 1) & (schedule.is_dynamic != 0) & is_first_block:
                deal_items(tickets, schedule, workspace, cluster, bool(spec.grouped_axis))
            elif warp >= producer + 2:
                for source in gathered:
                    cute.arch.griddepcontrol_wait()
                    gather.gather_rows(pipeline, queue, sA, source)
        else:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase((REGISTERS - self.producer_registers) // 2)
            mma = make_mma((spec.a, spec.b), self.tile[1], spec.k_major)
            place = find_place(cluster)
            peers, group = Peers(place.first_rank, sharers), (warp >> 2) % self.groups
            loop = make_main_loop(pipeline, mma, sA, sB, group, self.groups, peers)
            inbox = cute.recast_ptr(sA.iterator, dtype=loop.acc.element_type)
            own_buffers = (0, 0, warp // (chunks.height // 16))
            buffers = cute.local_tile(sC, (*chunks.shape, chunks.buffers), own_buffers)
            exchange = Exchange(cluster, place, barriers, inbox)
            consume = self.consume_deferring if cutlass.const_expr(self.defers) else self.consume
            self.wait_for_prior_grid()
            consume(Consumer(warp, queue, loop, exchange, workspace, output, buffers))
            cute.arch.cp_async_bulk_wait_group(0, read=True)

    @cute.jit
    def consume(self, own: Consumer) -> None:
        """Multiply a tile, then store it. In ping-pong, each warpgroup takes every other tile.

        While the second one waits for its first turn, it rehearses the epilogue on a task of no
        steps and no rows, so that the real one does not wait for instructions from memory.
        """
        loop, output = own.loop, own.output
        index, first = Int32(-self.pingpong), Int32(0)
        if cutlass.const_expr(self.pingpong):
            task = Task(Int32(MAX_SIZE), *[Int32(0)] * (len(Task._fields) - 1))
            # Its loads of the last row need a group that has one.
            task = task._replace(batch0=Int32(bool(self.spec.grouped_axis)))
        else:
            task = receive(own.queue, index)
        while task.steps != NO_MORE:
            end = first + task.steps
            if not self.pingpong or index & 1 == own.warp >> 2:
                at = self.corner(own, task)
                vectors = self.chunks.load_vectors(output.epilogue, at)
                parts = self.new_parts(output)
                self.chunks.prefetch(output, at)
                for chunk in cutlass.range_constexpr(self.chunks.count * self.preloads):
                    self.chunks.preload(output, at, chunk, parts[chunk])
                if index >= 0:
                    if self.pingpong and index > 0:  # wait for the tensor cores
                        cute.arch.barrier(barrier_id=1 + (index & 1), number_of_threads=256)
                    begin(loop, self.spec)
                    multiply_filled(loop, self.spec, task.filled, first, first, end)
                    if cutlass.const_expr(self.pingpong):  # pass them on
                        cute.arch.barrier_arrive(barrier_id=2 - (index & 1), number_of_threads=256)
                    complete(loop, self.spec, end)
                    self.share_sums(own, task)
                for chunk in cutlass.range_constexpr(self.chunks.count):
                    is_own = (task.helpers != HANDS_OVER) & owns(own.exchange, chunk)
                    if self.overlaps_chunks or is_own:
                        if cutlass.const_expr(not self.preloads):
                            self.chunks.preload(output, at, chunk, parts[chunk])
                        results = self.chunks.convert(
                            output.epilogue, at, loop.acc, vectors, chunk, parts[chunk]
                        )
                        target = at.unless(~is_own) if self.overlaps_chunks else at
                        self.chunks.store(output, own.sC, target, chunk, results)
            index, first = index + 1, end
            task = receive(own.queue, index)

    @cute.jit
    def consume_deferring(self, own: Consumer) -> None:
        """Keep each rounded tile in registers, and store it bit by bit under the next main loop."""
        loop, output, parts = own.loop, own.output, self.new_parts(own.output)
        is_holding, index, first = Boolean(False), Int32(0), Int32(0)
        held_at = Corner(first, first, (first, first), first, first, first)  # unused until it holds
        task = receive(own.queue, index)
        while task.steps != NO_MORE:
            step, end, at = first, first + task.steps, self.corner(own, task)
            self.chunks.prefetch(output, at)
            begin(loop, self.spec)
            # The stores spread over the main loop, and end two of their intervals before it does.
            interval = cutlass.min(
                cutlass.max(task.steps // (self.chunks.count + 2), 1), MAX_INTERVAL
            )
            for chunk in cutlass.range_constexpr(self.chunks.count):
                pause = cutlass.min(step + interval, end)
                multiply_filled(loop, self.spec, task.filled, first, step, pause)
                step = pause
                if is_holding:
                    self.chunks.store(output, own.sC, held_at, chunk, [parts[chunk]])
                self.chunks.preload(output, at, chunk, parts[chunk])
            vectors = self.chunks.load_vectors(output.epilogue, at)
            multiply_filled(loop, self.spec, task.filled, first, step, end)
            held_at, is_holding = at, task.helpers != HANDS_OVER
            complete(loop, self.spec, end)
            self.share_sums(own, task)
            for chunk in cutlass.range_constexpr(self.chunks.count):
                self.chunks.convert(output.epilogue, at, loop.acc, vectors, chunk, parts[chunk])
            index, first = index + 1, end
            task = receive(own.queue, index)
        for chunk in cutlass.range_constexpr(self.chunks.count):
            if is_holding & owns(own.exchange, chunk):
                self.chunks.store(output, own.sC, held_at, chunk, [parts[chunk]])

    def new_parts(self, output: Output) -> list[cute.Tensor]:
        """Registers for each chunk of a rounded tile."""
        length, dtype = self.chunks.length, output.epilogue.c.dtype
        return [cute.make_rmem_tensor(length, dtype) for _ in range(self.chunks.count)]

    @cute.jit
    def share_sums(self, own: Consumer, task: Task) -> None:
        """Bring together the sums of a tile whose K range is split, in a fixed order."""
        acc, cluster, warps = own.loop.acc, own.exchange.cluster, 4 * self.groups
        if (task.helpers != 0) | (cluster.splits > 1):  # the usual case jumps over it all at once
            slots = warps * cluster.sharers.value
            slot = task.share * slots + cute.arch.block_idx_in_cluster() * warps + own.warp % warps
            if cluster.splits > 1:
                parts = [self.chunks.part(acc, chunk) for chunk in range(self.chunks.count)]
                add_other_splits(own.exchange, parts, own.warp, warps)
            elif task.helpers == HANDS_OVER:
                hand_over(own.workspace, slot, acc)
            else:
                for behind in cutlass.range(1, task.helpers + 1, unroll=1):
                    take_over(own.workspace, slot - behind * slots, acc)

    def corner(self, own: Consumer, task: Task) -> Corner:
        start, sizes = task[:2], own.output.epilogue.shape
        tile = (self.tile[0], self.chunks.columns)
        top, left = place_tiles(self.spec.grouped_axis, start, tile, sizes, self.chunks.shape)
        top += (own.warp >> 2) % self.groups * (self.tile[0] // self.groups) + 16 * (own.warp & 3)
        end = start[self.spec.grouped_axis == "n"] + task.filled
        return Corner(top, left, (task.batch0, task.batch1), *start, end)
