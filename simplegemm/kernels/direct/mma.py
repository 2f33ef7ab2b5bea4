"""The direct kernel on tensor cores, for 16-bit products with too many terms for CUDA cores.

A warp is a group of 8 x 4 patches. mma.sync does not mind which terms and columns a lane holds, as
long as all agree. So each lane loads neighbouring terms, and ends with neighbouring columns.
"""

from itertools import product
from typing import Any

import cutlass
from cutlass import Int32, cute

from ...configs.direct import MMA_MEMBERS
from ..common import divide
from ..direct_interface import Side
from ..mma.fragments import PTX_INPUTS, mma_sync
from .kernel import DirectKernel
from .patch import Lines, Patch, Stream, load, times

WORDS = 2  # of two terms each, in one load. Each feeds an instruction.
LOADED_COLUMNS = Side(4, 1, (1, 2 * WORDS))


class MmaKernel(DirectKernel):
    @cute.jit
    def main_loop(self, arguments: Any, patch: Patch, lane: Int32, acc: cute.Tensor) -> None:
        spec, shared, columns = self.spec, arguments.product, self.sides[1]
        down, across = divide(cute.arch.lane_idx(), MMA_MEMBERS[1])
        # The instruction gives the columns that lanes 2i and 2i + 1 down load to lane i across.
        lines = Lines(patch.columns.first + (down // 2 - across) * columns.run + down % 2, 2)
        a, b = self.open_streams(shared, patch._replace(columns=lines), LOADED_COLUMNS)
        hop = shared.splits.value * shared.lanes * spec.chunk
        for first in cutlass.range(lane * spec.chunk, shared.k, hop, unroll=1):
            k = first + across * 2 * WORDS
            of_a, of_b = (cute.make_rmem_tensor((WORDS, len(x.starts)), Int32) for x in (a, b))
            of_a.fill(0)
            of_b.fill(0)
            if k < shared.k:
                _load(b, k, of_b)
                _load(a, k, of_a)
            self.multiply(of_a, of_b, acc)

    def multiply(self, a: cute.Tensor, b: cute.Tensor, acc: cute.Tensor) -> None:
        name = "mma.sync.aligned.m16n8k8.row.col.f32.{0}.{0}.f32".format(PTX_INPUTS[self.spec.a])
        for word, top, j in product(range(WORDS), range(0, a.shape[1], 2), range(b.shape[1])):
            places = [(0, 2 * j + column, top + row) for row in (0, 1) for column in (0, 1)]
            held = [acc[place] for place in places]
            sums = mma_sync(name, [a[word, top], a[word, top + 1]], [b[word, j]], held)
            for place, value in zip(places, sums, strict=True):
                acc[place] = value


def _load(stream: Stream, k: Int32, words: cute.Tensor) -> None:
    for i, start in enumerate(stream.starts):
        loaded = load(start + times(k, stream.step), stream.policy, Int32, WORDS, 32)
        for at, word in enumerate(loaded):
            words[at, i] = word
