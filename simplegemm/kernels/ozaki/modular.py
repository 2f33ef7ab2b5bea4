"""The int8 kernels, with an epilogue that reduces each sum to a byte.

The first batch index says which modulus a matrix belongs to. Each sum is also multiplied by that
modulus's entry of INVERSES, which costs nothing here. Each run of 16 columns is stored as the
tensor cores leave it: word t has columns 2t, 2t + 1, 2t + 8 and 2t + 9.

The residues are unsigned. Tensor cores draw less power on those, and so run a little faster.
"""

from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int8, Int16, Int32, cute

from ...core.dtypes import UINT8
from ...core.ozaki import INVERSES, MODULI
from ..common import element, pointer, vector_at
from ..epilogue import EpilogueParams
from ..interface import GemmSpec
from ..mma.kernel import MmaKernel
from ..wgmma.loads import swizzled_layout
from ..wgmma.persistent import PersistentKernel
from ..wgmma.store import ChunkStore, Corner
from .instructions import Modulus, dp4a, low_bytes, place_values, remainder


class Reduction(NamedTuple):
    weights: Int32  # of a sum's bytes
    modulus: Modulus


def reduction_of(index: Int32) -> Reduction:
    weights, reciprocal, complement = Int32(0), Float32(0), Float32(0)
    for place, (each, inverse) in enumerate(zip(MODULI, INVERSES, strict=True)):
        is_it, own = index == place, Modulus.of(each)
        weights = Int32(cutlass.select_(is_it, place_values(inverse, each), weights))
        reciprocal = Float32(cutlass.select_(is_it, own.reciprocal, reciprocal))
        complement = Float32(cutlass.select_(is_it, own.complement, complement))
    return Reduction(weights, Modulus(reciprocal, complement))


def reduced_word(sums: list[Int32], reduction: Reduction) -> Int32:
    weights, modulus = reduction
    return low_bytes([remainder(dp4a(each, weights, 0), modulus) for each in sums])


class ModularChunkStore(ChunkStore):
    def load_vectors(self, epilogue: EpilogueParams, corner: Corner) -> Any:
        return reduction_of(corner.batch[0])

    def convert(
        self,
        epilogue: Any,
        corner: Corner,
        acc: cute.Tensor,
        vectors: Any,
        chunk: int,
        rounded: cute.Tensor,
    ) -> list[cute.Tensor]:
        sums, words = self.part(acc, chunk), cute.recast_tensor(rounded, Int32)
        for i in range(cute.size(words)):
            first = 8 * (i // 2) + 2 * (i % 2)  # a cell has two sums for each of two rows
            words[i] = reduced_word([sums[first + j] for j in (0, 1, 4, 5)], vectors)
        return [rounded]

    def _to_shared(self, rounded: cute.Tensor, buffer: cute.Tensor) -> None:
        """As half as many 16-bit numbers, which stmatrix can store."""
        pairs = copy(self)
        pairs.shape = _, pairs.width = self.height, self.width // 2
        swizzle = swizzled_layout(Int16, (*pairs.shape, 1), row_major=True).inner
        start = cute.recast_ptr(buffer.iterator, swizzle, Int16)
        as_pairs = cute.make_tensor(start, cute.recast_layout(16, 8, buffer.layout))
        ChunkStore._to_shared(pairs, cute.recast_tensor(rounded, Int16), as_pairs)


class ModularPersistentKernel(PersistentKernel):
    def __init__(self, spec: GemmSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.spec = replace(spec, a=UINT8, b=UINT8)
        self.chunks = ModularChunkStore(spec.config, spec)


class ModularMmaKernel(MmaKernel):
    def __init__(self, spec: GemmSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.spec = replace(spec, a=UINT8, b=UINT8)

    @cute.jit
    def store_sums(
        self,
        epilogue: Any,
        acc: cute.Tensor,
        scratch: cute.Pointer,
        corner: tuple,
        batch: tuple,
        gate_run: cutlass.Constexpr,
    ) -> None:
        """`acc` is (2, cells down, cells across). Words go straight to memory."""
        lane, reduction, shape = cute.arch.lane_idx(), reduction_of(batch[0]), epilogue.shape
        for down in cutlass.range_constexpr(cute.size(acc, [1])):
            row, left = corner[0] + 8 * down + (lane >> 2), corner[1] + 4 * (lane & 3)
            start = element(Int8, epilogue.arguments.c, row, left, batch).toint()
            for across in cutlass.range_constexpr(0, cute.size(acc, [2]), 2):
                sums = [acc[i % 2, down, across + i // 2] for i in range(4)]
                word = reduced_word(sums, reduction)
                if (row < shape.rows) & (left + 8 * across < shape.columns):
                    vector_at(pointer(Int32, start + 8 * across), 1)[0] = word
