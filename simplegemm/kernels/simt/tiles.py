"""A stage of shared memory: M- or N-major whatever the operand is, so that one load gives a thread
several rows. Tiles pass through registers on their way in, which is where they are transposed.
"""

from cutlass import Int32, cute

from ...configs.simt import LANES, SKEW_BYTES
from ...core.problem import VECTOR_BYTES
from ..common import vector_at, window
from ..mma.loads import Loads

Pair = tuple[cute.Tensor, cute.Tensor]  # of A and of B


def skewed_tile(start: cute.Pointer, rows: int, depth: int) -> cute.Tensor:
    """(rows, BLK_K). The skew spreads the stores that transpose a K-major tile over all banks."""
    size = start.dtype.width // 8
    vector = VECTOR_BYTES // size
    skew = SKEW_BYTES // size // (depth // vector)
    shape, stride = (rows, (vector, depth // vector)), (1, (rows, vector * rows + skew))
    return cute.make_tensor(start, cute.make_layout(shape, stride=stride))


def deposit(loads: Loads, stage: Int32) -> None:
    """Store what the thread holds: a vector at once if it is a piece of a column."""
    length = 1 if loads.k_major else cute.size(loads.held, [0])
    for first in range(0, cute.size(loads.held), length):
        _in_stage(loads.shared, first, length, stage).store(
            window(loads.held, first, length).load()
        )


def load_fragments(tiles: Pair, k: int, stage: Int32, fragments: Pair) -> None:
    """A thread's rows come in vectors, which alternate with those of the lanes beside it."""
    for tile, buffers, lanes in zip(tiles, fragments, LANES, strict=True):
        length, fragment = 8 * VECTOR_BYTES // tile.element_type.width, buffers[None, k % 2]
        for first in range(0, cute.size(fragment), length):
            source = _in_stage(tile, (first * lanes, k), length, stage)
            window(fragment, first, length).store(source.load())


def _in_stage(tile: cute.Tensor, at: cute.Coord, length: int, stage: Int32) -> cute.Tensor:
    """A stage is known by its distance in bytes from the first."""
    start = cute.make_ptr(tile.element_type, tile.iterator.toint() + stage, tile.memspace)
    return vector_at(start + tile.layout(at), length)
