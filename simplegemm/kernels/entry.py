"""The host function that every launch calls: it unpacks the record, and launches the kernel."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float64, Int32, Int64, cute

from ..core.epilogue import Scalar
from .base import Kernel
from .records import BROUGHT, BUFFER_BITS, Address, Wide, build, kinds_of, lengths_of


class Entry:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def examples(self) -> list[Any]:
        """The DSL learns a function's signature from these."""
        kinds = kinds_of(self.kernel.record, self.kernel.spec)
        brought = [Int64(0) if x is Address else Float64(0) for x in kinds if x in BROUGHT]
        return [Int64(0), cute.runtime.make_fake_stream(), Float64(0), Float64(0), *brought]

    @cute.jit
    def __call__(
        self, words: Int64, stream: CUstream, alpha: Float64, beta: Float64, *brought: Any
    ) -> None:
        """The call has `brought` one value for each word that the plan left open, in order."""
        self.kernel(_unpack(self.kernel, words, alpha, beta, iter(brought)), stream)


def _unpack(
    kernel: Kernel, words: Int64, alpha: Float64, beta: Float64, brought: Iterator
) -> tuple:
    start, places = cute.make_ptr(Int64, words, cutlass.AddressSpace.generic), count()

    def read(kind: Any) -> cutlass.Numeric:
        word = cute.make_tensor(start + next(places), 1)[0]
        if kind is Address:
            return next(brought) + (word >> BUFFER_BITS)
        if kind in BROUGHT:
            return next(brought)
        if kind is Scalar:
            given = cutlass.select_(word == int(Scalar.ALPHA), alpha, beta)
            return Float64(cutlass.select_(word > int(Scalar.ONE), given, Float64(word)))
        return word if kind is Wide else Int32(word)

    return build(kernel.record, read, kernel.follows_pointers, lengths_of(kernel.spec))
