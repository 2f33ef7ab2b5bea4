"""Each format is read as its own library reads it. tests/data/quantized says how that was made."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from simplegemm.quantized import Quantized, quantize
from simplegemm.quantized.stacking import concatenate, stack

CASES = defaultdict(dict)
for key, tensor in load_file(
    Path(__file__).parents[1] / "data/quantized/cases.safetensors"
).items():
    CASES[key.split("/")[0]][key.split("/")[1]] = tensor
LAYERS = [name for name, case in CASES.items() if "probed" in case]


def read(name, **changes):
    given = {key: x for key, x in CASES[name].items() if key not in ("probed", "rounded_as")}
    if "v2" in name:
        given["checkpoint_format"] = "gptq_v2"
    given |= {key: x(given[key]) if callable(x) else x for key, x in changes.items()}
    return getattr(Quantized, "from_" + name.split()[0].replace("-", "_"))(**given)


def is_as_recorded(weight, name):
    probe = torch.arange(1, weight.shape[-1] + 1, dtype=torch.float64).square().sin()
    found = weight.dequantize(CASES[name]["rounded_as"].dtype).double() @ probe
    wanted = CASES[name]["probed"]
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_values_that_its_library_reads(name):
    assert len(LAYERS) == 17
    assert is_as_recorded(read(name), name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq 4 v1", {"bits": 4, "group_size": 32, "g_idx": None}),
        ("gptq 4 v1", {"g_idx": torch.Tensor.long, "qweight": lambda x: x.T.contiguous().T}),
        ("gptq 8 v1 row", {"bits": 8, "group_size": -1}),
        ("gptq 8 v1 row", {"group_size": 128}),
        ("awq 4", {"group_size": 32}),
        ("compressed-tensors 4", {"weight_shape": None, "bits": 4}),
        ("compressed-tensors 4", {"weight_g_idx": torch.full((128,), -1)}),
        ("compressed-tensors 4", {"weight_zero_point": torch.zeros(20, 4, dtype=torch.int8)}),
        ("compressed-tensors 4 row", {"weight_shape": (20, 100)}),
        ("mxfp4", {"blocks": lambda x: x.flatten(-2).view(torch.float4_e2m1fn_x2)}),
        ("mxfp4", {"scales": lambda x: x.view(torch.float8_e8m0fnu)}),
    ],
)
def test_other_ways_to_say_the_same_layer(name, changes):
    assert is_as_recorded(read(name, **changes), name)


def symmetric(word):
    return lambda qzeros: torch.full_like(qzeros, word)


def test_a_symmetric_gptq_layer_needs_no_zero_points_and_runs_need_no_permutation():
    weight = read("gptq 4 v1", qzeros=symmetric(0x77777777))
    assert (weight.zeros, weight.permutation) == (None, None)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq 4 v1", {"bits": 8}, "bits is 8, but N=32 and qzeros .* 4 bits"),
        ("gptq 4 v1", {"bits": 3}, "bits is 3"),
        ("gptq 4 v1", {"qzeros": lambda x: x[:, :3]}, "codes of 3 bits"),
        ("gptq 4 v1", {"qzeros": lambda x: x[:, :2]}, "codes of 2 bits"),
        ("gptq 4 v1", {"qzeros": lambda x: x[:2]}, "qzeros has shape"),
        ("gptq 4 v1", {"group_size": 64}, "group_size is 64.* scales has 4"),
        ("gptq 4 v1", {"group_size": 40, "g_idx": None}, "multiples of 32"),
        ("gptq 4 v1", {"group_size": 0}, "group_size is 0"),
        ("gptq 4 v1", {"scales": torch.t}, "scales has shape"),
        ("gptq 4 v1", {"qweight": torch.Tensor.long}, "qweight is torch.int64"),
        ("gptq 4 v1", {"qweight": None}, "qweight is a NoneType"),
        ("gptq 4 v1", {"g_idx": lambda x: x[:64]}, "g_idx has shape"),
        ("gptq 4 v1", {"g_idx": lambda x: x.clamp(max=2)}, "g_idx does not give each group 32"),
        ("gptq 4 v1", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq 4 v1", {"qzeros": symmetric(0x88888888 - 2**32)}, "as 'gptq_v2' stores them"),
        ("gptq 4 v2 act-order", {"qzeros": symmetric(0x77777777)}, "as 'gptq' stores them"),
        ("gptq 4 v1 ragged act-order", {"g_idx": None}, "pass group_size"),
        ("gptq 4 v1", {"qweight": CASES["awq 4"]["qweight"]}, "scales has shape"),
        ("awq 4", {"qweight": CASES["gptq 4 v1"]["qweight"]}, "scales has shape"),
        ("awq 4", {"bits": 8}, "bits is 8"),
        ("awq 4", {"group_size": 128}, "group_size is 128"),
        ("awq 4", {"qzeros": lambda x: x[:, :2]}, "qzeros has shape"),
        ("compressed-tensors 4", {"bits": 8}, "bits is 8"),
        ("compressed-tensors 4", {"weight_shape": None}, "pass bits"),
        ("compressed-tensors 4", {"weight_shape": (20, 256)}, "codes of 2 bits"),
        ("compressed-tensors 4", {"weight_shape": (128, 20)}, "weight_shape is"),
        ("compressed-tensors 4", {"weight_scale": torch.t}, "weight_scale has shape"),
        ("compressed-tensors 4", {"weight_scale": torch.ones(20, 8)}, "group_size is 16"),
        ("compressed-tensors 4", {"weight_packed": None}, "one of weight_packed and weight"),
        ("compressed-tensors 4 zeros", {"weight_zero_point": torch.t}, "weight_zero_point has"),
        ("compressed-tensors 8 unpacked", {"bits": 4}, "codes runs from"),
        ("compressed-tensors 8 fp8 tensor", {"group_size": 32}, "group_size is 32"),
        ("compressed-tensors 4 mxfp4", {"group_size": 16}, "MXFP4 has 4 and 32"),
        (
            "compressed-tensors 4 mxfp4",
            {"weight_scale": torch.ones(16, 4).to(torch.float8_e4m3fn)},
            "NVFP4",
        ),
        ("mxfp4", {"blocks": lambda x: x[..., :8]}, "blocks has shape"),
        ("mxfp4", {"scales": torch.Tensor.float}, "scales is torch.float32"),
        ("mxfp4", {"scales": lambda x: torch.full_like(x, 255)}, "scales runs from 255"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(name, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(name, **changes)


@settings(max_examples=25)
@given(
    n=st.integers(1, 300),
    k=st.integers(1, 700),
    rows=st.sampled_from([1, 64, 128]),
    columns=st.sampled_from([32, 96, 128, 256]),
)
def test_fp8_blocks_may_be_ragged_and_wider_than_the_kernels_groups(n, k, rows, columns):
    torch.manual_seed(0)
    codes = torch.randn(2, n, k).to(torch.float8_e4m3fn)
    scales = torch.rand(2, -(-n // rows), -(-k // columns))
    wanted = codes.float() * torch.kron(scales, torch.ones(1, rows, columns))[:, :n, :k]
    weight = Quantized.from_fp8(codes, scales, block_size=(rows, columns))
    assert torch.equal(weight.dequantize(torch.float32), wanted)
    with pytest.raises(ValueError, match="weight_scale_inv has shape"):
        Quantized.from_fp8(codes, scales.repeat(1, 2, 1), block_size=(rows, columns))


@pytest.mark.parametrize(("join", "dense"), [(stack, torch.stack), (concatenate, torch.cat)])
def test_joined_weights_keep_their_values(join, dense):
    parts = [quantize(torch.randn(20, 96), "int4", zero_point=each) for each in (False, True)]
    assert torch.equal(join(parts).dequantize(), dense([each.dequantize() for each in parts]))
    with pytest.raises(ValueError, match="differ, but must run as one"):
        join([parts[0], quantize(torch.randn(20, 96), "int8")])
    rolled = read("gptq 4 v2 act-order", g_idx=lambda x: x.roll(1))
    with pytest.raises(ValueError, match="different act-orders"):
        join([read("gptq 4 v2 act-order"), rolled])
