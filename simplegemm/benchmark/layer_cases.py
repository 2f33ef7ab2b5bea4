"""Cases that go beyond BLAS, as layers do: gates, residuals, groups and quantized weights."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from ..core.dtypes import BF16, FP8, FP16, FP32, DType
from ..core.packing import FORMAT_BITS
from ..core.problem import Problem, ceil_div
from ..core.roles import ARRAYS
from ..frontend import api, fused, packed
from ..frontend.arrays import as_tensors
from ..frontend.operands import Options
from ..quantized import quantize
from . import layer_check, layer_peers
from .cases import Case, in_major, random, random_scale
from .check import Error, poison
from .layer_check import BLOCK
from .layer_operands import LayerOperands
from .timing import Work

EPILOGUES = ("residual",)
ROUTING_SIGMA = 0.5  # of the log-normal weights with which rows are drawn to groups
MAX_GROUPS = 2**16


@dataclass(frozen=True)
class LayerCase(Case):
    gate: bool = False
    epilogue: str | None = None  # one of EPILOGUES
    groups: int = 0  # of rows
    k_groups: int = 0  # along K, as in the gradient of the experts' weights
    weights: str | None = None  # a format of `quantize`
    group_size: int | None = None  # of its scales, if not the format's usual one
    zero_point: bool = False
    scale_dtype: DType | None = None  # if not A's, as in a checkpoint that was made for another

    SCALES = (*Case.SCALES, "block")

    def __post_init__(self) -> None:
        if self.batch > 1 or self.beta or self.alpha != 1:
            raise ValueError(f"{self} takes no batch, alpha or beta")
        if self.epilogue not in (None, *EPILOGUES):
            raise ValueError(f"epilogue is {self.epilogue!r}; use {' or '.join(EPILOGUES)}")
        if max(self.groups, self.k_groups) > MAX_GROUPS or (self.groups and self.k_groups):
            raise ValueError(f"give one of groups and k_groups, up to {MAX_GROUPS:,}")
        if self.weights not in (None, *FORMAT_BITS):
            raise ValueError(f"weights is {self.weights!r}; use one of {', '.join(FORMAT_BITS)}")
        for name in ("group_size", "zero_point", "scale_dtype"):
            if getattr(self, name) and not self.weights:
                raise ValueError(f"{name} is for quantized weights; add weights=int4, say")
        if self.scale_dtype not in (None, FP16, BF16, FP32):
            raise ValueError(f"scale_dtype is {self.scale_dtype}; use fp16, bf16 or fp32")
        if self.weights and (self.dtype.size != 2 or self.scales or self.layout[1] != "k"):
            raise ValueError("quantized weights take fp16 or bf16, no scales, and a b_major of k")
        if self.scales == "block" and self.dtype not in FP8:
            raise ValueError(f"scales=block is for fp8, not {self.dtype}")
        if self.scales == "block" and self.gate and self.n % BLOCK:
            raise ValueError(f"with a gate and scales=block, N must be a multiple of {BLOCK}")
        if self.k_groups and self.scales:
            raise ValueError("k_groups takes no scales")
        super().__post_init__()

    @property
    def flops(self) -> int:
        return super().flops * (1 + self.gate)

    @property
    def bytes(self) -> int:
        return self._bytes_with(self.groups or 1)

    @property
    def traffic(self) -> int:
        """An empty group's weights are not read."""
        return self._bytes_with(sum(map(bool, self.group_sizes)) if self.groups else 1)

    def _bytes_with(self, matrices: int) -> int:
        """Without the scales, which are at most a few hundredths."""
        bits = FORMAT_BITS[self.weights] if self.weights else self.dtype.bits
        weights = matrices * (1 + self.gate) * self.n * self.k * bits // 8
        results = (self.k_groups or 1) * self.m * self.n * self.output.size
        return self.m * self.k * self.dtype.size + weights + results * (1 + bool(self.epilogue))

    @property
    def group_sizes(self) -> list[int]:
        """Uneven, as a router's are, and the same for every run."""
        generator = np.random.default_rng(0)
        odds = generator.lognormal(0, ROUTING_SIGMA, self.groups or self.k_groups)
        return generator.multinomial(self.m if self.groups else self.k, odds / odds.sum()).tolist()

    @property
    def options(self) -> dict[str, Any]:
        """Those that a plain case lacks, as JSON takes them."""
        given = {name: getattr(self, name) for name in OWN_FIELDS}
        return given | {"scale_dtype": self.scale_dtype and self.scale_dtype.name}

    def _more_words(self) -> list[str]:
        given = self.options.items()
        return [name if value is True else f"{name}={value}" for name, value in given if value]

    def operands(self, device: str = "cuda") -> Any:
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
        new = partial(random, device=device, generator=generator)
        new_scale = partial(random_scale, dtype=self.dtype, device=device, generator=generator)
        experts, rows = (self.groups,) * bool(self.groups), self.n * (1 + self.gate)
        a = in_major(new, (self.m, self.k), self.dtype, self.layout[0])
        weights = in_major(
            new, (*experts, rows, self.k), self.b_dtype or self.dtype, self.layout[1]
        )
        if self.dtype.size > 1:  # as in a model, and so that a gated product fits fp16
            weights.mul_(self.k**-0.5)
        form: dict = {"group_size": self.group_size} if self.group_size else {}
        form["zero_point"], of_scales = self.zero_point, (self.scale_dtype or self.dtype).torch
        halves = weights.chunk(1 + self.gate, -2)[::-1] if self.weights else ()
        quantized = tuple(quantize(x.to(of_scales), str(self.weights), **form) for x in halves)
        if device != "meta":
            for half, each in zip(halves, quantized, strict=True):
                half.copy_(each.dequantize(half.dtype))

        scales: tuple = (None, None)
        if self.scales == "block":  # with the strides that cuBLAS needs
            steps = ceil_div(self.k, BLOCK)
            scales = (
                new_scale((steps, self.m)).mT,
                new_scale((*experts, ceil_div(rows, BLOCK), steps)),
            )
        elif self.scales:
            shapes = ((self.m, 1), (*experts, rows, 1)) if self.scales == "row" else ((), ())
            scales = tuple(map(new_scale, shapes))
        shape = (*(self.k_groups,) * bool(self.k_groups), self.m, self.n)
        terms = (new(shape, self.output), new((self.n,), self.output)) if self.epilogue else ()
        ends = np.cumsum(self.group_sizes) if self.groups or self.k_groups else None
        return LayerOperands(
            a,
            weights,
            new(shape, self.output),
            new((self.n,), self.output) if self.bias else None,
            scale_a=scales[0],
            weight_scales=scales[1],
            is_gated=self.gate,
            quantized=quantized,
            epilogue_args=terms,
            ends=None if ends is None else torch.tensor(ends, dtype=torch.int32, device=device),
        )

    def problem(self) -> Problem:
        return _problem_of(self if self.config is None else replace(self, config=None))

    def ours(self, data: Any) -> Work:
        terms: dict = {"activation": self.activation, "precision": self.precision}
        return partial(api.gemm, **data.arguments(), config=self.config, **terms)

    def peer(self, data: Any) -> Work:
        return layer_peers.work(data, self.activation, self.precision)

    def verify(self, data: Any, work: Work | None = None) -> Error:
        poison(data.c)
        (work or self.ours(data))()
        return layer_check.check_layer(data, self.scales, self.activation, self.precision)


OWN_FIELDS = tuple(field.name for field in fields(LayerCase)[len(fields(Case)) :])


def make_case(**given: Any) -> Case:
    """A `LayerCase` only if a plain one would not do."""
    if given.get("scales") == "block" or any(given.get(name) for name in OWN_FIELDS):
        return LayerCase(**given)
    return Case(**{name: value for name, value in given.items() if name not in OWN_FIELDS})


@lru_cache(maxsize=256)
def _problem_of(case: LayerCase) -> Problem:
    given = case.operands("meta").arguments()
    arrays = tuple(map(given.get, ARRAYS[: ARRAYS.index("groups") + 1]))
    function = given["epilogue"], given["epilogue_args"]
    arrays, _, activation, program, weight = api._fuse(arrays, case.activation, *function)
    options = Options(
        activation=activation, precision=case.precision, program=program, weight=weight
    )
    return (packed if weight else fused).describe(as_tensors(*arrays), options)
