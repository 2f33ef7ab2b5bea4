"""Rebuilds each sum from its residues by the Chinese remainder theorem, and applies the epilogue.

It works on the integer units, so the sum is exact, and the few fp64 units of a GeForce card have
little to do.
"""

import math

import cutlass
from cutlass import Float64, Int8, Int32, Int64, Uint64, cute

from ...core.ozaki import MODULI, PRODUCT
from ..base import Kernel
from ..common import divide, element, pointer, vector_at
from ..epilogue import EpilogueParams, finish_run, make_epilogue
from ..records import EpilogueArguments, Vector, View
from .guard import fact, is_refused
from .instructions import add_product, dp2a, power_of_two
from .interface import GUARD_TILE, REBUILT_ROWS, THREADS, RebuildArguments, RebuildSpec

COLUMNS = (0, 1, 8, 9)  # whose residues share a word: see `modular`
WARPS = THREADS // 32


class RebuildKernel(Kernel):
    record, threads = RebuildArguments, THREADS

    def __init__(self, spec: RebuildSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.launch_options |= {
            "min_blocks_per_mp": 2 if spec.has_terms else 3,
            "preferred_smem_carveout": 10,
        }

    def epilogue_of(self, given: EpilogueArguments) -> EpilogueParams:
        if not self.spec.has_terms:  # their code would take half of the registers
            vectors = tuple(Vector(view, 0) for view, _ in given.vectors)
            given = given._replace(activation=0, vectors=vectors)
        return make_epilogue(self.spec.c, given, self.spec.fusion)

    @cute.kernel
    def kernel(self, arguments: RebuildArguments) -> None:
        epilogue, guard = self.epilogue_of(arguments.epilogue), arguments.guard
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
    """The integer nearest zero that this byte of each word stands for: see `INVERSES`."""
    # Three moduli at a time act as one of 24 bits. The limbs are 32 bits apart, and overlap.
    limbs = [Int64(0)] * 3
    for plane in range(0, len(MODULI), 3):
        moduli = MODULI[plane : plane + 3]
        joint = joint_residue(words[plane : plane + 3], moduli, byte)
        limbs = with_product(limbs, joint, PRODUCT // math.prod(moduli))

    # The sum lies within 0.49 PRODUCT of a multiple of it, so the top word tells which.
    top = Int32(limbs[2] >> 32)  # in units of 2^96
    multiple = cute.arch.mul_hi(top, Int32(2 ** (96 + 32 + 12) // PRODUCT)) + 2**11 >> 12
    # Adding that multiple of -PRODUCT takes its three low words, and then its signed top one.
    first, second, third = with_product(limbs, multiple, -PRODUCT)
    second += first >> 32
    high = third + (second >> 32) + (Int64(multiple * (-PRODUCT >> 96)) << 32)
    low = Uint64(second << 32 | first & 0xFFFFFFFF)
    return cute.math.fma(Float64(high), Float64(2.0**64), Float64(low))  # `high` has 53 bits


def joint_residue(words: list[Int32], moduli: tuple[int, ...], byte: int) -> Int32:
    """The sum of three residues, each times the other two moduli."""
    *weights, last = (math.prod(moduli) // each for each in moduli)
    interleaved = Int32(cute.arch.prmt(words[0], words[1], 0x7362 if byte // 2 else 0x5140))
    of_two = dp2a(interleaved, byte % 2, weights, 0)
    return dp2a(words[2], byte // 2, (0, last) if byte % 2 else (last, 0), of_two)


def with_product(limbs: list[Int64], factor: Int32, number: int) -> list[Int64]:
    return [
        add_product(limb, factor, number >> 32 * i & 0xFFFFFFFF) for i, limb in enumerate(limbs)
    ]
