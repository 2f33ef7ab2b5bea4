"""After `precompile`, no call that its options describe compiles."""

from functools import cache
from itertools import product

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from simplegemm import nvidia
from simplegemm.benchmark import suite
from simplegemm.benchmark.cases import LAYOUTS, Case
from simplegemm.cli.sampled import direct_specs
from simplegemm.core.device import for_target
from simplegemm.core.dtypes import BF16, C64, E4M3, FP16, FP32, FP64, INT8
from simplegemm.frontend.operands import describe
from simplegemm.nvidia import catalog
from simplegemm.nvidia.catalog import Epilogue

# The target, the types of the inputs and of C, the epilogue, and other options.
OPTIONS = [
    ("sm_90", BF16, BF16, Epilogue(), {}),
    ("sm_90", FP16, FP32, Epilogue(beta=True, bias=True, activation="gelu"), {}),
    ("sm_90", E4M3, BF16, Epilogue(bias=True), {"scales": "row"}),
    ("sm_90", INT8, FP32, Epilogue(), {"scales": "tensor"}),
    ("sm_90", FP32, FP32, Epilogue(), {}),
    ("sm_90", FP32, FP32, Epilogue(bias=True), {"precision": "fp16x3"}),
    ("sm_90", C64, C64, Epilogue(beta=True), {"precision": "tf32"}),
    ("sm_80", FP64, FP64, Epilogue(), {}),
    ("sm_89", BF16, BF16, Epilogue(bias=True), {}),
    ("sm_75", FP16, FP16, Epilogue(), {}),
]
sizes = st.sampled_from([1, 1, 2, 8, 64, 4096, 2**16]) | st.integers(1, 5000)
# Elements before the first, and after each row or column.
paddings = st.tuples(st.sampled_from([0, 0, 1]), st.sampled_from([0, 0, 1, 15, 16]))


@cache
def precompiled(index, layout):
    target, dtype, output, epilogue, others = OPTIONS[index]
    device, example = for_target(target), Case(dtype, 1, 1, 1, out_dtype=output, **others)
    tiled = catalog.specs(device, dtype, output, [layout], [epilogue], **others)
    return {*tiled, *direct_specs(device, example)}


def matrix(dtype, batch, rows, columns, row_major=True, padding=(0, 0)):
    if not row_major:
        return matrix(dtype, batch, columns, rows, True, padding).mT
    before, after = padding
    whole = torch.empty((*batch, rows, before + columns + after), dtype=dtype.torch, device="meta")
    return whole[..., before : before + columns]


@pytest.mark.parametrize(
    "index, layout",
    [*product(range(len(OPTIONS)), ["kk"]), *product((1, 2, 8), LAYOUTS[1:])],
)
@settings(max_examples=40, phases=[Phase.explicit, Phase.generate])
@given(
    shape=st.tuples(sizes, sizes, sizes | st.just(0)),
    batch=st.sampled_from([(), (), (3,), (2, 5)]),
    shares_b=st.booleans(),
    pads=st.tuples(paddings, paddings, paddings),
)
@example(shape=(512, 512, 1), batch=(), shares_b=False, pads=((0, 0),) * 3)
def test_any_size_batch_and_alignment_is_covered(index, layout, shape, batch, shares_b, pads):
    (target, dtype, output, epilogue, others), (m, n, k) = OPTIONS[index], shape
    scales = {"row": (m, n), "tensor": (1, 1), None: ()}[others.get("scales")]
    problem = describe(
        matrix(dtype, batch, m, k, layout[0] == "k", pads[0]),
        matrix(dtype, () if shares_b else batch, n, k, layout[1] == "k", pads[1]),
        matrix(output, batch, m, n, True, pads[2]),
        matrix(output, (), 1, n)[0] if epilogue.bias else None,
        *(matrix(FP32, (), rows, 1) for rows in scales),
        reads_c=epilogue.beta,
        activation=epilogue.activation,
        precision=others.get("precision"),
    )
    steps = nvidia.make_plan(problem, for_target(target), None).steps
    assert {step.spec for step in steps} - precompiled(index, layout) == set()


def test_outer_products_add_few_kernels_to_a_layout():
    specs = catalog.specs(for_target("sm_90"), BF16, BF16, ["kk"], [Epilogue()])
    assert 0 < sum(getattr(spec, "layout", "kk") != "kk" for spec in specs) <= 6


def test_a_suite_gets_the_kernels_of_its_rows_alone(command, gpu, tmp_path):
    (path := tmp_path / "met.csv").write_text("m,n,k,dtype\n16,4096,4096,bf16\n999,50,1,fp32\n")
    assert command("precompile", "--suite", path).status == 0
    plans = [row.case.plan() for row in suite.read(path)]
    assert gpu.compiled == {step.spec for plan in plans for step in plan.steps}
