"""`gemm` and the commands, with PyTorch made to look like a ROCm build on an MI300X."""

from functools import partialmethod
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import simplegemm
from simplegemm import cli, hip
from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.check import check, poison
from simplegemm.configs import Gfx942
from simplegemm.core import device, private_torch
from simplegemm.core.dtypes import BF16, C64, C128, E4M3FNUZ, E5M2FNUZ, FP64
from simplegemm.frontend import api
from simplegemm.hip import library
from simplegemm.torch_ops.routing import enabling

from .harness import STREAM, span
from .variants import DOUBLE, EVERY_INSTANCE, INTEGER, LARGE, SCALED, random

# As ROCm reports it: the L2 of one die, and no shared_memory_per_block_optin.
MI300X = SimpleNamespace(
    name="AMD Instinct MI300X",
    major=9,
    minor=4,
    gcnArchName="gfx942:sramecc+:xnack-",
    multi_processor_count=304,
    L2_cache_size=4 * 2**20,
    uuid="66353961-3239-3163-6535-636464323834",
)


class OnGpu(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return 0


@pytest.fixture
def rocm_torch(monkeypatch):
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda end: 1.0)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": MI300X,
        "mem_get_info": (2**37, 2**37),
        "Event": event,
        **dict.fromkeys(("set_device", "synchronize", "_sleep")),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(private_torch, "current_device", lambda: 0)
    monkeypatch.setattr(private_torch, "current_stream", lambda index: STREAM)
    api.forget_plans()
    device.describe.cache_clear()
    yield
    api.forget_plans()
    device.describe.cache_clear()


@pytest.fixture
def card(gpu, rocm_torch, monkeypatch):
    """The emulator, whose memory is whatever `torch.empty` returns."""
    gpu.power_on(MI300X.gcnArchName)
    empty, operands = torch.empty, Case.operands

    def allocate(*size, device="cuda", **options):
        if device == "meta":
            return empty(*size, device=device, **options)
        tensor = empty(*size, **options)
        gpu.ranges.append(span(tensor))
        return tensor.as_subclass(OnGpu)

    def on_the_host(case, place="cpu"):
        made = operands(case, place)
        gpu.ranges += [span(each) for each in made if each is not None]
        return made

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(
        private_torch, "empty_on_gpu", lambda shape, strides, dtype: allocate(shape, dtype=dtype)
    )
    monkeypatch.setattr(Case, "operands", partialmethod(on_the_host))
    return gpu


@pytest.fixture
def output_of(capsys):
    def invoke(*arguments, status=0):
        assert cli.invoke(list(map(str, arguments))) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return invoke


@LARGE.group
def test_gemm_allocates_c_and_launches_on_the_current_stream(card):
    for alpha in (1, 0.25):  # the second call is a repeated one
        a, b = (torch.empty(rows, 72, dtype=torch.half).normal_() for rows in (24, 40))
        check(
            simplegemm.gemm(a, b, alpha=alpha, config=Gfx942(instance="large")), a, b, alpha=alpha
        )
    assert [launch.stream for launch in card.launched] == [STREAM] * 2


@INTEGER.group
def test_the_benchmark_checks_then_times_with_the_last_level_cache_flushed(card, output_of):
    out = output_of(17, 18, 19, 2, "--dtype", "int8")
    assert "Config: Gfx942(tile=(64, 64, 64), split_k=1, instance='any')" in out
    assert "Time elapse: 2.0ms" in out and "Relative error: 0.00e+00" in out
    assert max(size for _, size in card.ranges) > 256 * 2**20


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("--dtype fp64", marks=DOUBLE.group),
        pytest.param("--dtype c128", marks=DOUBLE.group),
        pytest.param("--dtype e4m3fnuz --scales row", marks=SCALED.group),
    ],
)
def test_the_benchmark_takes_every_kind_of_type(card, output_of, options):
    out = output_of(16, 16, 16, 1, *options.split())
    assert "instance='mid'" in out and "Relative error" in out and card.launched


