"""Quantized weights with 16-bit activations."""

from dataclasses import replace

import pytest
import torch
from fused_cases import check, check_groups, normal

from simplegemm import Quantized, gemm, plan
from simplegemm.configs import Sm75, Sm80, WeightOnly
from simplegemm.configs.weight_only import HOPPER_TILINGS, TILINGS
from simplegemm.nvidia.lowerings import dequantize

from .harness import DEVICE, OMISSIONS, embedded, random, random_scale
from .quantized_harness import checked_product, skip_unless_it_runs, weight

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
# Format, group size, zero points, the type that was quantized, and A's type.
KINDS = [
    ("int4", 128, False, BF16, BF16),
    ("int4", 32, True, FP16, FP16),
    ("int4", 64, True, FP16, BF16),
    ("int4", None, True, BF16, BF16),
    ("int4", 128, False, FP32, FP16),
    ("int8", None, False, BF16, BF16),
    ("int8", 64, True, FP16, FP16),
    ("fp8", None, False, FP16, FP16),
    ("fp8", 32, False, BF16, BF16),
    ("mxfp4", 32, False, BF16, BF16),
    ("mxfp4", 32, False, FP16, FP16),
]
DEQUANTIZING = Sm80(tile=(64, 64, 64))
ROUTES = [WeightOnly(tma=True), WeightOnly(tma=False), DEQUANTIZING]
nvidia_only = pytest.mark.skipif(bool(torch.version.hip), reason="AMD GPUs dequantize in PyTorch")


@pytest.fixture(params=ROUTES, ids=str)
def route(request):
    skip_unless_it_runs(WeightOnly(tma=getattr(request.param, "tma", None)))
    return request.param


def of_kind(kind, *shape):
    format, group_size, zero_point, dtype, _ = kind
    return weight(*shape, format=format, group_size=group_size, zero_point=zero_point, dtype=dtype)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_format(kind, route):
    checked_product(random(13, 712, dtype=kind[-1]), of_kind(kind, 150, 712), config=route)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_code_is_widened_to_the_bits_of_dequantize(format, dtype, route):
    codes = torch.randint(16 if format[-1] == "4" else 256, (128, 128), dtype=torch.uint8)
    scales, zeros = (torch.rand(128, 4) * 2.0 ** torch.randint(-22, 4, (128, 4))).to(dtype), None
    if format == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 1).view(torch.float8_e4m3fn)
    elif format == "mxfp4":
        scales = torch.randint(*((95, 140) if dtype == FP16 else (2, 253)), scales.shape)
    else:
        zeros = torch.randint(17 if format == "int4" else 256, scales.shape)
    b = Quantized.from_codes(codes, scales, zeros, format=format, group_size=32).to(DEVICE)
    config = replace(route, tile=(16, 128, 128)) if isinstance(route, WeightOnly) else route
    got = gemm(torch.eye(128, dtype=dtype, device=DEVICE), b, config=config)
    assert torch.equal(got, b.dequantize(dtype).mT)


@pytest.mark.parametrize("exponents", [(-100, 11), (-100, 120)], ids=str)
def test_symmetric_int4_in_bf16_has_the_bits_of_dequantize(exponents):
    """Its quick way to widen has a limit on the scales, past which it takes the usual one."""
    skip_unless_it_runs(config := WeightOnly((16, 128, 128)))
    codes = torch.randint(16, (128, 128), dtype=torch.uint8)
    scales = (torch.rand(128, 4) * 1.98 - 0.99) * 2.0 ** torch.randint(*exponents, (128, 4))
    b = Quantized.from_codes(codes, scales.to(BF16), format="int4", group_size=32).to(DEVICE)
    got = gemm(torch.eye(128, dtype=BF16, device=DEVICE), b, config=config)
    assert torch.equal(got, b.dequantize().mT)


EVERY_TILING = [*((True, x) for x in HOPPER_TILINGS), *((False, x) for x in TILINGS)]


@pytest.mark.parametrize(
    ("tma", "tiling", "kind"),
    [(*each, KINDS[(0, 6, 9, 2)[i % 4]]) for i, each in enumerate(EVERY_TILING)],
    ids=str,
)
def test_every_tile_with_every_way_to_split_k(tma, tiling, kind):
    tokens, rows, warps, slices, _ = tiling
    kernel = WeightOnly((tokens, rows, 128), tma=tma, warps=warps, sliced_k=slices)
    ways = [{"split_k": 1, "stream_k": False}]
    ways += [{"split_k": x, "in_cluster": True} for x in (3, 8) if tma]
    ways += [{"split_k": x, "stream_k": True} for x in (1, 3) if kernel.can_stream_k]
    if rows == 128:  # This takes another kernel.
        ways += [{"split_k": 5, "in_cluster": False, "stream_k": False}]
    a, b = random(tokens + 3, 1416, dtype=kind[-1]), of_kind(kind, rows + 24, 1416)
    for way in ways:
        checked_product(a, b, config=replace(kernel, **way))
        checked_product(a, b, config=replace(kernel, **way), bias=random(rows + 24), alpha=0.5)


@pytest.mark.parametrize("m", [1, 2, 16, 33, 128, 700, 8200])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 77), (256, 128), (2880, 2880), (4096, 14336)])
def test_any_size_in_every_family(family, m, n, k):
    if not any(omits(m * n * k) for omits in OMISSIONS):
        checked_product(random(m, k), weight(n, k, dtype=FP16), config=family)


