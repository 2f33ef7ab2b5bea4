"""Each library: its machine code, and what that code computes."""

import re
from dataclasses import replace

import pytest
import torch

from simplegemm import hip
from simplegemm.benchmark.check import WrongResultError
from simplegemm.configs.gfx import BY_TARGET, INSTANCES
from simplegemm.core.dtypes import FP8, FP64
from simplegemm.hip import instances, library

from .emulator.code_object import read_kernels
from .harness import describe, device, run
from .variants import VARIANTS, each_of, each_variant

LDS_BYTES = {"gfx90a": 64 * 1024, "gfx942": 64 * 1024, "gfx950": 160 * 1024}
MFMA_INPUT = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "fp64": "f64", "int8": "i8"}
MFMA_INPUT |= {"e4m3fnuz": "fp8_fp8", "e5m2fnuz": "bf8_bf8"}
MFMA_INPUT |= {"e4m3": "(fp8_fp8|f8f6f4)", "e5m2": "(bf8_bf8|f8f6f4)"}
KNOWN_SPILLS = {
    "gfx90a-any-int8-kkn-3",
    "gfx942-any-e4m3fnuz-kkn-fp32-0.5--r",
    "gfx942-any-e5m2fnuz-kkn-fp32-gelu-rt",
}


def ragged_shape(variant):
    """More than one tile each way, and no whole number of tiles."""
    blocking = INSTANCES[variant.instance]
    m, n, k = blocking.tile(variant.dtype)
    extra = 16 // variant.dtype.size if blocking.loads_vectors else 3
    return m + extra, max(m, n) + 3 * extra, 3 * k + extra


def assert_no_spills(kernels, target):
    assert kernels
    for kernel in kernels:
        assert kernel.metadata["private_segment_fixed_size"] == 0
        assert kernel.metadata["vgpr_spill_count"] == kernel.metadata["sgpr_spill_count"] == 0
        assert kernel.metadata["group_segment_fixed_size"] <= LDS_BYTES[target]


def kernels_of(build, rocm):
    return read_kernels(library.fetch(build, str), build.target, rocm / "llvm/bin")


def gemm_kernels(variant, rocm):
    problem = describe(**variant.operands(*ragged_shape(variant)))
    build = hip.make_plan(problem, device(variant.target), variant.config()).steps[0].build
    # CK also emits empty kernels, for GPUs with 32-lane waves.
    kernels = kernels_of(build, rocm).values()
    launchable = [kernel for kernel in kernels if kernel.metadata["group_segment_fixed_size"]]
    assert launchable
    return launchable


@each_variant
def test_machine_code_has_its_types_mfma_and_no_atomics(rocm, variant):
    multiplied = "fp16" if variant.b_dtype else variant.dtype.name
    mfma = rf"v_mfma_[fi]\d+_\d+x\d+x\d+_?{MFMA_INPUT[multiplied]}"
    for kernel in gemm_kernels(variant, rocm):
        opcodes = " ".join({instruction.opcode for instruction in kernel.code.values()})
        assert re.search(mfma, opcodes)
        assert "atomic" not in opcodes


@each_variant
def test_machine_code_has_no_spills(rocm, variant, request):
    if str(variant) in KNOWN_SPILLS:
        reason = "one or two scalar registers spill into a vector register"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert_no_spills(gemm_kernels(variant, rocm), variant.target)


@pytest.mark.parametrize("target", BY_TARGET)
@pytest.mark.parametrize("build_for", [instances.elementwise, instances.complex_passes])
def test_the_passes_do_not_spill(rocm, build_for, target):
    assert_no_spills(kernels_of(build_for(target), rocm).values(), target)


@each_variant
def test_ragged_shape_matches_float64_and_stays_inside_c(gpu, variant):
    call = variant.operands(*ragged_shape(variant))
    run(gpu, variant.target, **call, alpha=-3, config=variant.config())
    storage = call["c"].fill_(0)._base
    untouched = storage.isnan() if storage.is_floating_point() else storage == 99
    assert untouched.sum() == storage.numel() - call["c"].numel()


@each_variant
def test_batch_with_the_shortest_k(gpu, variant):
    """One K tile has a kernel of its own, without the main loop."""
    blocking = INSTANCES[variant.instance]
    k = 16 + 2 * blocking.tile(variant.dtype)[2] * (blocking.pipeline == "v3")
    run(gpu, variant.target, **variant.operands(16, 32, k, batch=(2,)), config=variant.config())
    assert [launch.grid[2] for launch in gpu.launched] == [2] * len(gpu.launched)


def whole_tile(variant):
    blocking = INSTANCES[variant.instance]
    m, n, k = blocking.tile(variant.dtype)
    if variant.layout[2] == "m" and variant.instance != "skinny":  # it runs transposed
        m, n = n, m
    return m, n, k * (3 if blocking.pipeline == "v3" else 1)


@each_variant
def test_a_whole_tile_matches_float64_unless_one_mfma_is_dropped(gpu, rocm, variant, monkeypatch):
    call = variant.operands(*whole_tile(variant)) | {"config": variant.config()}
    plan = run(gpu, variant.target, **call)
    for kernel in kernels_of(plan.steps[0].build, rocm).values():
        products = [at for at, each in kernel.code.items() if each.opcode.startswith("v_mfma")]
        for at in products[-1:]:
            monkeypatch.setitem(kernel.code, at, replace(kernel.code[at], opcode="s_nop"))
    with pytest.raises(WrongResultError):
        run(gpu, variant.target, **call)


@each_of(variant for variant in VARIANTS if variant.dtype == FP64)
@pytest.mark.parametrize("shape_of", [whole_tile, ragged_shape])
def test_fp64_is_exact_on_integers_that_need_most_of_its_bits(gpu, variant, shape_of):
    call = variant.operands(*shape_of(variant))
    a, b, c = (call[name].random_(-(2**22), 2**22).long() for name in "abc")
    exact = (a @ b.T).double() + variant.beta * c.double()
    if variant.bias:
        exact += call["bias"].random_(-100, 100)
    run(gpu, variant.target, **call, config=variant.config())
    assert torch.equal(call["c"], exact.relu() if variant.activation else exact)


@each_of(variant for variant in VARIANTS if variant.dtype in FP8 and not variant.activation)
@pytest.mark.parametrize("name", ["a", "b"])
def test_every_fp8_byte_means_what_it_does_to_pytorch(gpu, variant, name):
    call = variant.operands(16, 16, 16 * 9)
    for tensor in (call["a"], call["b"], call["c"], call["bias"]):
        if tensor is not None:
            tensor.zero_()
    for scale in call["scales"]:
        if scale is not None:
            scale.fill_(1)
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    values = codes.view(call[name].dtype).float().nan_to_num(0, 0, 0)
    call[name][:, :16] = values
    call["b" if name == "a" else "a"][:, :16] = torch.eye(16)
    run(gpu, variant.target, **call, config=variant.config())
    assert torch.equal(call["c"].float(), values if name == "a" else values.T)
