"""Grouped products on every kind of kernel, against float64."""

import pytest
import torch
from fused_cases import check_groups, normal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import simplegemm
from simplegemm.configs import Sm90
from simplegemm.selection import grouping

from .harness import runs_here, skip_unless_supported
from .test_fused import HOPPER, REAL_KINDS, among_poison, keeps_both, on_gpu, residual

M, N, K = 330, 136, 72
ENDS = [0, 1, 20, 20, 290, 323]
SWAPPED = {
    "swapped": Sm90((144, 128, 64), schedule="cooperative", cluster=(1, 2)),
    "narrowing": Sm90((192, 128, 64), schedule="pingpong", cluster=(1, 2)),
    "swapped-small": Sm90((16, 64, 128), schedule="pingpong", cluster=(2, 1)),
}
UNSWAPPED = [name for name in HOPPER if name != "stream-k"]


def hopper(name, **changes):
    if not runs_here(Sm90):
        pytest.skip("needs a Hopper GPU")
    return Sm90(**(HOPPER | SWAPPED)[name].fixed | changes)


def experts(**options):
    return normal(len(ENDS), N, K, scale=K**-0.5, **options)


@pytest.mark.parametrize("name", [*UNSWAPPED, *SWAPPED])
def test_groups_of_rows_on_each_hopper_kernel(name):
    terms = {"bias": normal(len(ENDS), N), "config": hopper(name)}
    check_groups(among_poison, normal(M, K), experts(major="n"), ENDS, **terms)


@pytest.mark.parametrize("name", UNSWAPPED)
def test_gated_groups_on_each_hopper_kernel(name):
    fused = {"gate": experts(), "epilogue": keeps_both, "epilogue_args": (normal(M, 1),)}
    check_groups(among_poison, normal(M, K), experts(), ENDS, config=hopper(name), **fused)


@pytest.mark.parametrize("name", [*UNSWAPPED, *SWAPPED])
def test_groups_along_k_on_each_hopper_kernel(name):
    a, b = normal(N, M, major="m"), normal(200, M, major="n")
    a[:, ENDS[-1] :] = b[:, ENDS[-1] :] = torch.nan
    check_groups(among_poison, a, b, ENDS, config=hopper(name, split_k=1))


@pytest.mark.parametrize("kind", REAL_KINDS, ids=str)
def test_groups_in_every_type(family, kind):
    skip_unless_supported(family, kind.dtype, kind.precision)
    dtype, terms = kind.dtype.torch, {"precision": kind.precision, "config": family}
    scales = {"scale_a": torch.rand(M, 1), "scale_b": torch.rand(len(ENDS), N, 1)}
    scales = scales | {"out_dtype": torch.float16} if kind.dtype.size == 1 else {}
    a = normal(M, K, dtype=dtype)
    check_groups(among_poison, a, experts(dtype=dtype), ENDS, beta=0.5, **terms, **scales)
    if kind.dtype.size > 1 and kind.precision != "fp16x3":
        check_groups(among_poison, a.mT, normal(40, M, dtype=dtype), ENDS, **terms)


def test_odd_sizes_with_a_residual(family):
    a, b = normal(M, 45, dtype=torch.float16, major="m"), normal(6, 67, 45, dtype=torch.float16)
    fused = {"epilogue": residual, "epilogue_args": (normal(M, 67, dtype=torch.float16), 0.5)}
    check_groups(on_gpu, a, b, ENDS, config=family, **fused)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(-9, M + 9) | st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=70))
def test_any_ends_stay_inside_the_matrices(family, ends):
    a, b = normal(M, 16, dtype=torch.float16), normal(len(ends), 24, 16, dtype=torch.float16)
    for each in (ends, sorted(end % (M + 1) for end in ends)):
        check_groups(among_poison, a, b, each, config=family)
        check_groups(among_poison, a.mT, a.flip(0).mT, each, config=family)


def test_a_group_of_many_tiles_is_walked_in_stripes(family):
    a, b = normal(2500, 16, dtype=torch.float16), normal(2, 136, 16, dtype=torch.float16)
    check_groups(on_gpu, a, b, [7, 2490], config=type(family)(tile=(64, 64, 64)))


@pytest.mark.parametrize("name", ["cooperative", "narrowing"])
@pytest.mark.parametrize("halves_the_tail", [False, True])
def test_workers_draw_uneven_tiles(name, halves_the_tail, monkeypatch):
    monkeypatch.setattr(grouping, "LONG_TILE", 0 if halves_the_tail else grouping.LONG_TILE)
    ends, n = [-5, 300, 20, 310, *range(320, 670, 10), 2**30], 1032 + 8 * halves_the_tail
    a, b = normal(900, 264), normal(len(ends), n, 264, scale=264**-0.5, major="n")
    terms = {"bias": normal(len(ends), n), "config": hopper(name, cluster=(1, 1))}
    groups = torch.tensor(ends, dtype=torch.int32).cuda()
    (launch,) = simplegemm.plan(a.cuda(), b.cuda(), groups=groups, config=terms["config"]).steps
    schedule = launch.arguments.schedule
    assert schedule.is_dynamic and bool(schedule.shared_steps) == halves_the_tail
    check_groups(among_poison, a, b, ends, **terms)


def test_a_graph_replays_after_the_routing_changes():
    a, b = normal(M, K).cuda(), experts().cuda()
    ends = torch.tensor([*ENDS[:-1], M], dtype=torch.int32).cuda()
    simplegemm.gemm(a, b, groups=ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = simplegemm.gemm(a, b, groups=ends)
    ends.copy_(torch.tensor([100, 100, 101, 250, 251, M]))
    graph.replay()
    assert torch.equal(result, simplegemm.gemm(a, b, groups=ends))
