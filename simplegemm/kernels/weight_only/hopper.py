"""Hopper's kernel: one warp loads with TMA, and the others widen and multiply.

A block that stores from its registers may take several tiles, and loads the next one meanwhile.
"""

from functools import partial
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from ..common import divide
from ..records import EVICT_NORMAL
from ..scheduler import HANDS_OVER, Work, count_work, get_work, whole_work
from ..wgmma import loads as tma
from ..wgmma import stream_k
from ..wgmma.pipeline import Pipeline, make_pipeline, release, wait_until_full
from .interface import WeightOnlyArguments
from .kernel import WeightOnlyKernel
from .store import Corner

PREFETCHED_STEPS = 2  # of the weights, while the kernel before runs. More delay the first loads.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


class Task(NamedTuple):
    item: Int32
    index: Int32  # of the tiles that a share of stream-K touches


class TmaKernel(WeightOnlyKernel):
    @cute.jit
    def __call__(self, arguments: WeightOnlyArguments, stream: CUstream) -> None:
        kernel = self.kernel(self.operands(arguments), arguments)
        self.launch(kernel, arguments.blocks, stream, cluster_size=arguments.cluster_splits)

    def operands(self, arguments: WeightOnlyArguments) -> list[tma.TmaOperand]:
        views = [arguments.a, *(x for each in arguments.weights for x in each[: len(self.types)])]
        policies = [Int64(EVICT_NORMAL)] + [arguments.policy] * (len(views) - 1)
        matrices = self.matrices(arguments)
        return list(map(tma.make_operand, matrices, views, self.shared_layouts(), policies))

    @cute.kernel
    def kernel(self, operands: list, arguments: WeightOnlyArguments) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == self.warps:
            for operand in operands:
                cpasync.prefetch_descriptor(operand.atom)
        smem = cutlass.memory.SmemAllocator()
        pipeline = make_pipeline(smem, self.config.all_stages, 1, self.config.team_warps)
        stages = self.allocate_stages(smem)
        if cutlass.const_expr(self.spec.grouped_axis):  # the kernel before may write the ends
            self.wait_for_prior_grid()
        if warp >= self.warps:
            if cutlass.const_expr(self.config.moves_registers):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == self.warps:
                self.produce(arguments, pipeline, operands, stages)
        else:
            if cutlass.const_expr(self.config.moves_registers):
                cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.consume(arguments, pipeline, stages)

    def wait_for_barriers(self) -> None:
        """The first warp makes them, while the producer works out its first tile."""
        cute.arch.barrier(barrier_id=2, number_of_threads=32 * (self.warps + 1))

    def find_work(self, arguments: WeightOnlyArguments, task: Task) -> tuple[Work, Corner]:
        if self.spec.can_stream_k:
            return self.place_work(arguments, get_work(arguments.schedule, *task))
        return self.place_work(arguments, whole_work(arguments.schedule, task.item))

    def next_task(self, arguments: WeightOnlyArguments, task: Task) -> Task:
        if not self.spec.can_stream_k:
            return Task(task.item + arguments.blocks, task.index)
        goes_on = task.index + 1 < count_work(arguments.schedule, task.item)
        item = task.item + Int32(cutlass.select_(goes_on, 0, arguments.blocks))
        return Task(item, Int32(cutlass.select_(goes_on, task.index + 1, 0)))

    @cute.jit
    def produce(
        self, arguments: WeightOnlyArguments, pipeline: Pipeline, operands: list, stages: list
    ) -> None:
        done, task = Int32(0), Task(cute.arch.block_idx()[0], Int32(0))
        while task.item < arguments.schedule.items:
            work, corner = self.find_work(arguments, task)
            places = self.first_rows(arguments, corner)
            loads = tuple(map(partial(tma.partition_loads, first_k=0), operands, stages, *places))
            if done == 0:
                ahead = cutlass.min(work.steps, PREFETCHED_STEPS)
                tma.prefetch(loads[1:], work.first_step, ahead)
                self.wait_for_barriers()
                self.wait_for_prior_grid()
            tma.load_steps(pipeline, loads, done, work.first_step, work.steps)
            done, task = done + work.steps, self.next_task(arguments, task)

    @cute.jit
    def consume(self, arguments: WeightOnlyArguments, pipeline: Pipeline, stages: list) -> None:
        slices = cutlass.const_expr(self.config.slices)
        team = divide(cute.arch.make_warp_uniform(cute.arch.warp_idx()), self.config.team_warps)[0]
        team = team if cutlass.const_expr(slices > 1) else 0
        done, task = Int32(0), Task(cute.arch.block_idx()[0], Int32(0))
        while task.item < arguments.schedule.items:
            (work, corner), acc = self.find_work(arguments, task), self.new_sums()
            if done == 0:
                self.wait_for_barriers()
                self.wait_for_prior_grid()
            for step in cutlass.range(done + team, done + work.steps, slices, unroll=1):
                self.multiply_step(stages, wait_until_full(pipeline, step), acc)
                cute.arch.sync_warp()
                release(pipeline, step)
            done, task = done + work.steps, self.next_task(arguments, task)
            if cutlass.const_expr(self.spec.can_stream_k):
                self.pass_sums(arguments.workspace, work, acc)
            if work.helpers != HANDS_OVER and work.steps > 0:
                self.store(arguments, acc, stages[0], corner, work.split)

    @cute.jit
    def pass_sums(self, workspace: Int64, work: Work, acc: cute.Tensor) -> None:
        slot = work.share * self.warps + cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if work.helpers == HANDS_OVER:
            stream_k.hand_over(workspace, slot, acc)
        for back in cutlass.range(work.helpers, unroll=1):
            stream_k.take_over(workspace, slot - (back + 1) * self.warps, acc)
