"""The GEMM libraries that the tests build. Each takes about a minute, so tests share them."""

import os
from itertools import cycle, product
from typing import NamedTuple

import pytest
import torch

from simplegemm.configs.gfx import BY_TARGET, INSTANCES
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, BY_NAME, E4M3FNUZ, E5M2FNUZ, FP16, FP32, FP64, INT8, DType


class Variant(NamedTuple):
    target: str
    instance: str
    dtype: DType
    layout: str = "kkn"  # the contiguous dimension of A, B and C
    out_dtype: DType | None = None
    beta: float = 0
    bias: DType | None = None
    activation: str | None = None
    scales: str = ""  # for A, then B: "t" for the tensor, "r" for each row, "-" for none
    b_dtype: DType | None = None

    def __str__(self):
        return "-".join(str(field) for field in self if field)

    @property
    def kind(self):
        return self.target, self.instance, self.dtype, self.b_dtype

    @property
    def group(self):
        """Keeps a library's tests in one process, so that the others do not wait for its build."""
        return pytest.mark.xdist_group(str(self))

    def config(self, split_k=1):
        return BY_TARGET[self.target](instance=self.instance, split_k=split_k)

    def operands(self, m, n, k, batch=()):
        """Views of padded storage, so that no stride is what the shape alone would give."""
        a_major, b_major, c_major = self.layout
        return {
            "a": padded((*batch, m, k), self.dtype, a_major == "m"),
            "b": padded((*batch, n, k), self.b_dtype or self.dtype, b_major == "n"),
            "c": padded(
                (*batch, m, n), self.out_dtype or self.dtype.default_output, c_major == "m"
            ),
            "bias": self.bias and random((n,), self.bias),
            "beta": self.beta,
            "activation": self.activation,
            "scales": tuple(map(scale, self.scales or "--", [(*batch, m, 1), (*batch, n, 1)])),
        }


def scale(kind, shape):
    return None if kind == "-" else torch.rand(shape if kind == "r" else ()) + 0.5


def random(shape, dtype):
    if dtype.rounding:
        return torch.randn(shape, dtype=dtype.torch if dtype.size > 1 else None).to(dtype.torch)
    return torch.randint(-128, 128, shape, dtype=dtype.torch)


def padded(shape, dtype, column_major=False):
    """A random matrix with aligned rows or columns, and NaN (or 99) around it."""
    *batch, rows, columns = shape
    rows, columns = (columns, rows) if column_major else (rows, columns)
    filler = torch.nan if dtype.rounding else 99
    storage = torch.full((*batch, rows + 2, columns // 16 * 16 + 32), filler, dtype=dtype.torch)
    view = storage[..., 1 : rows + 1, :columns].copy_(random((*batch, rows, columns), dtype))
    return view.mT if column_major else view


LARGE = Variant("gfx942", "large", FP16)
MID = Variant("gfx90a", "mid", BF16, "mkm", beta=0.5, bias=BF16, activation="silu")
SKINNY = Variant("gfx90a", "skinny", FP16)
SKINNY_TRANSPOSED = Variant("gfx950", "skinny", BF16, "mnn", beta=-2, bias=FP32, activation="relu")
ANY = Variant("gfx950", "any", FP16, out_dtype=FP32)
ANY_FUSED = Variant("gfx942", "any", BF16, "knn", beta=2, bias=FP32, activation="gelu")
SINGLE = Variant("gfx950", "mid", FP32)
INTEGER = Variant("gfx942", "any", INT8)
DOUBLE = Variant("gfx942", "mid", FP64)
SCALED = Variant("gfx942", "mid", E4M3FNUZ, scales="rr")


def every_instance():
    """Each target, instance and input type. Layouts and epilogues take turns among them."""
    layouts = cycle(["kkn", "knm", "mnn", "mkn", "mnm", "knn", "kkm"])
    activations = cycle(["gelu", None, "gelu_tanh", "relu", "silu"])
    for name, instance, target in product(["fp16", "bf16", "fp32", "int8"], INSTANCES, BY_TARGET):
        dtype, layout, activation = BY_NAME[name], next(layouts), next(activations)
        if dtype == INT8:
            yield Variant(target, instance, dtype, "kk" + layout[2], beta=3 * bool(activation))
        else:
            output = FP32 if activation in ("gelu_tanh", None) else dtype
            epilogue = (0.5, output, activation) if activation else ()
            layout = layout if dtype.size == 2 else "kk" + layout[2]
            yield Variant(target, instance, dtype, layout, output, *epilogue)
    yield from fp64_instances()
    yield from fp8_instances()


def fp64_instances():
    epilogues = cycle([(0, None, None), (3, None, None), (0.5, FP64, "relu"), (0, FP32, None)])
    for instance, target in product(INSTANCES, BY_TARGET):
        yield Variant(target, instance, FP64, "kkn", None, *next(epilogues))


def fp8_instances():
    """Both of a card's encodings. The cards take turns at the two mixed."""
    epilogues = cycle(
        [
            {"scales": "tt"},
            {"scales": "rr", "out_dtype": FP16, "bias": FP16, "layout": "kkm"},
            {"scales": "-r", "out_dtype": FP32, "beta": 0.5},
            {"scales": "rt", "bias": FP32, "activation": "gelu"},
            {"out_dtype": FP32},
        ]
    )
    targets = ["gfx942", "gfx950"]
    for instance, target in product(INSTANCES, targets):
        for dtype in for_target(target).fp8:
            yield Variant(target, instance, dtype, **next(epilogues))
    instances = ["mid", "mid", "skinny", "any"]
    for instance, target, order in zip(instances, cycle(targets), [1, 1, -1, -1]):
        a, b = for_target(target).fp8[::order]
        yield Variant(target, instance, a, b_dtype=b, **next(epilogues))


VARIANTS = [LARGE, MID, ANY_FUSED, SINGLE, SKINNY, ANY, INTEGER, DOUBLE, SCALED]
EVERY_INSTANCE = bool(os.environ.get("SIMPLEGEMM_TEST_EVERY_INSTANCE"))
if EVERY_INSTANCE:
    VARIANTS += [SKINNY_TRANSPOSED]
    VARIANTS += [Variant("gfx942", "mid", E5M2FNUZ, out_dtype=FP32, beta=3)]  # as `stress` runs it
    covered = {variant.kind for variant in VARIANTS}
    VARIANTS += [variant for variant in every_instance() if variant.kind not in covered]
    VARIANTS += [
        DOUBLE._replace(beta=3),
        Variant("gfx90a", "mid", INT8, out_dtype=BF16, bias=FP32, scales="rt"),
    ]


def each_of(variants):
    cases = [pytest.param(variant, id=str(variant), marks=variant.group) for variant in variants]
    return pytest.mark.parametrize("variant", cases)


each_variant = each_of(VARIANTS)