def test_terms_of_the_epilogue(route):
    a, b = random(9, 300, dtype=BF16), weight(70, 300)
    scales = {"scale_a": random_scale(9, 1), "scale_b": random_scale(70, 1)}
    checked_product(a, b, config=route, bias=random(70), activation="gelu", alpha=0.5, **scales)
    checked_product(a, b, config=route, beta=2)
    checked_product(a, b, config=route, alpha=0, bias=random(70))
    checked_product(a, b, config=route, out_dtype=FP32)


@pytest.mark.parametrize("permuted", [False, True])
def test_any_strides_with_nan_around_them(route, permuted):
    a, b = random(5, 203, dtype=BF16), weight(41, 203, permuted=permuted)
    for view in ({"pad": 5}, {"offset": 1}, {"step": 2}, {"row_major": False}):
        c = embedded(random(5, 41, dtype=BF16), **view)
        checked_product(embedded(a, **view), b, c, config=route)


@pytest.mark.parametrize("permuted", [False, True])
def test_batches(route, permuted):
    a, b = random(2, 3, 6, 256, dtype=BF16), weight(3, 40, 256, permuted=permuted)
    for each in [(a, b), (a[0, 0], b), (a, b[2]), (a[:, :2, 1:], b[1]), (a[:, :1], b)]:
        checked_product(*each, config=route)


def assert_fused(a, b, ends=None, **options):
    """The references get the dequantized weights, and `gemm` the quantized ones."""
    weights = {"b": b, "gate": options.get("gate")}
    dense = {name: x.dequantize(a.dtype).cpu() for name, x in weights.items() if x is not None}

    def place(tensor):
        return next((weights[x] for x in dense if dense[x] is tensor), None) or tensor.to(DEVICE)

    if ends is None:
        check(place, a, **options | dense)
    else:
        check_groups(place, a, ends=ends, **options | dense)


def two_results(x, residual):
    return residual + x, x.float().relu()


@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize("permuted", [False, True])
def test_a_gate_and_an_epilogue(route, m, permuted):
    b, gate = (weight(90, 600, zero_point=True, permuted=permuted) for _ in range(2))
    terms = {"bias": normal(90), "gate_bias": normal(90), "activation": "silu"}
    terms |= {"epilogue": two_results, "epilogue_args": (normal(m, 90),), "config": route}
    assert_fused(normal(m, 600, scale=0.3), b, gate=gate, **terms)


def test_a_gate_with_stream_k():
    skip_unless_it_runs(config := WeightOnly((32, 128, 128), tma=True, stream_k=True))
    b, gate = (weight(200, 1100) for _ in range(2))
    terms = {"bias": normal(200), "gate_bias": normal(200), "activation": "silu"}
    assert_fused(normal(40, 1100, scale=0.3), b, gate=gate, config=config, **terms)


@pytest.mark.parametrize("ends", [[1, 1, 2, 2, 4], [0, 70, 71, 200, 203], [9, 3, 12, 12, 12]])
@pytest.mark.parametrize("is_gated", [False, True])
def test_experts(route, ends, is_gated):
    b, gate = (weight(5, 136, 352, format="mxfp4") for _ in range(2))
    terms = {"gate": gate, "gate_bias": normal(5, 136), "activation": "silu"} if is_gated else {}
    a = normal(max(ends) + 2, 352, scale=0.3)
    assert_fused(a, b, ends, bias=normal(5, 136), config=route, **terms)


def test_permuted_experts_with_a_gate(route):
    b, gate = (weight(3, 40, 256, permuted=True) for _ in range(2))
    assert_fused(normal(21, 256), b, [5, 5, 20], gate=gate, config=route)


@nvidia_only
def test_a_large_weight_is_dequantized_in_parts(monkeypatch):
    monkeypatch.setattr(dequantize, "MAX_DEQUANTIZED_BYTES", 2**16)
    a, b = random(20, 264), weight(2, 139, 264, dtype=FP16, zero_point=True, group_size=64)
    config = Sm75(split_k=1)
    assert plan(a, b, config=config).workspace_bytes <= 2**16
    checked_product(a, b, bias=random(139), config=config)


def test_a_row_has_the_same_bits_in_any_batch(family):
    a, b = random(150, 1024), weight(128, 1024, dtype=FP16)
    whole = checked_product(a, b, config=family, batch_invariant=True)
    for rows in (1, 16, 40):
        assert torch.equal(gemm(a[:rows], b, config=family, batch_invariant=True), whole[:rows])


def test_the_same_call_gives_the_same_bits(route):
    a, b = random(4, 4096, dtype=BF16), weight(128, 4096)
    first = gemm(a, b, config=route)
    assert all(torch.equal(gemm(a, b, config=route), first) for _ in range(10))


def test_unsynchronised_calls_read_each_others_results():
    b, x = weight(256, 256), random(4, 256, dtype=BF16)
    results = [x]
    for _ in range(20):
        results.append(gemm(results[-1], b, alpha=0.25))
    for before, after in zip(results, results[1:], strict=False):
        assert torch.equal(checked_product(before, b, alpha=0.25), after)


def test_a_graph_replays_with_new_activations():
    a, b = random(3, 4096, dtype=BF16), weight(512, 4096, permuted=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = gemm(a, b)
    a.normal_()
    graph.replay()
    assert torch.equal(c, checked_product(a, b))


def test_torch_compile():
    b = weight(64, 256, zero_point=True)
    compiled = torch.compile(lambda a: gemm(a, b) + 1, fullgraph=True, dynamic=True)
    for a in (random(3, 256, dtype=BF16), random(40, 256, dtype=BF16)):
        assert torch.equal(compiled(a), checked_product(a, b) + 1)
