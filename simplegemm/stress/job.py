"""What a stress run multiplies, read from CoralGemm's command line."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..core.device import AmdDevice, Device
from ..core.dtypes import (
    BF16,
    C64,
    C128,
    E4M3,
    E5M2,
    FP8,
    FP16,
    FP32,
    FP64,
    INT8,
    INT32,
    OCP_FP8,
    DType,
)
from ..core.problem import MAX_SIZE

PRECISIONS = {
    "R_8B": E5M2,
    "R_8F": E4M3,
    "R_16B": BF16,
    "R_16F": FP16,
    "R_32F": FP32,
    "R_64F": FP64,
    "C_32F": C64,
    "C_64F": C128,
    "R_8I": INT8,
    "R_32I": INT32,
}
OPS = ("OP_N", "OP_T", "OP_C")
WORDS = (
    *("batched", "strided", "ex", "lt", "hostA", "hostB", "hostC"),
    *("coherentA", "coherentB", "coherentC", "sharedA", "sharedB"),
    *("zeroBeta", "testing", "times", "hostname", "threaded"),
)
USAGE = (
    "PRECISION_A PRECISION_B PRECISION_C COMPUTE_PRECISION OP_A OP_B "
    "M N K LDA LDB LDC BATCH_COUNT TIME_SPAN"
)
ALPHA, BETA = 2.71828, 3.14159
MAX_SEQUENCE = 100_000  # calls that are timed one by one
LARGE_GPU_SMS = 100


class Operand(NamedTuple):
    """A batch of column-major matrices, as they are stored."""

    name: str
    dtype: DType
    op: str
    rows: int
    columns: int
    leading_dimension: int

    @property
    def elements(self) -> int:
        """From one matrix of the batch to the next."""
        return self.leading_dimension * self.columns


@dataclass(frozen=True)
class Job:
    a: Operand
    b: Operand
    c: Operand
    batch_count: int
    seconds: float
    words: frozenset[str]
    line: str
    vendor: bool = False
    part: int | None = None  # matrices that are multiplied at a time, if one call's do not all fit

    def on(self, device: Device) -> "Job":
        """R_8F and R_8B mean the encodings that this GPU has."""
        own = dict(zip(OCP_FP8, device.fp8, strict=False))
        a, b = (each._replace(dtype=own.get(each.dtype, each.dtype)) for each in (self.a, self.b))
        return replace(self, a=a, b=b)

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.a, self.b, self.c

    @property
    def k(self) -> int:
        return self.a.columns if self.a.op == "OP_N" else self.a.rows

    @property
    def is_strided(self) -> bool:
        """As in CoralGemm, `strided` wins over `batched`, but `lt` has no strided call."""
        return "strided" in self.words and "lt" not in self.words

    @property
    def is_one_call(self) -> bool:
        return self.is_strided or "batched" in self.words

    @property
    def follows_pointers(self) -> bool:
        return self._asks_for_pointers and not (
            torch.version.hip or (self.vendor and self.a.dtype in FP8)
        )

    @property
    def _asks_for_pointers(self) -> bool:
        return "batched" in self.words and not self.is_strided

    @property
    def flops_per_call(self) -> int:
        each = (8 if self.c.dtype.is_complex else 2) * self.c.rows * self.c.columns * self.k
        return each * (self.batch_count if self.is_one_call else 1)

    @property
    def coefficients(self) -> tuple[float, float]:
        """alpha and beta."""
        if self._lacks_coefficients:
            return 1.0, 0.0
        if "testing" in self.words:
            return 1.0, 1.0
        alpha, beta = ALPHA, 0.0 if "zeroBeta" in self.words else BETA
        return (alpha // 1, beta // 1) if self.c.dtype == INT32 else (alpha, beta)

    @property
    def _lacks_coefficients(self) -> bool:
        return self.vendor and self.a.dtype.size == 1

    def has(self, word: str, operand: Operand) -> bool:
        """For the words that name a matrix, such as hostA."""
        return word + operand.name in self.words

    def caveats(self) -> list[str]:
        """Where this run differs from what the command line asks."""
        found = []
        for operand in self.operands:
            word = f"coherent{operand.name}"
            if word in self.words and not self.has("host", operand):
                found.append(f"{word} has no effect without host{operand.name}")
            elif word in self.words and not torch.version.hip:  # ROCm pins coherently by default
                found.append(f"{word} has no effect: CUDA cannot choose how host memory is cached")
        if self.line.split()[3] == "R_16F":
            found.append("COMPUTE_PRECISION is R_16F, but the sums are kept in fp32")
        if self._lacks_coefficients:
            found.append("alpha is 1 and beta is 0, as the vendor's 8-bit calls take no others")
        if self._asks_for_pointers and not self.follows_pointers:
            found.append("batched runs as strided: this library takes no array of pointers here")
        if self.part:
            found.append(f"the batch runs {self.part:,} matrices at a time, so that workspace fits")
        return found


def parse(arguments: Sequence[str], vendor: bool = False) -> Job:
    names = USAGE.split()
    if len(arguments) < len(names):
        raise ValueError(f"{names[len(arguments)]} is missing; pass {USAGE}, or --seconds alone")
    given = list(zip(names, arguments, strict=False))
    precisions = [_one_of(PRECISIONS, *each) for each in given[:4]]
    op_a, op_b = (_one_of(OPS, *each) for each in given[4:6])
    m, n, k, lda, ldb, ldc, batch_count = (_size(*each) for each in given[6:13])
    seconds = _seconds(arguments[13])
    words = [_one_of(WORDS, "a word", word) for word in arguments[14:]]
    a, b, c = _types(*precisions)
    spelled = (*precisions, op_a, op_b, m, n, k, lda, ldb, ldc, batch_count, f"{seconds:g}", *words)
    job = Job(
        Operand("A", a, op_a, *((m, k) if op_a == "OP_N" else (k, m)), lda),
        Operand("B", b, op_b, *((k, n) if op_b == "OP_N" else (n, k)), ldb),
        Operand("C", c, "OP_N", m, n, ldc),
        batch_count,
        seconds,
        frozenset(words),
        " ".join(map(str, spelled)),
        vendor,
    )
    for name, _, op, rows, _, leading_dimension in job.operands:
        if leading_dimension < rows:
            raise ValueError(
                f"LD{name} is {leading_dimension}; it must be at least {rows}, "
                f"the rows that {name} is stored with" + (f" under {op}" if name != "C" else "")
            )
    if batch_count > MAX_SEQUENCE and not job.is_one_call:
        raise ValueError(
            f"BATCH_COUNT is {batch_count}; the limit is {MAX_SEQUENCE:,} unless it is one call: "
            "`batched`, or `strided` without `lt`"
        )
    return job


def full_load(device: Device, seconds: float) -> list[str]:
    """A line that keeps the tensor cores busy.

    K is long, so that little time goes to verifying C. C is fp32, so that rounding hides no fault.
    """
    has_bf16 = isinstance(device, AmdDevice) or device.capability >= (8, 0)
    inputs = "R_16B" if has_bf16 else "R_16F"
    edge = 8192 if device.sms >= LARGE_GPU_SMS else 4096
    sizes = f"{edge} {edge} {4 * edge} {4 * edge} {4 * edge} {edge}"
    return f"{inputs} {inputs} R_32F R_32F OP_T OP_N {sizes} 4 {seconds}".split()


def _one_of(choices: Collection[str], name: str, text: str) -> str:
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise ValueError(f"{name} is {text!r}; use one of {', '.join(choices)}")


def _size(name: str, text: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= MAX_SIZE):
        raise ValueError(f"{name} is {text!r}; it must be a whole number from 1 to {MAX_SIZE:,}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"the time span is {text!r}; it must be a number of seconds, 0 or more")
    return seconds


def _types(name_a: str, name_b: str, name_c: str, compute: str) -> tuple[DType, DType, DType]:
    a, b, c = PRECISIONS[name_a], PRECISIONS[name_b], PRECISIONS[name_c]
    if not a.outputs or not (a == b or (a in FP8 and b in FP8)):
        inputs = ", ".join(name for name, dtype in PRECISIONS.items() if dtype.outputs)
        raise ValueError(
            f"A is {name_a} and B is {name_b}; both must be one of {inputs}, "
            "and only R_8B and R_8F can be mixed"
        )
    outputs = [name for name, dtype in PRECISIONS.items() if dtype.name in a.outputs]
    if name_c not in outputs:
        raise ValueError(f"PRECISION_C is {name_c}; {name_a} gives {' or '.join(outputs)}")
    wide = [c if c.is_complex else c.sum_type] + [FP16] * (a == c == FP16)
    computes = [name for name, dtype in PRECISIONS.items() if dtype in wide]
    if compute not in computes:
        raise ValueError(
            f"COMPUTE_PRECISION is {compute}; {name_a} to {name_c} takes {' or '.join(computes)}"
        )
    return a, b, c
