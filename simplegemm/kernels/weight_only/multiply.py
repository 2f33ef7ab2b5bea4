"""A part of a step on the tensor cores.

The weights are their 16-row operand, so few tokens waste little.
`weights` has the widened registers of each of a warp's strips, and `acc` is (4, tokens / 8, strip).
"""

from cutlass import Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from ...core.dtypes import DType
from ...core.operand import VECTOR_BYTES
from ..common import divide, numeric
from ..mma.fragments import PTX_INPUTS, mma_sync

SWIZZLE_VECTORS = 8  # in a line of the 128-byte swizzle


def with_mma(
    dtype: DType, weights: list, sA: cute.Tensor, stage: Int32, part: range, acc: cute.Tensor
) -> None:
    name = "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32".format(PTX_INPUTS[dtype])
    lane, tokens = cute.arch.thread_idx()[0] & 31, cute.size(sA, [0])
    first = stage_address(sA, stage) + swizzled(tokens, lane & 7, 2 * part[0] + (lane >> 3))
    for cell in range(tokens // 8):
        a = cute.arch.inline_ptx(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];",
            write_only_types=[Int32] * 4,
            read_only_args=[first + cell * 8 * 128],
        )
        for k in range(len(part)):
            for strip, slices in enumerate(weights):
                sums = acc[None, cell, strip]
                added = mma_sync(
                    name, slices[k], list(a[2 * k : 2 * k + 2]), [sums[i] for i in range(4)]
                )
                for i, value in enumerate(added):
                    sums[i] = value


def with_wgmma(
    dtype: DType, weights: list, sA: cute.Tensor, stage: Int32, part: range, acc: cute.Tensor
) -> None:
    """This part stays in flight, while the next one is widened."""
    tokens, majors = cute.size(sA, [0]), (OperandMajorMode.K, OperandMajorMode.K)
    op = warpgroup.MmaF16BF16Op(
        numeric(dtype), acc.element_type, (64, tokens, 16), warpgroup.OperandSource.RMEM, *majors
    )
    mma = cute.make_tiled_mma(op)
    tCrA = mma.make_fragment_B(mma.get_slice(0).partition_B(sA))  # (MMA, 1, slice, stage)
    tCrW = mma.make_fragment_A(mma.partition_shape_A((64 * len(weights), 16 * len(part))))
    tCrC = cute.make_tensor(acc.iterator, mma.partition_shape_C((64 * len(weights), tokens)))
    for strip, slices in enumerate(weights):
        for k, registers in enumerate(slices):
            words = cute.recast_tensor(tCrW[None, strip, k], Int32)
            for i, register in enumerate(registers):
                words[i] = register
    mma.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.fence()
    for k in range(len(part)):
        a = tCrA[None, None, part[k], stage]
        cute.gemm(mma, tCrC, tCrW[None, None, k], a, tCrC)
    warpgroup.commit_group()


def stage_address(stages: cute.Tensor, stage: Int32) -> Int32:
    size = cute.crd2idx((0, 0, 1), stages.layout) * stages.element_type.width // 8
    return Int32(stages.iterator.toint()) + stage * size


def swizzled(tokens: int, token: Int32, vector: Int32) -> Int32:
    """The bytes into a stage of activations, as TMA lays it out: two halves of 64 of K."""
    half, within = divide(vector, SWIZZLE_VECTORS)
    line = half * tokens + token
    return (line * SWIZZLE_VECTORS + (within ^ token & 7)) * VECTOR_BYTES
