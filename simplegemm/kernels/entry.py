"""The host function that every launch calls: it unpacks the record, and launches the kernel."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float64, Int32, Int64, cute

from ..core.epilogue import Scalar
from .base import Kernel
from .records import BUFFER_BITS, Address, Imaginary, Number, Wide, build, kinds_of, lengths_of


class Entry:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def examples(self) -> list[Any]:
        """The DSL learns a function's signature from these."""
        kinds, types = (
            kinds_of(self.kernel.record, self.kernel.spec),
            {Address: Int64, Number: Float64},
        )
        brought = [types[kind](0) for kind in kinds if kind in types]
        return [
            Int64(0),
            cute.runtime.make_fake_stream(),
            *(Float64(0) for _ in range(4)),
            *brought,
        ]

    @cute.jit
    def __call__(
        self,
        words: Int64,
        stream: CUstream,
        alpha: Float64,
        beta: Float64,
        imaginary_alpha: Float64,
        imaginary_beta: Float64,
        *brought: Any,
    ) -> None:
        """The call has `brought` one value for each Address and each Number, in their order."""
        scalars = {
            Scalar: (Float64(0), Float64(1), alpha, beta),
            Imaginary: (Float64(0), Float64(0), imaginary_alpha, imaginary_beta),
        }
        self.kernel(_unpack(self.kernel, words, scalars, iter(brought)), stream)


def _unpack(kernel: Kernel, words: Int64, scalars: dict, brought: Iterator) -> tuple:
    start, places = cute.make_ptr(Int64, words, cutlass.AddressSpace.generic), count()

    def read(kind: Any) -> cutlass.Numeric:
        word = cute.make_tensor(start + next(places), 1)[0]
        if kind is Address:
            return next(brought) + (word >> BUFFER_BITS)
        if kind is Number:
            return next(brought)
        if kind in scalars:
            return _pick(scalars[kind], word)
        return word if kind is Wide else Int32(word)

    return build(kernel.record, read, kernel.follows_pointers, lengths_of(kernel.spec))


def _pick(choices: tuple, index: Int64) -> cutlass.Numeric:
    picked = choices[0]
    for place, choice in enumerate(choices[1:], 1):
        picked = type(choice)(cutlass.select_(index == place, choice, picked))
    return picked
