"""From sums to C: loads the epilogue's terms, applies them and rounds once."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from ..core.dtypes import BIASES, FP32, INT8, DType
from ..core.epilogue import ACTIVATIONS, Fusion, apply
from ..core.roles import ROLES, VECTORS
from .common import element, numeric, offset, pointer, vector_at
from .fp8 import convert
from .operations import activate, operation
from .parameters import AsStruct
from .records import EpilogueArguments, Shape, View


class EpilogueParams(NamedTuple):
    """The arguments, with the types that the kernel was compiled for."""

    arguments: EpilogueArguments
    c: cute.Pointer
    alpha: cutlass.Numeric  # of the type that the epilogue computes in: fp32, fp64 or int32
    beta: cutlass.Numeric
    fusion: Callable[[], Fusion] | None  # in a function, which the DSL does not take apart

    @property
    def shape(self) -> Shape:
        return self.arguments.shape

    @property
    def of_gate(self) -> "EpilogueParams":
        return self._replace(arguments=self.arguments._replace(vectors=self.arguments.gate_vectors))

    def for_launch(self) -> "EpilogueParams":
        return self._replace(arguments=AsStruct(self.arguments))

    def of_result(self, place: int) -> "EpilogueParams":
        """With another of the program's results as C."""
        if place == 0:
            return self
        view, dtype = self.arguments.outputs[place - 1], self.fusion().outputs[place - 1]
        c = pointer(numeric(dtype), view.address)
        return self._replace(arguments=self.arguments._replace(c=view), c=c)

    def load_each(
        self, dtype: type[cutlass.Numeric], view: View, places: list, batch: tuple[Int32, Int32]
    ) -> cute.Tensor:
        """An array at each (row, column). Places past C's edge read the edge."""
        values, shape = cute.make_rmem_tensor(len(places), dtype), self.shape
        for i, (row, column) in enumerate(places):
            inside = cutlass.min(row, shape.rows - 1), cutlass.min(column, shape.columns - 1)
            values[i] = vector_at(element(dtype, view, *inside, batch), 1)[0]
        return values

    def gather(
        self, dtype: type[cutlass.Numeric], view: View, places: list, batch: tuple[Int32, Int32]
    ) -> cute.Tensor:
        """The same, widened."""
        values = cute.make_rmem_tensor(len(places), type(self.alpha))
        values.store(convert(self.load_each(dtype, view, places, batch).load(), type(self.alpha)))
        return values


def make_epilogue(
    dtype: DType, arguments: EpilogueArguments, fusion: Fusion | None = None
) -> EpilogueParams:
    wide = numeric(FP32 if dtype == INT8 else dtype.sum_type)  # only a program's cast gives int8
    c, scalars = pointer(numeric(dtype), arguments.c.address), (arguments.alpha, arguments.beta)
    return EpilogueParams(arguments, c, *map(wide, scalars), fusion and (lambda: fusion))


