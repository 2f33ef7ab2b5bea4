"""Whole plans in emulation: copies, split-K, pieces, and the faults that the checks must catch."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from simplegemm.benchmark.check import WrongResultError
from simplegemm.core.dtypes import BF16, FP16, FP32, FP64, INT8, INT32
from simplegemm.core.problem import ACTIVATIONS
from simplegemm.hip import pieces

from .emulator.memory_unit import Fault
from .harness import functions, run
from .variants import (
    ANY,
    ANY_FUSED,
    DOUBLE,
    INTEGER,
    LARGE,
    MID,
    SCALED,
    SINGLE,
    SKINNY,
    SKINNY_TRANSPOSED,
    VARIANTS,
    padded,
    random,
)


def sparse(shape, strides, dtype):
    """Random elements that lie gigabytes apart. Pages that nothing touches cost no memory."""
    return torch.empty_strided(shape, strides, dtype=dtype.torch).copy_(random(shape, dtype))


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        pytest.param(variant, shape, id=str(variant), marks=variant.group)
        for variant, shape in [
            (LARGE, (512, 512, 72)),
            (MID, (136, 72, 88)),
            (SKINNY, (3, 77, 2056)),
            (SKINNY_TRANSPOSED, (72, 8, 1100)),
            (ANY, (5, 7, 1031)),
            (ANY_FUSED, (67, 65, 33)),
            (ANY_FUSED, (1, 9, 5)),
        ]
        if variant in VARIANTS
    ],
)
def test_selection_reaches_each_instance(gpu, variant, shape):
    plan = run(gpu, variant.target, **variant.operands(*shape))
    assert plan.config.instance == variant.instance


@SKINNY.group
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_split_k_adds_a_short_last_slice_and_applies_the_epilogue_once(gpu, activation):
    call = SKINNY._replace(beta=0.5, bias=FP16, activation=activation).operands(5, 70, 648)
    plan = run(gpu, SKINNY.target, **call, alpha=0.1, config=SKINNY.config(split_k=3))
    assert functions(plan) == ["gemm", "gemm", "finish"]
    assert [step.problem.k for step in plan.steps[:2]] == [256, 136]


@SKINNY.group
@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    shape=st.tuples(
        st.integers(1, 40), st.integers(1, 70), st.integers(1, 50).map(lambda x: 8 * x)
    ),
    batch_and_splits=st.sampled_from([((), 1), ((), 2), ((), 5), ((2,), 1), ((2, 1), 1)]),
    variant=st.builds(
        SKINNY._replace,
        layout=st.sampled_from(["kkn", "kkm"]),
        out_dtype=st.sampled_from([FP16, FP32]),
        beta=st.sampled_from([0, -1.5]),
        bias=st.sampled_from([None, FP16, BF16, FP32]),
        activation=st.sampled_from([None, *ACTIVATIONS]),
    ),
)
def test_random_skinny_calls(gpu, shape, batch_and_splits, variant):
    batch, splits = batch_and_splits
    run(gpu, variant.target, **variant.operands(*shape, batch), config=variant.config(splits))


@SKINNY.group
def test_a_batch_invariant_row_has_the_same_bits_alone_and_in_any_layout(gpu):
    call = SKINNY._replace(out_dtype=FP32, bias=FP16, activation="silu").operands(70, 8, 520)
    run(gpu, SKINNY.target, **call, batch_invariant=True)
    for a, c in [
        (call["a"][37:38], torch.empty(1, 8)),
        (call["a"][37:40].T.contiguous().T, torch.empty(8, 3).T),
    ]:
        run(gpu, SKINNY.target, **call | {"a": a, "c": c}, batch_invariant=True)
        assert torch.equal(c[0], call["c"][37])


@SKINNY.group
def test_split_k_adds_its_slices_in_index_order(gpu):
    """In fp32, (2^25 + 1) - 2^25 + 2 is 2 from the left, and 3 or 4 in most other orders."""
    a, b = torch.zeros(1, 512, dtype=torch.half), torch.zeros(1, 512, dtype=torch.half)
    a[0, ::128], b[0, ::128] = torch.tensor([2**13, 1, -(2**13), 2]), torch.tensor([2**12, 1] * 2)
    c = torch.empty(1, 1)
    run(gpu, SKINNY.target, a, b, c, config=SKINNY.config(split_k=4))
    assert c.item() == 2


@ANY.group
def test_strided_and_expanded_operands(gpu):
    a = random((9, 40), FP16)[:, ::2]
    b = random((1, 20), FP16).expand(11, 20)
    c = torch.full((9, 33), 7.0)
    plan = run(gpu, ANY.target, a, b, c[:, ::3])
    assert functions(plan) == ["copy", "gemm", "finish"]
    assert (c[:, 1::3] == 7).all() and (c[:, 2::3] == 7).all()


@ANY.group
def test_operands_one_element_off_alignment(gpu):
    a, b = (random((16 * 16 + 1,), FP16)[1:].view(16, 16) for _ in range(2))
    assert run(gpu, ANY.target, a, b, torch.empty(16, 16)).config.instance == "any"


@ANY.group
@pytest.mark.parametrize("shape", [(1, 1, 1), (32, 1, 3), (1, 70, 1)])
def test_sizes_of_one(gpu, shape):
    run(gpu, ANY.target, **ANY.operands(*shape), config=ANY.config())


@ANY.group
def test_batches_broadcast(gpu):
    a, b = random((2, 1, 5, 9), FP16), random((3, 6, 9), FP16)
    plan = run(gpu, ANY.target, a, b, torch.empty(2, 3, 5, 6))
    assert plan.host_loop.sizes == (2,)


@MID.group
@pytest.mark.parametrize("stride", [1, 3])
def test_bias_that_is_strided_or_unaligned(gpu, stride):
    call = MID.operands(16, 24, 16) | {"bias": random((24 * stride + 1,), BF16)[1::stride]}
    assert functions(run(gpu, MID.target, **call)) == ["copy", "gemm"]


@SINGLE.group
def test_fp32_keeps_all_its_bits(gpu):
    a, c = torch.full((16, 16), 1 + 2**-12), torch.empty(16, 16)
    run(gpu, SINGLE.target, a, torch.eye(16), c)
    assert torch.equal(c, a)


@INTEGER.group
@pytest.mark.parametrize("layout", ["kkn", "knn", "mkm", "mnn"])
def test_int8_is_exact_in_every_layout(gpu, layout):
    run(gpu, INTEGER.target, **INTEGER._replace(layout=layout).operands(17, 18, 19))


@INTEGER.group
def test_int8_split_k_with_beta(gpu):
    call = INTEGER._replace(beta=-3).operands(5, 6, 200)
    run(gpu, INTEGER.target, **call, alpha=7, config=INTEGER.config(split_k=2))


@INTEGER.group
@pytest.mark.parametrize("output", [FP16, BF16, FP32], ids=str)
def test_int8_with_scales_gives_floats(gpu, output):
    variant = INTEGER._replace(out_dtype=output, bias=FP32, activation="relu", scales="rt")
    call = variant.operands(5, 6, 200)
    run(gpu, INTEGER.target, **call, alpha=2**-8, config=INTEGER.config(split_k=2))


@DOUBLE.group
@pytest.mark.parametrize("layout", ["knn", "mkm", "mnm"])
def test_fp64_in_every_layout_with_a_batch(gpu, layout):
    call = DOUBLE._replace(layout=layout).operands(6, 10, 18, batch=(2,))
    run(gpu, DOUBLE.target, **call, alpha=1 / 3, config=DOUBLE.config())


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fp64_activations_keep_their_precision(gpu, target, activation):
    empty, c = torch.empty(8, 0, dtype=torch.double), padded((8, 8), FP64)
    run(gpu, target, empty, empty, c, random((8,), FP64), beta=2, activation=activation)


@SCALED.group
@pytest.mark.parametrize("layout", ["knn", "mkn", "mnn"])
def test_fp8_in_every_layout_with_a_batch_of_scales(gpu, layout):
    call = SCALED._replace(layout=layout).operands(16, 24, 32, batch=(2,))
    run(gpu, SCALED.target, **call, config=SCALED.config())


@SCALED.group
@pytest.mark.parametrize(
    "form",
    [
        lambda rows: torch.rand(2, rows, 3)[..., :1],
        lambda rows: torch.rand(rows + 1, 1)[1:],
        lambda rows: torch.rand(2, 1, 1),
    ],
    ids=["strided", "unaligned", "one for each matrix"],
)
def test_scales_that_the_gemm_cannot_load_are_copied(gpu, form):
    call = SCALED.operands(16, 24, 32, batch=(2,)) | {"scales": (form(16), form(24))}
    plan = run(gpu, SCALED.target, **call, config=SCALED.config())
    assert functions(plan) == ["copy", "copy", "gemm"]


@SCALED.group
def test_pieces_of_c_each_get_their_part_of_the_scales(gpu, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_SIDE", 32)
    call = SCALED.operands(33, 48, 16) | {"config": SCALED.config()}
    assert functions(run(gpu, SCALED.target, **call)) == ["gemm"] * 4


@SKINNY.group
@pytest.mark.parametrize("scales", ["tt", "rr", "r-", "-r"])
@pytest.mark.parametrize("shape", [(5, 70, 264), (70, 5, 264)])
def test_split_k_applies_each_scale_once(gpu, scales, shape):
    call = SKINNY._replace(scales=scales, beta=2).operands(*shape)
    run(gpu, SKINNY.target, **call, alpha=0.5, config=SKINNY.config(split_k=2))


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, FP64, INT8], ids=str)
def test_zero_alpha_reads_neither_a_nor_b(gpu, target, dtype):
    nowhere = torch.empty(0, dtype=dtype.torch)  # a null address
    c = padded((2, 6, 70), dtype.default_output, column_major=True)
    bias = None if c.dtype == INT32.torch else random((70,), BF16)
    plan = run(gpu, target, nowhere.view(2, 6, 0), nowhere.view(70, 0), c, bias, alpha=0, beta=3)
    assert functions(plan) == ["finish"]


@ANY.group
@pytest.mark.parametrize(
    ("far", "expected"),
    [("a", ["gemm"] * 3), ("b", ["gemm"] * 3), ("c", ["gemm", "finish"]), ("k", ["copy", "gemm"])],
)
def test_offsets_past_32_bits(gpu, far, expected):
    call = ANY.operands(3, 3, 3)
    name, strides = ("a", (1, 2**30 + 8)) if far == "k" else (far, (2**30 + 8, 1))
    call[name] = sparse((3, 3), strides, FP32 if name == "c" else FP16)
    assert functions(run(gpu, ANY.target, **call)) == expected


@ANY.group
def test_masked_stores_do_not_wrap_into_c(gpu, monkeypatch):
    """C spans only 1 GiB, but the rows that pad its tile lie past 2 GiB."""
    call = ANY.operands(2, 3, 3) | {"c": sparse((2, 3), (2**28, 1), FP32)}
    run(gpu, ANY.target, **call)
    monkeypatch.setattr(pieces, "_rows_of_c", lambda c: pieces.TALLEST_TILE)
    with pytest.raises(WrongResultError):
        run(gpu, ANY.target, **call)


@ANY.group
def test_batch_stride_past_32_bits(gpu):
    call = ANY.operands(3, 4, 5, batch=(2,)) | {"a": sparse((2, 3, 5), (2**31 + 8, 5, 1), FP16)}
    assert functions(run(gpu, ANY.target, **call)) == ["gemm", "gemm"]


@MID.group
def test_pieces_of_c_each_get_their_part_of_bias(gpu, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_SIDE", 32)
    assert functions(run(gpu, MID.target, **MID.operands(40, 48, 16))) == ["gemm"] * 4


@SKINNY.group
def test_pieces_take_turns_in_a_small_workspace(gpu, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_PARTIAL_SUM_BYTES", 4096)
    call = SKINNY._replace(beta=1, bias=FP32).operands(8, 100, 256)
    plan = run(gpu, SKINNY.target, **call, config=SKINNY.config(split_k=2))
    assert functions(plan) == ["gemm", "finish"] * 2
    assert plan.workspace_bytes <= 4096


def with_row_stride(name, change):
    def edit(plan):
        (step,) = plan.steps
        matrix = getattr(step.problem, name)
        wrong = matrix._replace(strides=(matrix.strides[0] + change, 1))
        return replace(plan, steps=(replace(step, problem=step.problem._replace(**{name: wrong})),))

    return edit


@LARGE.group
@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_a_planted_wrong_stride_is_caught(gpu, name):
    call = LARGE.operands(16, 16, 72) | {"config": LARGE.config()}
    run(gpu, LARGE.target, **call, edit=with_row_stride(name, 0))
    with pytest.raises(WrongResultError):
        run(gpu, LARGE.target, **call, edit=with_row_stride(name, -8))
    with pytest.raises(Fault, match="outside every operand"):
        run(gpu, LARGE.target, **call, edit=with_row_stride(name, 8))


@LARGE.group
def test_a_shape_that_ck_refuses_is_an_error(gpu):
    def shorten_k(plan):
        (step,) = plan.steps
        problem = step.problem._replace(a=step.problem.a._replace(shape=(16, 71)))
        return replace(plan, steps=(replace(step, problem=problem),))

    with pytest.raises(RuntimeError, match="composable_kernel refuses"):
        run(gpu, LARGE.target, **LARGE.operands(16, 16, 72), config=LARGE.config(), edit=shorten_k)
