"""Gates and epilogues on every kind of kernel, against float64."""

import pytest
import torch
from fused_cases import ACTIVATIONS, check, normal, random_expression
from torch.nn import functional as F

import simplegemm
from simplegemm.configs import Sm90
from simplegemm.core.program import BINARY, UNARY
from simplegemm.jit import kernels

from .harness import KINDS, embedded, runs_here, skip_unless_supported

M, N, K = 150, 200, 136
E4M3 = torch.float8_e4m3fn
REAL_KINDS = [kind for kind in KINDS if not (kind.dtype.is_complex or kind.b_dtype)]
HOPPER = {
    "cooperative": Sm90((128, 256, 64), schedule="cooperative", cluster=(2, 1), stream_k=False),
    "two-blocks": Sm90((256, 128, 64), schedule="cooperative", cluster=(1, 2), stream_k=False),
    "stream-k": Sm90((128, 128, 64), schedule="cooperative", cluster=(1, 1), stream_k=True),
    "pingpong": Sm90((128, 96, 64), schedule="pingpong", cluster=(1, 1), stream_k=False),
    "deep": Sm90((64, 64, 128), schedule="pingpong", cluster=(1, 1), stream_k=False),
    "decode": Sm90((16, 64, 128), schedule="cluster_k", split_k=2, unaligned_loads=False),
    "narrow": Sm90((64, 32, 128), schedule="cluster_k", split_k=1),
}


def on_gpu(tensor):
    return tensor.cuda()


def among_poison(tensor):
    """So that a load past an edge shows. Rows stay aligned if they were."""
    if tensor.ndim < 2 or tensor.dtype == torch.bool:
        return tensor.cuda()
    return embedded(tensor.cuda(), pad=16, row_major=tensor.stride(-1) == 1)


@pytest.fixture(params=HOPPER)
def hopper(request):
    if not runs_here(Sm90):
        pytest.skip("needs a Hopper GPU")
    return HOPPER[request.param]


def weights(n=N, k=K, batch=(), **options):
    return [normal(*batch, n, k, scale=k**-0.5, **options) for _ in range(2)]


def keeps_both(up, weight, *, gate):
    return F.silu(gate) * up * weight, up, gate


def residual(x, r, g):
    return r + g * x


@pytest.mark.parametrize("major", "kn")
def test_a_gate_on_each_hopper_kernel(hopper, major):
    up, gate = weights(major=major)
    terms = {"bias": normal(N), "gate_bias": normal(N), "activation": "silu", "config": hopper}
    check(among_poison, normal(M, K), up, gate=gate, **terms)


def test_several_results_on_each_hopper_kernel(hopper):
    (up, gate), fused = weights(), {"epilogue": keeps_both, "epilogue_args": (normal(M, 1),)}
    check(among_poison, normal(M, K), up, gate=gate, config=hopper, **fused)


def test_a_second_result_that_is_wider_than_the_first(hopper):
    check(
        among_poison, normal(M, K), weights()[0], epilogue=lambda x: (x, x.float()), config=hopper
    )


def test_a_residual_on_each_hopper_kernel(hopper):
    fused = {"epilogue": residual, "epilogue_args": (normal(M, N), normal(N))}
    check(among_poison, normal(M, K), weights()[0], config=hopper, **fused)


@pytest.mark.parametrize(
    "config",
    [
        Sm90((144, 128, 64), schedule="cooperative"),
        Sm90((128, 128, 64), schedule="pingpong", cluster=(1, 1, 2)),
        Sm90((64, 64, 64), schedule="pingpong", split_k=2, stream_k=False),
    ],
    ids=str,
)
def test_an_epilogue_after_a_swap_or_a_split(config):
    if not runs_here(Sm90):
        pytest.skip("needs a Hopper GPU")
    fused = {"epilogue": residual, "epilogue_args": (normal(M, 1), normal(N))}
    check(on_gpu, normal(M, K), weights()[0], config=config, **fused)


@pytest.mark.parametrize("major", "kn")
@pytest.mark.parametrize("kind", REAL_KINDS, ids=str)
def test_a_gate_and_an_epilogue_in_every_type(family, kind, major):
    skip_unless_supported(family, kind.dtype, kind.precision)
    dtype, n = kind.dtype.torch, 72
    up, gate = weights(n, 80, (2,), dtype=dtype, major=major)
    terms = {"precision": kind.precision, "activation": "gelu", "config": family}
    if kind.dtype.size == 1:
        terms |= {"scale_a": torch.rand(70, 1), "scale_b": torch.rand(n, 1) / 8}
        terms |= {"scale_gate": torch.rand(2, n, 1) / 8}
    fused = {"epilogue": residual, "epilogue_args": (normal(2, 70, n, dtype=torch.float16), 0.5)}
    check(among_poison, normal(70, 80, dtype=dtype), up, gate=gate, **terms, **fused)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gate_takes_every_activation_and_the_halves_of_one_weight(activation):
    both = normal(2 * N, K, scale=K**-0.5).cuda()
    a, (gate, up) = normal(9, K).cuda(), both.chunk(2)
    plan = simplegemm.plan(a, up, gate=gate, activation=activation)
    assert len(plan.steps) == 1 and plan.workspace_bytes <= 8
    check(on_gpu, a.cpu(), up.cpu(), gate=gate.cpu(), activation=activation)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (130, 67, 45), (3, 259, 513), (5, 6, 0)])
