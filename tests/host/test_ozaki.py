"""The arithmetic behind precision="ozaki", and its plans."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import simplegemm
from simplegemm import nvidia
from simplegemm.benchmark import exact
from simplegemm.benchmark.cases import Case
from simplegemm.configs import Sm90
from simplegemm.core import ozaki
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import C128, FP32, FP64
from simplegemm.kernels.ozaki.interface import GuardedSpec, ModularSpec
from simplegemm.selection.ozaki import blocks_of, workspace_limit
from simplegemm.torch_ops.routing import policy
from simplegemm.torch_ops.routing.operators import Terms
from simplegemm.torch_ops.routing.precisions import by_type, settled
from simplegemm.torch_ops.routing.router import Router

GIB = 2**30
sizes = st.integers(0, 16).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


def plan(m, n, k, target="sm_90a", config=None, dtype=FP64, invariant=False, **terms):
    problem = Case(dtype, m, n, k, precision="ozaki", **terms).problem()
    problem = problem._replace(batch_invariant=invariant)
    return nvidia.make_plan(problem, for_target(target), config)


def count(made, kind):
    return sum(isinstance(step.spec, kind) for step in made.steps)


@given(st.integers(-ozaki.PRODUCT // 2, ozaki.PRODUCT // 2))
def test_the_inverses_rebuild_a_number_from_its_residues(x):
    pairs = zip(ozaki.MODULI, ozaki.INVERSES, strict=True)
    total = sum(x * inverse % each * (ozaki.PRODUCT // each) for each, inverse in pairs)
    assert (total - x) % ozaki.PRODUCT == 0


@given(st.lists(st.tuples(*[st.floats(0, 1).map(lambda x: x**4)] * 2), min_size=1, max_size=12))
@example([(1, 0), (0, 1)])
@example([(1, 0.025), (0.025, 1)])
def test_narrow_spreads_bound_the_magnitudes_product_in_any_order(pairs):
    rows = np.array(pairs).T + 1e-100
    rows /= np.sqrt((rows**2).mean(1, keepdims=True))
    spreads = np.clip(-np.log2(rows), 0, ozaki.MAX_BITS_BELOW).mean(1)
    least = (np.sort(rows[0]) * np.sort(rows[1])[::-1]).mean()  # large entries against small ones
    assert spreads.sum() > ozaki.MAX_SPREAD or least >= 2**-ozaki.MAX_SPREAD


def test_the_exact_reference_agrees_with_fractions():
    a, b = torch.randn(2, 3, 37, dtype=torch.float64, generator=torch.manual_seed(0)) ** 5
    c = a @ b.T
    for (i, j), error in np.ndenumerate(exact.error(c, a, b).numpy()):
        terms = [
            Fraction(x) * Fraction(y) for x, y in zip(a[i].tolist(), b[j].tolist(), strict=True)
        ]
        wanted = Fraction(c[i, j].item()) - sum(terms)
        assert abs(Fraction(error) - wanted) <= 2**-98 * sum(map(abs, terms))


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize("dtype", [FP64, C128], ids=str)
def test_only_a_large_product_is_emulated(target, dtype):
    large, small = (
        plan(4096, 4096, 4096, target, dtype=dtype),
        plan(64, 64, 64, target, dtype=dtype),
    )
    assert count(large, ModularSpec) == count(large, GuardedSpec) >= 1
    assert "too small to gain" in str(small) and "too small" not in str(large)
    native = nvidia.make_plan(Case(dtype, 64, 64, 64).problem(), for_target(target), None)
    assert small.steps == native.steps


def test_a_product_that_fits_takes_one_int8_launch():
    assert len(plan(4096, 4096, 4096).steps) == 5


def test_the_plan_says_why_it_cannot_emulate():
    assert "rows beside it" in str(plan(4096, 4096, 4096, invariant=True))
    assert "needs the whole sum" in str(plan(4096, 4096, 2**16, activation="relu"))


def test_refusals_name_their_cause():
    with pytest.raises(ValueError, match="float32 operands take"):
        plan(64, 64, 64, dtype=FP32)
    with pytest.raises(ValueError, match="no cluster_k"):
        plan(64, 64, 64, config=Sm90(tile=(64, 64, 128), schedule="cluster_k"))


def test_enable_reads_a_precision_for_each_type():
    asked = {torch.float64: "ozaki", torch.float32: "fp16x3", torch.complex64: None}
    router = Router(False, by_type(asked))
    types = (torch.float64, torch.complex128, torch.float32, torch.complex64, torch.bfloat16)
    names = [router.precision_for(dtype, Terms()) for dtype in types]
    assert names == ["ozaki", "ozaki", "fp16x3", None, None]
    assert by_type("ozaki") == by_type({torch.float64: "ozaki"})
    with pytest.raises(ValueError, match="float32] is 'ozaki'; that type takes"):
        simplegemm.enable(precision={torch.float32: "ozaki"})
    with pytest.raises(TypeError, match="the key 'fp64'"):
        simplegemm.enable(precision={"fp64": "ozaki"})


@pytest.mark.parametrize("dtype", [FP64, C128], ids=str)
def test_enable_takes_what_it_can_emulate_even_on_an_unmeasured_gpu(dtype):
    def is_ours(size, target):
        problem = Case(dtype, size, size, size, precision="ozaki").problem()
        return policy.why_not(settled(problem, for_target(target)), for_target(target)) is None

    assert is_ours(4096, "sm_89") and not is_ours(64, "sm_89") and not is_ours(4096, "gfx942")


@settings(max_examples=25)
@given(sizes, sizes, sizes, st.integers(1, 3), st.sampled_from(["kk", "kn", "mk", "mn"]))
@example(16384, 16384, 16384, 1, "kn")
@example(1, 2**15 + 1, 2**15 - 1, 1, "mk")
def test_blocks_cover_the_product_within_the_stated_workspace(m, n, k, batch, layout):
    made = plan(m, n, k, config=Sm90(tile=(128, 256, 128)), batch=batch, layout=layout)
    operands = 8 * batch * (m * k + n * k + m * n)
    assert made.workspace_bytes <= min(max(operands, GIB), 6 * GIB) == workspace_limit(made.problem)
    blocks = [block for each in blocks_of(made.problem) for block in each]
    assert sum(math.prod((*x.batch, x.m, x.n, x.k)) for x in blocks) == batch * m * n * k
    assert max(block.k for block in blocks) <= ozaki.MAX_K