@pytest.mark.skipif(not EVERY_INSTANCE, reason="batch invariance needs libraries of its own")
@pytest.mark.parametrize("dtype", [FP64, C64, C128, E4M3FNUZ], ids=str)
def test_enable_takes_every_kind_of_type(card, monkeypatch, dtype):
    monkeypatch.setattr(enabling, "DISPATCH_KEY", "CPU")
    a, b = (torch.empty(m, 64, dtype=dtype.torch).copy_(random((m, 64), dtype)) for m in (24, 32))
    c = torch.empty(24, 32, dtype=dtype.default_output.torch)
    poison(c)
    scales = {}
    with simplegemm.enable(batch_invariant=True):
        if dtype == E4M3FNUZ:
            scales = {
                f"scale_{x}": torch.empty(m, 1).uniform_(1, 2) for x, m in (("a", 24), ("b", 32))
            }
            torch._scaled_mm(a, b.T, scales["scale_a"], scales["scale_b"].T, out=c)
        else:
            torch.mm(a, b.T, out=c)
    enabling.forget_routes()
    assert card.launched
    check(c, a, b, **scales)


def test_bench_names_an_encoding_that_the_card_lacks(rocm_torch, output_of, tmp_path):
    (suite := tmp_path / "suite.csv").write_text("m,n,k,dtype\n16,16,16,e4m3")
    assert "has no e4m3" in output_of("bench", suite, status=1)


def test_info_names_the_compiler_or_what_to_install(rocm_torch, install, output_of):
    out = output_of("info")
    assert "gfx942, 304" in out and "config: Gfx942()" in out
    assert f"{install}/llvm/bin/clang++ (clang 1)" in out
    (install / "include/ck/config.h").unlink()
    assert "composablekernel-dev" in output_of("info")
    assert "composablekernel-dev" in output_of("precompile", status=1)


def test_nothing_builds_after_precompile(install, output_of):
    terms = ("--dtype", "bf16", "--layout", "kn", "--epilogue", "bias+gelu")
    assert "11 libraries for gfx950" in output_of("precompile", "--target", "gfx950", *terms)
    sizes = (2, 7, 64, 1000, 1001, 8192)
    cases = (
        Case(BF16, m, n, k, batch, "kn", bias=fused, activation="gelu" if fused else None)
        for m, n, k in torch.cartesian_prod(*[torch.tensor(sizes)] * 3).tolist()
        for batch, fused in ((1, False), (1, True), (3, True))
    )
    plans = (hip.make_plan(case.problem(), device.for_target("gfx950"), None) for case in cases)
    for build in {step.build for plan in plans for step in plan.steps}:
        library.fetch(build, str)
    assert (install / "llvm/bin/clang++.log").read_text().count("built") == 11


def test_precompile_refuses_other_amd_targets(output_of):
    assert "needs gfx90a, gfx942, gfx950" in output_of(
        "precompile", "--target", "gfx1100", status=1
    )


@pytest.mark.parametrize(
    ("dtype", "options", "fields"),
    [
        (BF16, ["--epilogue", "bias"], {"bias": True}),
        (FP64, ["--epilogue", "gelu"], {"activation": "gelu"}),
        (C128, ["--epilogue", "beta"], {"beta": 1}),
        (E4M3FNUZ, ["--scales", "row"], {"scales": "row"}),
        (E4M3FNUZ, ["--scales", "tensor"], {"scales": "tensor"}),
        (E4M3FNUZ, ["--b-dtype", "e5m2fnuz"], {"b_dtype": E5M2FNUZ}),
    ],
    ids=str,
)
def test_precompile_covers_each_type_down_to_sizes_of_one(
    install, output_of, dtype, options, fields
):
    output_of("precompile", "--target", "gfx942", "--dtype", dtype, "--layout", "kk", *options)
    log = install / "llvm/bin/clang++.log"
    built = log.read_text()
    for m, n, k, batch in product(*[(1, 7, 64, 4096)] * 3, (1, 3)):
        problem = Case(dtype, m, n, k, batch, **fields).problem()
        for step in hip.make_plan(problem, device.for_target("gfx942"), None).steps:
            library.fetch(step.build, str)
        assert log.read_text() == built, problem
