"""Which types go to the CUDA-core kernel, which config they get, and why one is refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simplegemm.benchmark.cases import Case
from simplegemm.configs import Simt, Sm75, Sm80, Sm89, Sm90, parse
from simplegemm.core.device import KIB, SHARED_MEMORY, for_target
from simplegemm.core.dtypes import C64, FP16, FP32, FP64
from simplegemm.nvidia import make_plan

TARGETS = [f"sm_{major}{minor}" for major, minor in SHARED_MEMORY]


def plan(target="sm_90", config=None, dtype=FP32, shape=(4096, 4096, 4096), precision=None):
    problem = Case(dtype, *shape, precision=precision).problem()
    return make_plan(problem, for_target(target), config)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [FP32, C64], ids=str)
def test_fp32_is_never_rounded_for_tensor_cores_by_default(target, dtype):
    chosen = plan(target, dtype=dtype)
    assert isinstance(chosen.config, Simt)
    assert {step.spec.turing for step in chosen.steps} == {target == "sm_75"}


@pytest.mark.parametrize("family", [Sm75, Sm80, Sm89, Sm90, Simt])
def test_every_family_takes_fp32_and_keeps_its_fields(family):
    config = plan(config=family(tile=(64, 64, 16), split_k=3), shape=(200, 300, 4000)).config
    assert (type(config), config.tile, config.split_k) == (Simt, (64, 64, 16), 3)
    assert config.turing == (family is Sm75)
    assert parse(str(config)) == config == plan(config=config, shape=(200, 300, 4000)).config


def test_fp64_uses_cuda_cores_only_where_tensor_cores_lack_it():
    kernels = [type(plan(config=each(), dtype=FP64).config) for each in (Sm75, Sm80, Sm90)]
    assert kernels == [Simt, Sm80, Sm80]


def test_a_turing_card_runs_any_simt_config_from_ptx():
    assert plan("sm_75", Simt()).config.turing
    problem = Case(FP32, 8, 8, 8).problem()
    a, b = (each._replace(shape=(8, 0)) for each in (problem.a, problem.b))
    (epilogue,) = make_plan(problem._replace(a=a, b=b), for_target("sm_75"), Simt()).steps
    assert epilogue.spec.turing


def test_few_rows_get_a_short_tile_and_few_tiles_a_split():
    assert plan(config=Simt(), shape=(8, 4096, 4096)).config.tile[0] == 16
    assert plan(config=Simt(), shape=(128, 128, 65536)).config.split_k >= 32
    assert plan().config.split_k == 1


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (Simt(), {"dtype": FP16}, "fp32 and fp64 at full precision, not fp16"),
        (Simt(), {"precision": "tf32"}, "not tf32"),
        (Sm90(cluster=(2, 1)), {}, "fp32 runs on the Simt kernel, which has no cluster"),
        (Sm90(tile=(128, 256, 64)), {}, r"needs a K from \(8, 16, 32\)"),
        (Simt(tile=(96, 128, 8)), {}, "needs an M and an N from"),
        (Simt(tile=(64, 64, 8), thread_tile=(6, 4)), {}, "multiples of 4"),
        (Simt(tile=(16, 256, 8), thread_tile=(4, 4)), {}, "has loads for at most 32"),
        (Simt(tile=(256, 256, 8), thread_tile=(8, 16)), {}, "registers a thread; 128 fit"),
        (Simt(stages=3), {}, "exactly 2"),
        (Simt(tile=(128, 128, 32), thread_tile=(8, 8), sm75=True), {}, "Turing has 64 KiB"),
    ],
    ids=str,
)
def test_a_refusal_gives_its_reason(config, options, reason):
    with pytest.raises(ValueError, match=reason):
        plan(config=config, **options)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
def test_a_card_can_run_all_of_the_kernels(target, dtype):
    for kernel in Simt().candidates(Case(dtype, 512, 512, 512).problem(), for_target(target)):
        assert plan(target, kernel.compiled, dtype).config.compiled == kernel.compiled


sides = st.sampled_from([8, 16, 32, 48, 64, 128, 256])
counts = st.sampled_from([2, 4, 6, 8, 16])


@given(
    st.sampled_from([FP32, FP64]),
    st.none() | st.tuples(sides, sides, st.sampled_from([4, 8, 16, 32])),
    st.none() | st.tuples(counts, counts),
)
def test_any_fields_are_kept_and_tile_evenly_or_are_refused(dtype, tile, thread_tile):
    wanted = Simt(tile=tile, thread_tile=thread_tile)
    try:
        config = plan("sm_75", wanted, dtype, (300, 500, 700)).config
    except ValueError as error:
        assert f"config {wanted} cannot run" in str(error)
        return
    assert wanted.fixed.items() <= config.fixed.items()
    m, n, k = config.tile
    assert config.threads % 32 == 0
    for rows in (m, n):  # the threads cover a tile in whole passes of whole lines
        assert rows * k * dtype.size % (16 * config.threads) == 0
        assert 16 * config.threads % (rows * dtype.size) == 0
    assert 2 * (m + n) * k * dtype.size < 64 * KIB
