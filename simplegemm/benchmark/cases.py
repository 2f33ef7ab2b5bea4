"""One benchmark problem: its random operands, our call, and cuBLAS's call."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..configs import Config
from ..core.dtypes import FP8, FP32, INPUTS, INT8, INT32, DType
from ..core.plans import Plan
from ..core.problem import MAX_SIZE, Problem
from ..frontend import api, operands
from . import peers
from .check import Error, check, poison
from .operands import Operands
from .timing import Work

LAYOUTS = ("kk", "kn", "mk", "mn")
INT8_DEVIATION = 74  # of uniform values from -128 to 127


def random(
    shape: tuple[int, ...], dtype: DType, device: str, generator: torch.Generator | None = None
) -> Tensor:
    """Normal values, or for integers any from -128 to 127."""
    drawn = torch.float16 if dtype in FP8 else dtype.torch
    empty = torch.empty(shape, dtype=drawn, device=device)
    if device == "meta":
        return empty.to(dtype.torch)
    if dtype.rounding == 0:
        return empty.random_(-128, 128, generator=generator)
    return empty.normal_(generator=generator).to(dtype.torch)


def in_major(new: partial, shape: tuple[int, ...], dtype: DType, major: str) -> Tensor:
    return new(shape, dtype) if major == "k" else new((*shape[:-2], *shape[:-3:-1]), dtype).mT


def random_scale(
    shape: tuple[int, ...], dtype: DType, device: str, generator: torch.Generator | None = None
) -> Tensor:
    """Scales that leave the values of a `random` operand near 1."""
    middle = 1 / INT8_DEVIATION if dtype == INT8 else 1
    empty = torch.empty(shape, dtype=torch.float32, device=device)
    if device == "meta":
        return empty
    return empty.uniform_(middle / 2, 3 * middle / 2, generator=generator)


@dataclass(frozen=True)
class Case:
    dtype: DType
    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "kk"
    out_dtype: DType | None = None
    beta: complex = 0.0
    bias: bool = False
    activation: str | None = None
    config: Config | None = None
    group: str = ""  # the class that it is averaged in
    scales: str | None = None  # one of SCALES
    precision: str | None = None
    b_dtype: DType | None = None  # where B has the other fp8 type
    alpha: complex = 1.0

    SCALES: ClassVar[tuple[str, ...]] = ("tensor", "row")

    def __post_init__(self) -> None:
        for name, size in (("M", self.m), ("N", self.n), ("K", self.k), ("batch", self.batch)):
            if not 1 <= size <= MAX_SIZE:
                raise ValueError(f"{name} is {size}; it must be from 1 to {MAX_SIZE:,}")
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout is {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        if self.scales not in (None, *self.SCALES):
            raise ValueError(f"scales is {self.scales!r}; use one of tensor, row, block")
        if not self.alpha:
            raise ValueError("alpha is 0, which leaves no product to time")
        if not self.dtype.outputs:
            raise TypeError(f"A and B cannot be {self.dtype}; use one of {INPUTS}")
        if self.bytes >= 2**62:
            raise ValueError(
                f"the operands need {self.bytes / 2**30:,.0f} GiB, more than any memory"
            )
        self.problem()  # refuses what gemm would refuse
        operands.check_coefficients(self.output, self.alpha, self.beta)

    @property
    def output(self) -> DType:
        return self.out_dtype or self._default_output

    @property
    def _default_output(self) -> DType:
        default = self.dtype.default_output
        return FP32 if self.scales and default == INT32 else default

    @property
    def flops(self) -> int:
        """Real operations: a complex product takes four times as many."""
        return (8 if self.dtype.is_complex else 2) * self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        """The size of A, B and C."""
        inputs = (self.m + self.n) * self.k * self.dtype.size
        return self.batch * (inputs + self.m * self.n * self.output.size)

    @property
    def traffic(self) -> int:
        """The bytes that cross the memory bus if each element does so once."""
        return self.bytes + bool(self.beta) * self.batch * self.m * self.n * self.output.size

    def __str__(self) -> str:
        sizes = (self.batch,) * (self.batch > 1) + (self.m, self.n, self.k)
        types = ",".join(each.name for each in (self.dtype, self.b_dtype) if each)
        words: list = ["x".join(map(str, sizes)), types, self.layout]
        words += [f"to {self.output}"] * (self.output != self._default_output)
        words += [f"{self.scales} scales"] * bool(self.scales) + ["bias"] * self.bias
        words += [f"alpha={self.alpha:g}"] * (self.alpha != 1)
        words += [f"beta={self.beta:g}"] * bool(self.beta)
        words += [self.activation, *self._more_words(), self.precision, self.config]
        return " ".join(str(word) for word in words if word)

    def _more_words(self) -> list[str]:
        return []

    def operands(self, device: str = "cuda") -> Operands:
        """Random data, the same for every run."""
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
        batch = (self.batch,) * (self.batch > 1)
        new = partial(random, device=device, generator=generator)

        def scale(rows: int) -> Tensor | None:
            shape = (*batch, rows, 1) if self.scales == "row" else ()
            return random_scale(shape, self.dtype, device, generator) if self.scales else None

        return Operands(
            in_major(new, (*batch, self.m, self.k), self.dtype, self.layout[0]),
            in_major(new, (*batch, self.n, self.k), self.b_dtype or self.dtype, self.layout[1]),
            new((*batch, self.m, self.n), self.output),
            new((self.n,), self.output) if self.bias else None,
            scale(self.m),
            scale(self.n),
        )

    def problem(self) -> Problem:
        return operands.describe(
            *self.operands("meta"),
            reads_c=bool(self.beta),
            activation=self.activation,
            precision=self.precision,
        )

    def plan(self) -> Plan:
        return api.make_plan(self.problem(), torch.cuda.current_device(), self.config)

    def with_config(self, config: Config) -> "Case":
        return replace(self, config=config)

    def ours(self, data: Operands) -> Work:
        return partial(api.gemm, data.a, data.b, data.c, config=self.config, **self._terms(data))

    def peer(self, data: Operands) -> Work:
        """The same result from the vendor's BLAS, in a single call where PyTorch has one."""
        return peers.work(data, self.alpha, self.beta, self.activation, self.precision)

    def verify(self, data: Operands, work: Work | None = None) -> Error:
        """Run once into a poisoned C, and compare with float64."""
        old_c = data.c.clone() if self.beta else None
        if not self.beta:
            poison(data.c)
        (work or self.ours(data))()
        return check(data.c, data.a, data.b, old_c=old_c, **self._terms(data))

    def _terms(self, data: Operands) -> dict[str, Any]:
        return {
            "alpha": self.alpha,
            "beta": self.beta,
            "bias": data.bias,
            "activation": self.activation,
            "scale_a": data.scale_a,
            "scale_b": data.scale_b,
            "precision": self.precision,
        }
