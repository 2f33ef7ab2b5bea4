"""Whether `precision="ozaki"` is worth emulating, and the blocks that bound its workspace."""

from collections.abc import Iterator
from typing import NamedTuple

from ..core.device import Device
from ..core.epilogue import Epilogue, Scalar
from ..core.operand import Operand
from ..core.ozaki import MAX_K, MODULI
from ..core.problem import Problem, ceil_div, round_up
from ..core.rewrite import cut
from ..core.workspace import CACHE_LINE_BYTES, stored_bytes
from ..kernels.ozaki.interface import COLUMN_GROUP, GUARD_TILE, K_GROUP
from .cost_mma import LAUNCH_MICROSECONDS, rates_of

WORKSPACE_RANGE = (2**30, 6 * 2**30)
SPARE_BYTES = 2**25  # for stream-K's sums, and for padding
BLOCK_STEP = 256  # whole tiles, which also keeps each block as aligned as the first
MAX_BLOCK_N = 2**15  # so that a panel of A can have BLOCK_STEP rows in the least workspace

# Fitted to `bench/ozaki.py sizes` on an H200. The first three are shares of the data sheets' rates.
INT8_EFFICIENCY, FP64_EFFICIENCY, MEMORY_EFFICIENCY = 0.86, 0.93, 0.74
REDUCING_DEPTH = 160  # a tile's sums take as long to reduce as so much of K takes to multiply
CACHED_K = 8192  # the longest rows that are still in L2 for their second read
COLUMN_BYTES = 12  # what an element of a column-major operand costs on top
WGMMA_MULTIPLY_ADDS = 4096  # of int8, by one SM in one cycle
MIN_GAIN = 1.02


class Block(NamedTuple):
    matrices: int
    m: int
    n: int
    k: int


def why_no_gain(problem: Problem, device: Device) -> str | None:
    emulated, native = _microseconds(problem, device)
    if emulated * MIN_GAIN <= native:
        return None
    return (
        f"the product is too small to gain: emulation would take about {emulated:.0f} us, "
        f"and the fp64 units {native:.0f} us"
    )


def _microseconds(problem: Problem, device: Device) -> tuple[float, float]:
    rates, block, count = rates_of(device), block_of(problem), problem.batch_count
    m, n, k, cycles = problem.m, problem.n, problem.k, rates.megahertz * device.sms
    int8 = WGMMA_MULTIPLY_ADDS if device.capability == (9, 0) else 2 * rates.multiply_adds
    across, depth = ceil_div(n, block.n), ceil_div(k, block.k)
    padded_k = round_up(k, K_GROUP) + depth * REDUCING_DEPTH
    padded = round_up(m, GUARD_TILE) * round_up(n, GUARD_TILE) * padded_k
    multiplying = count * len(MODULI) * padded / (INT8_EFFICIENCY * int8 * cycles)

    # C's residues are written under the product. A's are made again for each panel of B.
    of_a, of_b = (_bytes_moved(each, block.k) for each in (problem.a, problem.b))
    moved = (of_a * m * across + of_b * n) * k + (8 + len(MODULI)) * m * n * depth
    moving = count * moved / (MEMORY_EFFICIENCY * device.memory_rate)
    launches = ceil_div(count, block.matrices) * across * depth * (1 + 4 * ceil_div(m, block.m))
    native = count * m * n * k / (FP64_EFFICIENCY * rates.fp64_multiply_adds * cycles)
    return multiplying + moving + launches * LAUNCH_MICROSECONDS, native + LAUNCH_MICROSECONDS


def _bytes_moved(operand: Operand, k: int) -> int:
    """To make the residues of one element."""
    reread = 4 * (k > CACHED_K) if operand.is_row_major else COLUMN_BYTES
    return 8 + reread + len(MODULI)


def workspace_limit(problem: Problem) -> int:
    """As much as A, B and C take, within WORKSPACE_RANGE."""
    size = sum(stored_bytes(each, problem.batch) for each in (problem.a, problem.b, problem.c))
    return min(max(size, WORKSPACE_RANGE[0]), WORKSPACE_RANGE[1])


def block_of(problem: Problem) -> Block:
    """B's panel gets most of the room, since each further one makes A's residues again."""
    room, k = workspace_limit(problem) - SPARE_BYTES, _even_part(problem.k, MAX_K)
    copied = 0 if problem.a.is_aligned and problem.b.is_aligned else 8
    row_bytes = (len(MODULI) + copied) * round_up(k, K_GROUP) + 8
    n = _even_part(problem.n, min(2 * room // (3 * row_bytes), MAX_BLOCK_N))
    of_b = round_up(n, COLUMN_GROUP) * row_bytes
    of_row = row_bytes + len(MODULI) * round_up(n, CACHE_LINE_BYTES)
    m = _even_part(problem.m, (room - of_b) // of_row)
    return Block(max(1, room // (of_b + round_up(m, COLUMN_GROUP) * of_row)), m, n, k)


def _even_part(size: int, most: int) -> int:
    parts = ceil_div(size, most // BLOCK_STEP * BLOCK_STEP)
    return min(size, round_up(ceil_div(size, parts), BLOCK_STEP))


def blocks_of(problem: Problem) -> Iterator[list[Problem]]:
    """Lists of blocks that share a panel of B. Each block has one batch dimension at most."""
    block = block_of(problem)
    for matrices in _batches(problem, block.matrices):
        for columns in _parts(matrices, "n", problem.n, block.n):
            for index, part in enumerate(_parts(columns, "k", problem.k, block.k)):
                if index:
                    part = part._replace(epilogue=Epilogue(part.epilogue.alpha, Scalar.ONE))
                yield _parts(part, "m", problem.m, block.m)


def _batches(problem: Problem, most: int) -> list[Problem]:
    """The moduli take one of a kernel's two batch dimensions."""
    if len(problem.batch) < 2:
        return _parts(problem, 0, problem.batch[0], most) if problem.batch else [problem]
    shorter = int(problem.batch[1] < problem.batch[0])
    kept = slice(1 - shorter, 2 - shorter)
    flat = (
        part.map(lambda x, _: x._replace(batch_strides=x.batch_strides[kept]), part.batch[kept])
        for part in _parts(problem, shorter, problem.batch[shorter], 1)
    )
    return [part for each in flat for part in _batches(each, most)]


def _parts(problem: Problem, axis: str | int, size: int, step: int) -> list[Problem]:
    return [cut(problem, axis, start, min(step, size - start)) for start in range(0, size, step)]
