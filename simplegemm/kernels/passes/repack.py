"""Copies matrices with any strides into aligned rows or columns, at the speed of memory."""

import cutlass
from cutlass import Int32, Uint32, cute

from ..base import Kernel
from ..common import divide, element, pointer, vector_at
from ..interface import COPY_THREADS, RepackSpec
from ..records import Copy, RepackArguments
from ..unaligned import OVERREAD_BYTES, gather_vector, load_vector


class RepackKernel(Kernel):
    record, threads = RepackArguments, COPY_THREADS

    def __init__(self, spec: RepackSpec, capability: tuple[int, int]) -> None:
        super().__init__(spec, capability)
        self.bits = getattr(cutlass, f"Uint{8 * spec.element_size}")
        self.vector = 16 // spec.element_size
        self.rows, self.transposes = spec.rows_per_thread, spec.transposes
        self.margin = -(-OVERREAD_BYTES // spec.element_size)

    @cute.kernel
    def kernel(self, arguments: RepackArguments) -> None:
        block = cute.arch.block_idx()[0]
        if block < arguments.first.blocks:
            self.copy_block(arguments.first, block)
        else:
            self.copy_block(arguments.second, block - arguments.first.blocks)

    @cute.jit
    def copy_block(self, copy: Copy, block: Int32) -> None:
        """Each thread moves 16 bytes in each of a few neighbouring rows."""
        rows, column, batch, is_inside = locate(copy, block, self.vector, self.rows)
        left = copy.shape.columns - column
        starts = [element(self.bits, copy.source, row, column, batch) for row in rows]
        words = cute.make_rmem_tensor((4, self.rows), Uint32)

        self.wait_for_prior_grid()
        if is_inside:
            if (copy.is_aligned != 0) & (left >= self.vector):
                for i in cutlass.range_constexpr(self.rows):
                    words[None, i].store(_words_at(starts[i]).load())
            elif (copy.source.strides.column == 1) & (left >= self.vector + self.margin):
                for i in cutlass.range_constexpr(self.rows):
                    load_vector(starts[i], words[None, i])
            else:
                for i in cutlass.range_constexpr(self.rows):
                    vector = cute.make_rmem_tensor(self.vector, self.bits)
                    gather_vector(starts[i], copy.source.strides.column, left, vector)
                    words[None, i].store(cute.recast_tensor(vector, Uint32).load())
            if cutlass.const_expr(self.transposes):
                self.store_columns(copy, rows[0], column, batch, words)
            else:
                for i in cutlass.range_constexpr(self.rows):
                    to = element(self.bits, copy.destination, rows[i], column, batch)
                    _words_at(to).store(words[None, i].load())

    @cute.jit
    def store_columns(
        self,
        copy: Copy,
        top: Int32,
        column: Int32,
        batch: tuple[Int32, Int32],
        words: cute.Tensor,
    ) -> None:
        """A thread holds a square, so it transposes in its own registers."""
        for i in cutlass.range_constexpr(self.rows):
            for word in cutlass.range_constexpr(4):
                words[word, i] = cutlass.select_(
                    top + i < copy.shape.rows, words[word, i], Uint32(0)
                )
        columns = _transposed(words, self.bits.width // 8)
        for i in cutlass.range_constexpr(self.vector):
            if column + i < copy.shape.columns:
                to = element(self.bits, copy.destination, top, column + i, batch)
                _words_at(to).store(columns[None, i].load())


def locate(copy: Copy, block: Int32, width: int, height: int) -> tuple:
    """This thread's rows, first column and batch index, and whether they are in the matrix."""
    shape, lanes_log2, thread = copy.shape, copy.lanes_log2, cute.arch.thread_idx()[0]
    rest, block_column = divide(block, copy.across)
    rest, block_row = divide(rest, copy.down)
    lane = thread & ((Int32(1) << lanes_log2) - 1)
    column = ((block_column << lanes_log2) + lane) * width
    top = (block_row * (Int32(COPY_THREADS) >> lanes_log2) + (thread >> lanes_log2)) * height
    # Rows past the end repeat the last one, so that every load is issued before any store.
    rows = [cutlass.min(top + i, shape.rows - 1) for i in range(height)]
    is_inside = (column < shape.columns) & (top < shape.rows)
    return rows, column, divide(rest, shape.batch0)[::-1], is_inside


def _words_at(start: cute.Pointer) -> cute.Tensor:
    return vector_at(pointer(Uint32, start.toint()), 4)


def _transposed(words: cute.Tensor, element_size: int) -> cute.Tensor:
    """Rounds of a perfect shuffle: each interleaves the elements of rows half the square apart."""
    count = 16 // element_size
    rows = [[words[word, row] for word in range(4)] for row in range(count)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        zipped = [_interleaved(first, second, element_size) for first, second in pairs]
        rows = [half for both in zipped for half in (both[:4], both[4:])]
    columns = cute.make_rmem_tensor((4, count), Uint32)
    for i, word in enumerate(word for row in rows for word in row):
        columns[i] = word
    return columns


def _interleaved(first: list[Uint32], second: list[Uint32], element_size: int) -> list[Uint32]:
    if element_size >= 4:
        step = element_size // 4
        return [
            word for i in range(0, 4, step) for row in (first, second) for word in row[i:][:step]
        ]
    selectors = (0x5140, 0x7362) if element_size == 1 else (0x5410, 0x7632)
    pairs = zip(first, second, strict=True)
    return [Uint32(cute.arch.prmt(x, y, selector)) for x, y in pairs for selector in selectors]
