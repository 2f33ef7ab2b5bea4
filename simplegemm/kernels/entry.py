"""The host function that every launch calls: it unpacks the record, and launches the kernel."""

from itertools import count
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float64, Int32, Int64, cute

from ..core.epilogue import Scalar
from ..core.roles import BUFFERS
from .base import Kernel
from .records import BUFFER_BITS, Address, Imaginary, Wide, build


class Entry:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @staticmethod
    def examples() -> list[Any]:
        """The DSL learns a function's signature from these."""
        stream = cute.runtime.make_fake_stream()
        return [Int64(0), stream, *(Float64(0) for _ in range(4)), *(Int64(0) for _ in BUFFERS)]

    @cute.jit
    def __call__(
        self,
        words: Int64,
        stream: CUstream,
        alpha: Float64,
        beta: Float64,
        imaginary_alpha: Float64,
        imaginary_beta: Float64,
        *addresses: Int64,
    ) -> None:
        scalars = {
            Scalar: (Float64(0), Float64(1), alpha, beta),
            Imaginary: (Float64(0), Float64(0), imaginary_alpha, imaginary_beta),
        }
        self.kernel(_unpack(self.kernel, words, scalars, addresses), stream)


def _unpack(kernel: Kernel, words: Int64, scalars: dict, addresses: tuple) -> tuple:
    start, places = cute.make_ptr(Int64, words, cutlass.AddressSpace.generic), count()

    def read(kind: Any) -> cutlass.Numeric:
        word = cute.make_tensor(start + next(places), 1)[0]
        if kind is Address:
            return _pick(addresses, word & (2**BUFFER_BITS - 1)) + (word >> BUFFER_BITS)
        if kind in scalars:
            return _pick(scalars[kind], word)
        return word if kind is Wide else Int32(word)

    return build(kernel.record, read, kernel.follows_pointers)


def _pick(choices: tuple, index: Int64) -> cutlass.Numeric:
    picked = choices[0]
    for place, choice in enumerate(choices[1:], 1):
        picked = type(choice)(cutlass.select_(index == place, choice, picked))
    return picked
