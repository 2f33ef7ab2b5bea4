"""The persistent kernel's way out, for an epilogue with a program.

A gated tile has the sums of B in its left half, and the gate's in its right. So each lane holds
both sums of every element that it stores.
"""

from itertools import product

import cutlass
from cutlass import Float32, Int32, cute

from ...configs import Sm90
from ...core.dtypes import DType
from ..common import element, numeric, window
from ..epilogue import EpilogueParams, finish_values, run_program
from ..interface import GemmSpec
from ..records import View
from .loads import swizzled_layout
from .store import ChunkStore, Corner, Output, load_pairs, prefetch_rows

# Values that go through the whole program together. With a chunk's worth, each step's results
# would take so many registers that the assembler spills.
RUN = 8


def _in_registers(values: cute.TensorSSA) -> cute.Tensor:
    registers = cute.make_rmem_tensor(cute.size(values.shape), values.dtype)
    registers.store(values)
    return registers


def _is_paired(dtype: DType, kind: str) -> bool:
    return kind == "column" and dtype.size == 2


class FusedStore(ChunkStore):
    def __init__(self, config: Sm90, spec: GemmSpec) -> None:
        super().__init__(config, spec)
        assert spec.fusion
        self.fusion = spec.fusion
        # As an old C would, one matrix can wait in the registers that the result then takes.
        fitting = [at for at, each in enumerate(self.fusion.arrays) if each == (spec.c, "matrix")]
        self.preloaded = fitting[0] if fitting and not self.terms.reads_c else None

    def load_vectors(self, epilogue: EpilogueParams, corner: Corner) -> list:
        """Those of the product, then the gate's, and then one place for each array."""
        vectors, places = super().load_vectors(epilogue, corner), self.vector_places(corner)
        vectors += self.load_named(epilogue.of_gate, self.terms.gate_vectors, corner)
        for (dtype, kind), view in zip(self.fusion.arrays, epilogue.arguments.arrays, strict=True):
            if _is_paired(dtype, kind):
                vectors.append(self._load_paired(epilogue, numeric(dtype), view, corner))
            else:
                own = places.get(kind)
                vectors.append(own and epilogue.gather(numeric(dtype), view, own, corner.batch))
        return vectors

    def _load_paired(
        self, epilogue: EpilogueParams, dtype: type[cutlass.Numeric], view: View, corner: Corner
    ) -> cute.Tensor:
        """Lane l holds columns 2l and 2l + 1 of every 64, in one register."""
        first, zero = corner.column + 2 * cute.arch.lane_idx(), Int32(0)
        places = [(zero, first + x + i) for x in range(0, self.columns, 64) for i in range(2)]
        return cute.recast_tensor(epilogue.load_each(dtype, view, places, corner.batch), Int32)

    def _spread_paired(self, pairs: cute.Tensor, chunk: int, dtype: DType) -> cute.TensorSSA:
        left, spread = self.place(chunk)[1], cute.make_rmem_tensor(self.length // 2, Int32)
        for group in range(self.width // 8):
            register, holder = divmod(left // 2 + 4 * group, 32)
            pair = cute.arch.shuffle_sync(pairs[register], holder + (cute.arch.lane_idx() & 3))
            spread[2 * group] = spread[2 * group + 1] = pair
        return cute.recast_tensor(spread, numeric(dtype)).load()

    def prefetch(self, output: Output, corner: Corner) -> None:
        super().prefetch(output, corner)
        for at, (dtype, kind) in enumerate(self.fusion.arrays):
            if kind == "matrix":
                address = self._address(output.epilogue, at, corner)
                size = (self.rows, self.columns)
                prefetch_rows(address, numeric(dtype), corner, size, output.epilogue.shape)

    def preload(self, output: Output, corner: Corner, chunk: int, part: cute.Tensor) -> None:
        super().preload(output, corner, chunk, part)
        if self.preloaded is not None:
            self._load_matrix(output.epilogue, self.preloaded, self.corner_of(corner, chunk), part)

    def convert(
        self,
        epilogue: EpilogueParams,
        corner: Corner,
        acc: cute.Tensor,
        vectors: list,
        chunk: int,
        rounded: cute.Tensor,
    ) -> list[cute.Tensor]:
        left, sums, gate = iter(vectors), self.part(acc, chunk), None
        terms = self.spread_named(self.terms.vectors, left, chunk)
        if self.terms.reads_c:
            terms["old_c"] = rounded.load().to(Float32)
        if self.fusion.is_gated:
            of_gate = self.spread_named(self.terms.gate_vectors, left, chunk)
            gate = finish_values(epilogue, window(sums, self.columns // 2, self.length), **of_gate)
        arrays = []
        for at, ((dtype, kind), vector) in enumerate(zip(self.fusion.arrays, left, strict=True)):
            if _is_paired(dtype, kind):
                arrays.append(self._spread_paired(vector, chunk, dtype))
            elif vector is not None:
                arrays.append(self.spread(vector, chunk, kind))
            elif at == self.preloaded:
                arrays.append(rounded.load())
            else:
                values = cute.make_rmem_tensor(self.length, numeric(dtype))
                self._load_matrix(epilogue, at, self.corner_of(corner, chunk), values)
                arrays.append(values.load())
        x = finish_values(epilogue, sums, **terms)
        others = [cute.make_rmem_tensor(self.length, numeric(x)) for x in self.fusion.outputs]
        inputs = [each if each is None else _in_registers(each) for each in (x, gate, *arrays)]
        for start in range(0, self.length, RUN):
            x, gate, *arrays = (y if y is None else window(y, start, RUN).load() for y in inputs)
            results = run_program(epilogue, x, gate, arrays, cute.TensorSSA.to)
            for registers, values in zip((rounded, *others), results, strict=True):
                window(registers, start, RUN).store(values.to(registers.element_type))
        return [rounded, *others]

    def store(
        self, output: Output, sC: cute.Tensor, corner: Corner, chunk: int, parts: list[cute.Tensor]
    ) -> None:
        """The results take turns with the buffers, each with a layout for its own type."""
        for place, part in enumerate(parts):
            own, turn = output.of_result(place), chunk * len(parts) + place
            layout = swizzled_layout(part.element_type, (*self.shape, 1), not self.transposes)
            start = sC[None, None, turn % self.buffers].iterator
            start = cute.recast_ptr(start, swizzle_=layout.inner, dtype=part.element_type)
            buffer = cute.make_tensor(start, layout.outer)[None, None, 0]
            self.store_through(own, buffer, self.corner_of(corner, chunk), turn, part)

    def _address(self, epilogue: EpilogueParams, at: int, corner: Corner) -> object:
        dtype, view = numeric(self.fusion.arrays[at][0]), epilogue.arguments.arrays[at]
        return lambda row, column: element(dtype, view, row, 0, corner.batch) + column

    def _load_matrix(
        self, epilogue: EpilogueParams, at: int, corner: Corner, values: cute.Tensor
    ) -> None:
        if self.fusion.arrays[at][1] == "matrix":
            load_pairs(self._address(epilogue, at, corner), corner, epilogue.shape, values)
            return
        lane, view = cute.arch.lane_idx(), epilogue.arguments.arrays[at]
        row, column = corner.row + (lane >> 2), corner.column + 2 * (lane & 3)
        cells = product(range(0, self.width, 8), (0, 8), (0, 1))
        places = [(row + down, column + left + side) for left, down, side in cells]
        values.store(epilogue.load_each(values.element_type, view, places, corner.batch).load())
