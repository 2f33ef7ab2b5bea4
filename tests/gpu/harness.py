"""What the GPU tests share: random operands, hostile views of them, and a checked `gemm`."""

from typing import NamedTuple

import pytest
import torch

import simplegemm
from simplegemm import configs, selection
from simplegemm.benchmark import cases
from simplegemm.benchmark.check import check, poison
from simplegemm.benchmark.tuning import normalized
from simplegemm.configs import Sm75, Sm80, Sm89, Sm90, gfx
from simplegemm.core import device, dtypes
from simplegemm.core.dtypes import (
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
    DType,
)

DEVICE = "cuda"
FAMILIES = tuple(gfx.BY_TARGET.values()) if torch.version.hip else (Sm90, Sm89, Sm80, Sm75)
OMISSIONS = []  # `--emulate` adds a function that says whether a product is too large for it
POISON_BYTE = 0xFF  # all ones is a NaN in every floating-point type


class Kind(NamedTuple):
    """A kind of product that has kernels of its own."""

    dtype: DType
    precision: str | None = None
    b_dtype: DType | None = None

    def __str__(self):
        return "-".join(str(part) for part in self if part)


KINDS = (
    *map(Kind, (FP16, BF16, E4M3, INT8, FP32, FP64, C64, C128)),
    Kind(E5M2, "fast", E4M3),
    Kind(FP32, "tf32"),
    Kind(FP32, "fp16x3"),
)


def runs_here(family):
    if torch.version.hip or family is Sm90:
        return isinstance(configs.for_device(), family)
    return torch.cuda.get_device_capability() >= family.CAPABILITY


def supports(family, dtype, precision=None, scaled=False, output=None):
    """What the manual promises. Written out, so that a wrong refusal fails instead of skipping."""
    if isinstance(family, gfx.Gfx):
        has_type = dtype not in FP8 or isinstance(family, gfx.Gfx950)  # KINDS has no FNUZ type
        return has_type and precision in (None, "ieee", "fast")
    if dtype in FP8:
        return isinstance(family, Sm89 | Sm90)
    return not (isinstance(family, Sm75) and (dtype == BF16 or precision in ("tf32", "fp16x3")))


def skip_unless_supported(family, dtype, *others):
    if not supports(family, dtype, *others):
        pytest.skip(f"{type(family).__name__} does not offer this kind of {dtype} product")


def candidates(family, kind, m, n, k, layout="kk"):
    """The family's complete configs for a problem, the cost model's favourite first."""
    skip_unless_supported(family, kind.dtype, kind.precision)
    case = cases.Case(m=m, n=n, k=k, layout=layout, **kind._asdict())
    gpu = device.describe(torch.cuda.current_device())
    if torch.version.hip:
        found = family.candidates(case.problem(), gpu)
        return [each for each in found if each.why_not(case.problem(), gpu) is None]
    problem = normalized(case)
    others = selection.survey(problem, gpu, family)[1].configs  # which it would not consider here
    found = dict.fromkeys([*selection.ranked(problem, gpu, family), *others])
    return [each for each in found if each.why_not(problem, gpu) is None]


def fits_in_registers(a, b, c, **options):
    """Wide tiles refuse an epilogue of many terms, and swapped ones some. Other refusals raise."""
    try:
        simplegemm.plan(a, b, c, **options)
    except ValueError as refusal:
        if "this epilogue need" in str(refusal) or "computes C.T" in str(refusal):
            return False
        raise
    return True


def random(*shape, dtype=FP16):
    """`dtype` is a row of `simplegemm.core.dtypes`, or a torch type."""
    return cases.random(shape, dtypes.BY_TORCH.get(dtype, dtype), DEVICE)


def random_scale(*shape, dtype=FP16):
    """For an operand of `dtype`."""
    return cases.random_scale(shape, dtypes.BY_TORCH.get(dtype, dtype), DEVICE)


def matrix(*shape, dtype=FP16, row_major=True):
    if row_major:
        return random(*shape, dtype=dtype)
    return random(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT


def operands(m, n, k, dtype=FP16, layout="kk", batch=(), b_dtype=None):
    """A and B."""
    return (
        matrix(*batch, m, k, dtype=dtype, row_major=layout[0] == "k"),
        matrix(*batch, n, k, dtype=b_dtype or dtype, row_major=layout[1] == "k"),
    )


def embedded(tensor, *, offset=0, pad=0, step=1, row_major=True):
    """A copy inside a larger buffer that is otherwise NaN, so that a stray load shows.

    It starts `offset` elements past an aligned address. Its elements are `step` apart along its
    lines, and each line is followed by `pad` more.
    """
    *batch, lines, length = (tensor if row_major else tensor.mT).shape
    strides = [length * step + pad, step]
    for size in [lines + 1, *batch[:0:-1]][: len(batch)]:
        strides.insert(0, max(size, 1) * strides[0])
    margin = 256
    count = 2 * margin + offset + [*batch, lines][0] * strides[0]
    memory = torch.full((count * tensor.itemsize,), POISON_BYTE, dtype=torch.uint8, device=DEVICE)
    view = memory.view(tensor.dtype).as_strided((*batch, lines, length), strides, margin + offset)
    return (view if row_major else view.mT).copy_(tensor)


def checked_gemm(a, b, c=None, *, config=None, out_dtype=None, **terms):
    """Run `gemm` into a poisoned C, check it against float64, and return it.

    Nothing else in C's buffer may change. Skips the test if the family lacks the type.
    """
    dtype = dtypes.BY_TORCH[a.dtype]
    scaled = terms.get("scale_a") is not None or terms.get("scale_b") is not None
    if c is None:
        default = FP32 if scaled and dtype == INT8 else dtype.default_output
        shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
        c = random(*shape, dtype=out_dtype or default)
    family = config or configs.for_device()
    skip_unless_supported(family, dtype, terms.get("precision"), scaled, dtypes.BY_TORCH[c.dtype])
    if any(omits(c.numel() * a.shape[-1]) for omits in OMISSIONS):
        return None
    if not terms.get("beta"):
        poison(c)
    before = _twin(c)
    assert simplegemm.gemm(a, b, c, config=config, **terms) is c
    try:
        check(c, a, b, old_c=before, **terms)
        assert torch.equal(_bytes(before.copy_(c)), _bytes(c)), "gemm wrote outside C"
    except AssertionError as error:
        error.add_note(str(simplegemm.plan(a, b, c, config=config, **terms)))
        raise
    return c


def _bytes(tensor):
    """All of the buffer that the tensor is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _twin(tensor):
    """The same view of a copy of its buffer."""
    twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    twin.set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return twin.conj() if tensor.is_conj() else twin