class Loaded(NamedTuple):
    """A vector's bits. Only `widened` waits for their loads, so a main loop can run before it."""

    bits: cute.Tensor  # in registers of the type that the epilogue computes in
    dtype: Int32  # as in `records.Vector`, or 0 if they are of that type already

    def widened(self) -> cute.Tensor:
        wide, values = self.bits.element_type, cute.make_fragment_like(self.bits)
        values.store(self.bits.load())
        for i, (code, dtype) in product(range(cute.size(values)), enumerate(BIASES, 1)):
            if (parts := wide.width // dtype.bits) > 1:
                term = cute.recast_tensor(self.bits, numeric(dtype))[parts * i].to(Float32)
                values[i] = wide(cutlass.select_(self.dtype == code, term.to(wide), values[i]))
        return values


@cute.jit
def load_vector(
    epilogue: EpilogueParams,
    name: cutlass.Constexpr[str],
    places: list[tuple[Int32, Int32]],
    batch: tuple[Int32, Int32],
) -> Loaded:
    """A scale or an input at each (row, column)."""
    (view, given), role = epilogue.arguments.vectors[VECTORS.index(name)], ROLES[name]
    wide, load_each = type(epilogue.alpha), epilogue.load_each
    bits = cute.make_rmem_tensor(len(places), wide)
    bits.fill(role.neutral)
    if given != 0:
        for code in cutlass.range_constexpr(len(BIASES)):
            dtype = BIASES[code]
            if cutlass.const_expr(dtype is FP32 if role.scales else dtype.bits <= wide.width):
                if given == code + 1:
                    words = load_each(_unsigned(dtype.bits), view, places, batch).load()
                    bits.store(words.to(_unsigned(wide.width)).bitcast(wide))
    return Loaded(bits, Int32(0 if bool(role.scales) and wide is Float32 else given))


def _unsigned(bits: int) -> type[cutlass.Numeric]:
    return getattr(cutlass, f"Uint{bits}")


def finish_values(
    epilogue: EpilogueParams, sums: cute.Tensor, activate: Callable = lambda x: x, **terms: Any
) -> cute.TensorSSA:
    """`terms` are those of `apply`: each a scalar, or a value for each sum."""
    values = sums.load().to(type(epilogue.alpha))
    return apply(values, _fma, activate, alpha=epilogue.alpha, beta=epilogue.beta, **terms)


def _fma(x: cute.TensorSSA, y: Any, z: Any) -> cute.TensorSSA:
    """Spelled out, so that every kernel rounds alike."""
    if not x.dtype.is_float:
        return x * y + z
    y, z = (
        each if isinstance(each, cute.TensorSSA) else cute.full_like(x, each) for each in (y, z)
    )
    return cute.math.fma(x, y, z)


def run_program(
    epilogue: EpilogueParams,
    x: cute.TensorSSA,
    gate: cute.TensorSSA | None,
    arrays: list,
    convert: Callable,
) -> list[cute.TensorSSA]:
    def spread(number: Any) -> cute.TensorSSA:
        return cute.full_like(x, x.dtype(number))

    numbers, program = list(map(spread, epilogue.arguments.numbers)), epilogue.fusion().program
    return program.run(partial(operation, x.dtype, convert), spread, x, gate, arrays, numbers)


@cute.jit
def _activate_by_code(chosen: Int32, values: cute.TensorSSA) -> cute.TensorSSA:
    if cutlass.const_expr(values.dtype.is_float):
        if chosen != 0:
            for code in cutlass.range_constexpr(len(ACTIVATIONS)):
                if chosen == code + 1:
                    values = activate(ACTIVATIONS[code], values)
    return values


def _load_terms(epilogue: EpilogueParams, places: list, batch: tuple[Int32, Int32]) -> dict:
    """For neighbours in one row, which share A's scale."""
    terms = {}
    for name in VECTORS if type(epilogue.alpha).is_float else ():
        is_shared = ROLES[name].scales == "A"
        values = load_vector(epilogue, name, places[:1] if is_shared else places, batch).widened()
        terms[name] = values[0] if is_shared else values.load()
    return terms


@cute.jit
def finish_run(
    epilogue: EpilogueParams,
    sums: cute.Tensor,
    row: Int32,
    column: Int32,
    batch: tuple[Int32, Int32],
    gate_sums: cute.Tensor | None = None,
) -> None:
    """Turn the sums of a few neighbours in one row into elements of a C with any strides.

    `column` is a multiple of their count. What lies past C's edge is dropped. The terms are chosen
    at run time, so one compiled kernel serves every combination.
    """
    options, columns, length = epilogue.arguments, epilogue.shape.columns, cute.size(sums)
    start, step = (
        epilogue.c + offset(options.c.strides, row, column, batch),
        options.c.strides.column,
    )
    is_inside, is_whole = row < epilogue.shape.rows, column + length <= columns
    # The usual case jumps over no code: in a short kernel, each jump waits for instructions.
    if not epilogue.fusion and is_inside & is_whole & (options.is_plain != 0):
        vector_at(start, length).store(convert(finish_values(epilogue, sums), start.dtype))
    elif is_inside & (column < columns):
        is_vector, places = (
            (options.c_is_aligned != 0) & is_whole,
            [(row, column + i) for i in range(length)],
        )
        terms = _load_terms(epilogue, places, batch)
        c = cute.make_rmem_tensor(length, start.dtype)
        c.store(convert(cute.full(length, -0.0, type(epilogue.alpha)), start.dtype))
        if options.reads_c != 0:
            if is_vector:
                c.store(vector_at(start, length).load())
            else:
                for i in cutlass.range_constexpr(length):
                    c[i] = vector_at(start + cutlass.min(i, columns - 1 - column) * step, 1)[0]
        old_c = convert(c.load(), type(epilogue.alpha))
        if cutlass.const_expr(epilogue.fusion is None):
            chosen = partial(_activate_by_code, options.activation)
            _store_run(
                epilogue,
                finish_values(epilogue, sums, chosen, old_c=old_c, **terms),
                places[0],
                batch,
                is_vector,
            )
        else:
            x = finish_values(epilogue, sums, old_c=old_c, **terms)
            _finish_program(epilogue, x, gate_sums, places, batch, is_vector)


def _finish_program(
    epilogue: EpilogueParams,
    x: cute.TensorSSA,
    gate_sums: cute.Tensor | None,
    places: list,
    batch: tuple[Int32, Int32],
    is_vector: cutlass.Boolean,
) -> None:
    fusion, gate = epilogue.fusion(), None
    if fusion.is_gated:
        gate = finish_values(epilogue, gate_sums, **_load_terms(epilogue.of_gate, places, batch))
    pairs = zip(fusion.arrays, epilogue.arguments.arrays, strict=True)
    arrays = [epilogue.gather(numeric(x), view, places, batch).load() for (x, _), view in pairs]
    for place, values in enumerate(run_program(epilogue, x, gate, arrays, convert)):
        _store_run(epilogue.of_result(place), values, places[0], batch, is_vector)


@cute.jit
def _store_run(
    epilogue: EpilogueParams,
    values: cute.TensorSSA,
    place: tuple[Int32, Int32],
    batch: tuple[Int32, Int32],
    is_vector: cutlass.Boolean,
) -> None:
    strides, length = epilogue.arguments.c.strides, cute.size(values.shape)
    start, c = (
        epilogue.c + offset(strides, *place, batch),
        cute.make_rmem_tensor(length, epilogue.c.dtype),
    )
    c.store(convert(values, start.dtype))
    if is_vector:
        vector_at(start, length).store(c.load())
    else:
        for i in cutlass.range_constexpr(length):
            if place[1] + i < epilogue.shape.columns:
                vector_at(start + i * strides.column, 1)[0] = c[i]