def test_odd_sizes_and_strides(family, m, n, k):
    a, up = (normal(rows, k, dtype=torch.float16) for rows in (m, n))
    gate, mask = normal(n, k, dtype=torch.float16, major="n"), torch.rand(m, n) < 0.5
    c = torch.full((n, m), torch.nan, dtype=torch.float16).mT
    fused = {
        "epilogue": lambda x, r, keep: (torch.where(keep, x + r, 0), x.float()),
        "epilogue_args": (normal(m, n, dtype=torch.float32, major="m"), mask),
    }
    check(on_gpu, a, up, C=c, gate=gate, alpha=0.25, config=family, **fused)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_random_expressions(dtype, seed):
    arguments = (normal(M, N, dtype=dtype), normal(N, dtype=torch.float32), normal(M, 1), 0.75)
    fused = {"epilogue": random_expression(seed, 4, steps=10), "epilogue_args": arguments}
    c = normal(M, N, dtype=torch.float32 if dtype == torch.float16 else dtype)
    check(on_gpu, normal(M, K, dtype=dtype), weights(dtype=dtype)[0], C=c, beta=0.5, **fused)


OPERATIONS = [
    *(lambda x, _, name=name: getattr(torch, name)(x) for name in UNARY),
    *(getattr(torch, name) for name in BINARY),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_operation_matches_float64_on_special_values_too(family, dtype):
    special = [0, -0.0, 0.5, -1, 1, 1.5, 2.5, -3, 1e-30, 70, -70, torch.inf, -torch.inf, torch.nan]
    x = torch.cat([torch.tensor(special), 3 * torch.randn(50)]).to(dtype)[:, None]
    a = torch.zeros(64, 8, dtype=torch.float16 if dtype == torch.float32 else dtype).cuda()

    def any_of_them(result, x, y, chosen):
        for place, function in enumerate(OPERATIONS):
            result = torch.where(chosen == place, function(x, y), result)
        return result

    for place, function in enumerate(OPERATIONS):
        fused = {"epilogue": any_of_them, "epilogue_args": (x.cuda(), x.mT.cuda(), place)}
        result = simplegemm.gemm(a, a, out_dtype=dtype, config=family, **fused).cpu()
        exact = function(x.double(), x.mT.double()).to(dtype).expand(64, 64)
        # A sigmoid's error grows with its argument, which is rounded before the exponential.
        limits = {"rtol": 64 * torch.finfo(dtype).eps, "atol": torch.finfo(dtype).smallest_normal}
        name = (*UNARY, *BINARY)[place]
        torch.testing.assert_close(
            result, exact, equal_nan=True, msg=lambda text, x=name: f"{x}: {text}", **limits
        )


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.int8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [5, M])
def test_a_cast_rounds_and_saturates_as_the_reference_does(family, dtype, rows):
    x = torch.randn(rows, 208) * 2.0 ** torch.randint(-18, 18, (rows, 208))
    x[0, :3] = torch.tensor([torch.inf, -torch.inf, 0 if dtype == torch.int8 else torch.nan])
    a, b = (torch.zeros(size, 64, dtype=torch.float16).cuda() for size in x.shape)

    def both(_, x):
        return x.to(dtype), (x.to(dtype).float() + 1).float()

    narrow, wide = simplegemm.gemm(a, b, epilogue=both, epilogue_args=(x.cuda(),), config=family)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    expected = (x.clamp(limits.min, limits.max) if dtype.itemsize == 1 else x).to(dtype).float()
    assert narrow.dtype == dtype
    for result, added in ((narrow, 0), (wide, 1)):
        torch.testing.assert_close(
            result.cpu().float(), expected + added, rtol=0, atol=0, equal_nan=True
        )


def test_new_values_and_a_twin_function_compile_nothing():
    a, b, r = normal(M, K), weights()[0], normal(M, N)
    check(on_gpu, a, b, epilogue=residual, epilogue_args=(r, 2.0))
    loaded = len(kernels._loaded)
    check(on_gpu, a, b, epilogue=lambda y, s, h: s + h * y, epilogue_args=(-r, 3))
    assert len(kernels._loaded) == loaded


def test_a_graph_replays_with_new_arrays():
    a, (up, gate), r = normal(M, K), weights(), normal(M, N)
    given = [each.cuda() for each in (a, up, gate, r)]

    def run():
        a, up, gate, r = given
        return simplegemm.gemm(a, up, gate=gate, epilogue=residual, epilogue_args=(r, 2.0))

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    given[0].neg_(), given[3].neg_()
    graph.replay()
    assert torch.equal(result, run())
