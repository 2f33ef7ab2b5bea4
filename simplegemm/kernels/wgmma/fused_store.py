"""The persistent kernel's way out, for an epilogue with a program.

A gated tile has the sums of B in its left half, and the gate's in its right. So each lane holds
both sums of every element that it stores.
"""

from itertools import product

import cutlass
from cutlass import Float32, cute

from ...configs import Sm90
from ..common import element, numeric, vector_at, window
from ..epilogue import EpilogueParams, finish_values, run_program
from ..interface import GemmSpec
from .loads import swizzled_layout
from .store import ChunkStore, Corner, Output, load_pairs, prefetch_rows


class FusedStore(ChunkStore):
    def __init__(self, config: Sm90, spec: GemmSpec) -> None:
        super().__init__(config, spec)
        assert spec.fusion
        self.fusion = spec.fusion
        # As an old C would, one matrix can wait in the registers that the result then takes.
        fitting = [at for at, each in enumerate(self.fusion.arrays) if each == (spec.c, "matrix")]
        self.preloaded = fitting[0] if fitting and not self.terms.reads_c else None

    def load_vectors(self, epilogue: EpilogueParams, corner: Corner) -> list[cute.Tensor]:
        """Those of the product, then the gate's, and then one place for each array."""
        vectors, places = super().load_vectors(epilogue, corner), self.vector_places(corner)
        vectors += self.load_named(epilogue.of_gate, self.terms.gate_vectors, corner)
        for (dtype, kind), view in zip(self.fusion.arrays, epilogue.arguments.arrays, strict=True):
            own = places.get(kind)
            vectors.append(own and epilogue.gather(numeric(dtype), view, own, corner.batch))
        return vectors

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
        vectors: list[cute.Tensor],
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
            if vector is not None:
                arrays.append(self.spread(vector, chunk, kind))
            elif at == self.preloaded:
                arrays.append(rounded.load())
            else:
                values = cute.make_rmem_tensor(self.length, numeric(dtype))
                self._load_matrix(epilogue, at, self.corner_of(corner, chunk), values)
                arrays.append(values.load())
        x = finish_values(epilogue, sums, **terms)
        results = run_program(epilogue, x, gate, arrays, cute.TensorSSA.to)
        others = [cute.make_rmem_tensor(self.length, numeric(x)) for x in self.fusion.outputs]
        for registers, values in zip((rounded, *others), results, strict=True):
            registers.store(values.to(registers.element_type))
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
        lane, view, shape = cute.arch.lane_idx(), epilogue.arguments.arrays[at], epilogue.shape
        for i, (group, half, side) in enumerate(product(range(self.width // 8), (0, 8), (0, 1))):
            row = cutlass.min(corner.row + half + (lane >> 2), shape.rows - 1)
            column = corner.column + 8 * group + 2 * (lane & 3) + side
            column = cutlass.min(column, shape.columns - 1)
            start = element(values.element_type, view, row, column, corner.batch)
            values[i] = vector_at(start, 1)[0]
