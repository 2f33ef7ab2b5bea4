"""Rebuilds each sum from its residues by the Chinese remainder theorem, and applies the epilogue.

It works in 16-bit limbs on the integer units, so the sum is exact, and the few fp64 units of a
GeForce card have little to do.
"""

import cutlass
from cutlass import Float64, Int8, Int32, Int64, Uint64, cute

from ...core.ozaki import MODULI, PRODUCT, WEIGHTS
from ..base import Kernel
from ..common import divide, element, pointer, vector_at
from ..epilogue import finish_run, make_epilogue
from ..records import View
from .guard import fact, is_refused
from .instructions import dp2a, power_of_two
from .interface import GUARD_TILE, REBUILT_ROWS, THREADS, RebuildArguments, RebuildSpec

COLUMNS = (0, 1, 8, 9)  # whose residues share a word: see `modular`
LIMBS = 8
WARPS = THREADS // 32


class RebuildKernel(Kernel):
    record, threads = RebuildArguments, THREADS

    def __init__(self, spec: RebuildSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.launch_options |= {"min_blocks_per_mp": 2, "preferred_smem_carveout": 10}

    @cute.kernel
    def kernel(self, arguments: RebuildArguments) -> None:
        epilogue, guard = (
            make_epilogue(self.spec.c, arguments.epilogue, self.spec.fusion),
            arguments.guard,
        )
        shape, (warp, lane) = epilogue.shape, divide(cute.arch.thread_idx()[0], 32)
        rest, across = divide(cute.arch.block_idx()[0], arguments.across)
        matrix, down = divide(rest, arguments.down)
        top, place = down * REBUILT_ROWS, across * GUARD_TILE + 4 * lane
        left, bottom = place - 2 * (lane & 3), cutlass.min(top + REBUILT_ROWS, shape.rows)
        pair = cute.make_rmem_tensor(2, Float64)
        coming = cute.make_rmem_tensor(len(MODULI), Int32)  # the next row's, loaded ahead

        self.wait_for_prior_grid()
        of_b = [fact(guard.b.exponents, left + i, shape.columns, matrix) for i in COLUMNS]
        if ~is_refused(guard, shape, top, left, matrix) & (left < shape.columns):
            load_words(arguments.residues, top + warp, bottom, place, matrix, coming)
            for row in cutlass.range(top + warp, bottom, WARPS, unroll=1):
                words = [coming[i] for i in range(len(MODULI))]
                load_words(arguments.residues, row + WARPS, bottom, place, matrix, coming)
                of_a = fact(guard.a.exponents, row, shape.rows, matrix)
                sums = [rebuilt(words, i) * power_of_two(of_a + x) for i, x in enumerate(of_b)]
                # A real loop, or the epilogue's addresses would be worked out ahead, and spill.
                for half in cutlass.range(2, unroll=1):
                    for i in cutlass.range_constexpr(2):
                        pair[i] = cutlass.select_(half == 0, sums[i], sums[2 + i])
                    finish_run(epilogue, pair, row, left + half * COLUMNS[2], (matrix, Int32(0)))


@cute.jit
def load_words(
    residues: View, row: Int32, bottom: Int32, place: Int32, matrix: Int32, words: cute.Tensor
) -> None:
    """Four residues for each modulus."""
    if row < bottom:
        address = element(Int8, residues, row, place, (0, matrix)).toint()
        for plane in cutlass.range_constexpr(len(MODULI)):
            words[plane] = vector_at(pointer(Int32, address), 1)[0]
            address += residues.strides.batch0


def rebuilt(words: list[Int32], byte: int) -> Float64:
    """The integer nearest zero whose residues are in this byte of each word."""
    limbs = [Int32(0)] * LIMBS
    for plane in range(0, len(MODULI), 2):
        # The bytes of two planes, interleaved. An odd plane out is paired with a weight of 0.
        both, weights = words[plane : plane + 2], WEIGHTS[plane : plane + 2]
        pairs = Int32(cute.arch.prmt(both[0], both[-1], 0x7362 if byte // 2 else 0x5140))
        for i in range(LIMBS):
            limbs[i] = dp2a(pairs, byte % 2, [_limb(each, i) for each in weights], limbs[i])

    # The sum lies within 0.49 PRODUCT of a multiple of it, so the top two limbs tell which.
    top = (limbs[-1] << 12) + (limbs[-2] >> 4)  # in units of 2^100
    multiple = cute.arch.mul_hi(top, Int32(2 ** (100 + 32 + 12) // PRODUCT)) + 2**11 >> 12
    carry = Int32(0)
    for i in range(LIMBS):
        limbs[i] += carry - multiple * _limb(PRODUCT, i)
        carry = limbs[i] >> 16
    high, low = _joined(limbs[4:]), Uint64(_joined(limbs[:4]))
    return cute.math.fma(Float64(high), Float64(2.0**64), Float64(low))  # `high` has 53 bits


def _limb(number: int, index: int) -> int:
    return number >> 16 * index & 0xFFFF


def _joined(limbs: list[Int32]) -> Int64:
    """The low 16 bits of each of four."""
    low, high = (Int32(cute.arch.prmt(limbs[i], limbs[i + 1], 0x5410)) for i in (0, 2))
    return Int64(high) << 32 | Int64(low) & 0xFFFFFFFF
