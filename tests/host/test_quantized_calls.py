"""`Quantized`, and `gemm` with one, on the reference path."""

import io
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from simplegemm import Quantized, gemm, plan, quantize
from simplegemm.benchmark.layer_cases import LayerCase
from simplegemm.configs import WeightOnly
from simplegemm.configs.mma import RESERVED_BYTES
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16
from simplegemm.nvidia import make_plan

pytestmark = pytest.mark.filterwarnings("ignore:simplegemm found no GPU")
KINDS = [("int4", False), ("int4", True), ("int8", False), ("int8", True), ("fp8", False)]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def test_version_1_of_the_layout_puts_each_code_where_its_table_says():
    for format, bits in (("int4", 4), ("int8", 8)):
        codes = torch.randint(2**bits, (32, 128), generator=torch.Generator().manual_seed(0))
        weight = Quantized.from_codes(codes, torch.ones(32, 1), format=format, group_size=None)
        words = weight.codes.view(2, -1, 32, 4).tolist()  # strip, chunk, lane, word
        for row, k in torch.cartesian_prod(torch.arange(32), torch.arange(128)).tolist():
            chunk, within = divmod(k, 256 // bits)
            word, field = divmod(within // 8 * 2 + row % 2, 16 // bits)
            stored = words[row // 16][chunk][row % 16 // 2 * 4 + k % 8 // 2][word]
            assert (stored >> 16 * (k % 2) + field * bits) % 2**bits == codes[row, k]
    assert weight.state_dict()["header"].tolist() == [1, 1, 2, 0, 32, 128]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(KINDS),
    st.sampled_from([32, 64, 128, None]),
    st.sampled_from([(), (2,)]),
    st.integers(1, 40),
    st.integers(1, 300),
    st.sampled_from([1e-6, 1, 1e4]),
)
def test_each_weight_is_within_half_a_step(kind, group_size, experts, n, k, size):
    (format, zero_point), weight = kind, randn(*experts, n, k, dtype=torch.float32) * size
    made = quantize(weight, format, group_size=group_size, zero_point=zero_point)
    groups = weight.abs().split(group_size or k, dim=-1)
    largest = torch.cat([x.amax(-1, keepdim=True).expand_as(x) for x in groups], dim=-1)
    step = {
        "int4": largest / 7,
        "int8": largest / 127,
        "fp8": weight.abs() / 8 + largest / 448 / 512,
    }
    assert ((made.dequantize() - weight).abs() <= 0.5001 * step[format]).all()
    again = Quantized.from_codes(*made.unpack(), format=format, group_size=group_size)
    assert all(map(torch.equal, again.tensors.values(), made.tensors.values()))


def test_mxfp4_takes_the_nearest_value():
    weight = randn(9, 96, dtype=torch.float32) * torch.logspace(-30, 30, 9)[:, None]
    made = quantize(weight, "mxfp4")
    codes, exponents, _, _ = made.unpack()
    scales = 2.0 ** (exponents.double() - 127).repeat_interleave(32, dim=1)
    assert torch.equal(made.dequantize().double(), E2M1[codes.long()] * scales)
    nearest = (weight[..., None] - E2M1 * scales[..., None]).abs().amin(-1)
    assert torch.equal((made.dequantize().double() - weight).abs(), nearest)


def test_a_permutation_says_which_columns_share_a_scale():
    codes, groups = torch.randint(16, (5, 96)), torch.randperm(96) // 32
    scales, zeros = torch.rand(5, 3), torch.randint(17, (5, 3))
    made = Quantized.from_codes(
        codes, scales, zeros, groups.argsort(), format="int4", group_size=32
    )
    assert torch.equal(made.dequantize(), (codes - zeros[:, groups]) * scales[:, groups])


def test_a_huge_scale_of_symmetric_int4_has_its_zero_points_written_out():
    """The kernel for symmetric weights in bf16 would overflow."""
    assert quantize(randn(16, 128), "int4").zeros is None
    wide = quantize(randn(16, 128, dtype=torch.float32) * 2**14, "int4")
    huge = quantize(randn(16, 128) * 2**14, "int4")
    stored = replace(huge, zeros=None).state_dict()
    for each in (huge, wide.to(torch.bfloat16), Quantized.from_state_dict(stored)):
        assert (each.unpack().zeros == 8).all()
        assert torch.equal(each.dequantize(), replace(each, zeros=None).dequantize())


def test_a_saved_weight_opens_and_a_foreign_one_is_refused():
    weight, file = quantize(randn(2, 20, 70), "int4", zero_point=True), io.BytesIO()
    torch.save((weight, weight.state_dict()), file)
    whole, state = torch.load(io.BytesIO(file.getvalue()))
    for each in (whole, Quantized.from_state_dict(state)):
        assert torch.equal(each[1].dequantize(), weight.dequantize()[1])
    with pytest.raises(ValueError, match="version 2"):
        Quantized.from_state_dict(state | {"header": state["header"] + 1})
    with pytest.raises(ValueError, match="scales has shape"):
        Quantized.from_state_dict(state | {"scales": state["scales"][:1]})


@pytest.mark.parametrize(
    ("weight", "format", "options", "words"),
    [
        (randn(8, 64), "int3", {}, "format is 'int3'"),
        (randn(8, 64), "int4", {"group_size": 48}, "group_size is 48"),
        (randn(8, 64), "mxfp4", {"group_size": 64}, "groups of 32"),
        (randn(8, 64), "fp8", {"zero_point": True}, "no zero points"),
        (randn(64), "int4", {}, "N x K"),
        (randn(8, 64) / 0, "int8", {}, "infinity"),
        (randn(8, 64).int(), "int8", {}, "torch.int32"),
    ],
)
def test_quantize_names_what_it_refuses(weight, format, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        quantize(weight, format, **options)


def fused(a, up, gate, ends, bias):
    return gemm(a, up, gate=gate, groups=ends, bias=bias, activation="silu", epilogue=torch.tanh)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
def test_gemm_multiplies_the_dequantized_weight(format):
    a, bias, ends = randn(7, 200), randn(3, 24), torch.tensor([2, 2, 7], dtype=torch.int32)
    up, gate = (quantize(randn(3, 24, 200) * each, format) for each in (0.1, -0.2))
    assert torch.equal(gemm(a, up[1]), gemm(a, up[1].dequantize()))
    assert torch.equal(gemm(a, up), gemm(a, up.dequantize()))
    dense = fused(a, up.dequantize(), gate.dequantize(), ends, bias)
    assert torch.equal(fused(a, up, gate, ends, bias), dense)
    assert f"B is {format}" in str(plan(a, up[0]))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (WeightOnly(warps=3), "warps is 3"),
        (WeightOnly(sliced_k=3), "sliced_k is 3"),
        (WeightOnly((8, 24, 128)), "an N from"),
        (WeightOnly((8, 32, 128), sliced_k=1), "16 to 64 rows"),
        (WeightOnly((8, 64, 128), stream_k=True), "stream_k needs tma and 32 tokens"),
        (WeightOnly(in_cluster=True, split_k=9), "split_k of 8 at most"),
    ],
    ids=str,
)
def test_a_config_that_cannot_run_says_why(config, words):
    problem = LayerCase(BF16, 4, 256, 4096, weights="int4").problem()
    with pytest.raises(ValueError, match=words):
        make_plan(problem, for_target("sm_90"), config)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
def test_shared_memory_keeps_a_third_block_of_eight_warps_off_a_hopper_sm(format):
    """Registers would leave it to the assembler, and a third block slows a model's decoding."""
    problem, hopper = LayerCase(BF16, 1, 4096, 4096, weights=format).problem(), for_target("sm_90")
    configs = WeightOnly(warps=8).candidates(problem, hopper)
    smallest = min(config.shared_bytes(problem.b.packing, 1) for config in configs)
    assert 3 * (smallest + RESERVED_BYTES) > hopper.shared_memory + RESERVED_BYTES


def test_torch_compile_takes_a_quantized_weight_without_a_break():
    weight = quantize(randn(24, 200), "int4", zero_point=True)
    compiled = torch.compile(
        lambda a, b: gemm(a, b) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for a in (randn(3, 200), randn(5, 200)):
        assert torch.equal(compiled(a, weight), gemm(a, weight) + 1)


def test_gemm_names_what_it_refuses():
    a, weight = randn(4, 64), quantize(randn(8, 64), "int4")
    for arguments, options, words in [
        ((a.float(), weight), {}, "A is torch.float32"),
        ((a[:, :32], weight), {}, "last sizes must match"),
        ((weight, a), {}, "A is a Quantized"),
        ((a, weight), {"gate": randn(8, 64)}, "gate is a Tensor"),
        ((a, randn(8, 64)), {"gate": weight}, "B is a Tensor"),
        ((a, weight), {"gate": quantize(randn(8, 64), "int8")}, "one shape, format"),
        ((a, weight), {"groups": torch.tensor([4], dtype=torch.int32)}, "G x N x K"),
        ((a, replace(weight, format="int8")), {}, "codes has shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            gemm(*arguments, **options)


def test_to_takes_a_tensors_keywords_and_an_expert_is_picked_in_a_compiled_graph():
    experts = quantize(torch.randn(2, 16, 128).half(), "int4")
    moved = experts.to(device="meta", dtype=torch.bfloat16)
    assert (moved.device.type, moved.dtype, moved.scales.dtype) == ("meta", *[torch.bfloat16] * 2)
    x = torch.randn(3, 128).half()
    compiled = torch.compile(lambda x: gemm(x, experts[1]), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), gemm(x, experts[1]))
