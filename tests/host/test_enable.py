"""`enable` under PyTorch's CPU operators. Planning is real, and NumPy stands in for each launch."""

import ctypes
import json
import runpy
import sys
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from same_as_stock import SameAsStock, operator, operator_calls, ours
from torch.utils.flop_counter import FlopCounterMode

import simplegemm
from simplegemm import nvidia
from simplegemm.benchmark import suite, tuning
from simplegemm.benchmark.cases import Case
from simplegemm.configs import Direct
from simplegemm.core import private_torch
from simplegemm.core.device import Device, for_target
from simplegemm.core.dtypes import BF16, C64, FP32
from simplegemm.core.roles import BUFFERS
from simplegemm.frontend import calls, reference
from simplegemm.selection import tables
from simplegemm.torch_ops.routing import enabling, inductor, policy, record, router
from simplegemm.torch_ops.routing.ledger import LEDGER

pytestmark = pytest.mark.filterwarnings("ignore:simplegemm found no GPU")
H100 = Device("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * 1024, 50 * 2**20)


def view(operand, batch, addresses):
    shape = (*batch, *operand.shape)
    strides = (*(operand.batch_strides or [0] * len(batch)), *operand.strides)
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    dtype, start = operand.dtype.torch, addresses[BUFFERS.index(operand.buffer)]
    memory = (ctypes.c_byte * (max(count, 1) * dtype.itemsize)).from_address(start)
    tensor = torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
    return tensor.conj() if operand.conjugated else tensor


def launch(problem, addresses, alpha, beta):
    wide = torch.complex128 if problem.c.dtype.is_complex else torch.float64
    read = {"a": problem.a, "b": problem.b, "c": problem.c, **problem.vectors}
    of = {name: view(each, problem.batch, addresses) for name, each in read.items()}
    a, b = (of[name].to(wide).resolve_conj().numpy() for name in "ab")
    total = alpha * torch.from_numpy(np.matmul(a, b.swapaxes(-1, -2)))
    total = total * of.get("scale_a", 1) * of.get("scale_b", 1) + of.get("bias", 0)
    if problem.reads_c:
        total += beta * of["c"].to(wide)
    of["c"].copy_(reference.ACTIVATIONS[problem.activation](total))


@pytest.fixture
def launched(monkeypatch):
    """The problem of each launch."""
    problems = []

    @cache
    def bind(problem, device_index, config):
        def run(addresses, alpha, beta, stream):
            problems.append(problem)
            with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
                launch(problem, addresses, alpha, beta)

        return nvidia.make_plan(problem, router.describe(device_index), config), run

    def new(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    monkeypatch.setattr(enabling, "DISPATCH_KEY", "CPU")
    monkeypatch.setattr(router, "describe", lambda index: H100)
    monkeypatch.setattr(calls, "bind", bind)
    monkeypatch.setattr(private_torch, "empty_on_gpu", new)
    monkeypatch.setattr(private_torch, "current_device", lambda: -1)
    monkeypatch.setattr(private_torch, "current_stream", lambda index: 0)
    enabling.forget_routes()
    yield problems
    simplegemm.disable()
    enabling.forget_routes()


@pytest.fixture
def device(launched, monkeypatch):
    monkeypatch.setattr(policy, "why_not", lambda problem, device: None)
    return "cpu"


class TestOnTheCpu(SameAsStock):
    pass


def multiply(size=256, dtype=torch.bfloat16):
    a = torch.ones(size, size, dtype=dtype)
    assert (a @ a.T)[0, 0] == size


def test_compiled_code_skips_the_dispatcher_unless_something_watches_it(launched, monkeypatch):
    monkeypatch.delitem(sys.modules, inductor.MODULE, raising=False)
    simplegemm.enable()
    externs = SimpleNamespace(mm=torch.mm, addmm=torch.addmm, bmm=print)
    monkeypatch.setitem(sys.modules, inductor.MODULE, SimpleNamespace(extern_kernels=externs))
    a, out = torch.ones(256, 256), torch.empty(256, 256)
    assert externs.mm(a, a, out=out) is out  # Inductor came after `enable`: this call finds it.
    assert externs.mm is not torch.mm and externs.bmm is print
    assert externs.addmm(a[0], a, a, alpha=1, beta=1, out=out).eq(257).all()
    assert externs.mm(a[:, :0], a[:0], out=out).eq(0).all()  # on PyTorch's kernel
    with FlopCounterMode(display=False) as counter:
        externs.mm(a, a, out=out)
    with torch.profiler.profile() as profile:
        externs.mm(a, a, out=out)
    assert counter.get_total_flops() == 2 * 256**3
    assert "aten::mm" in [each.name for each in profile.events()]
    assert externs.mm(a.to("meta"), a.to("meta"), out=out.to("meta")).is_meta
    assert len(launched) == 4 and out.eq(256).all()
    simplegemm.disable()
    assert (externs.mm, externs.addmm, externs.bmm) == (torch.mm, torch.addmm, print)


def test_disable_and_the_end_of_a_block_put_back_what_was_there(launched):
    simplegemm.enable()
    with pytest.raises(KeyError), simplegemm.enable(batch_invariant=True):
        multiply()
        raise KeyError
    multiply()
    simplegemm.disable()
    simplegemm.disable()
    multiply()
    assert [problem.batch_invariant for problem in launched] == [True, False]


def test_other_threads_and_composite_operators_arrive(device, launched):
    x = torch.randn(2, 4, 8)
    attention = torch.nn.MultiheadAttention(8, 2)
    with simplegemm.enable():
        (thread := threading.Thread(target=multiply)).start()
        thread.join()
        torch.einsum("bik,bjk->bij", x, x)
        assert ours() == 2
        attention(x, x, x)[0].sum().backward()
    assert ours() == len(launched) > 8


def test_a_repeated_call_is_not_checked_again(device, monkeypatch):
    a, bias = torch.randn(8, 8), torch.randn(8)
    for alpha in (2, 3):
        with simplegemm.enable():
            torch.addmm(bias, a, a, alpha=alpha)
            torch.mm(a, a, out=torch.empty(0))
        monkeypatch.setattr(router.Router, "_route", None)
        assert ours() == 2


def test_fp32_follows_pytorchs_setting_from_call_to_call(device, launched, monkeypatch):
    before = torch.backends.cuda.matmul.fp32_precision
    with simplegemm.enable():
        for setting in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(setting)
            multiply(8, torch.float32)
        torch.backends.cuda.matmul.allow_tf32 = True
        multiply(8, torch.float64)
        with simplegemm.enable(precision="fp16x3"):
            multiply(8, torch.float32), multiply(8)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        multiply(16, torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.fp32_precision = before
    assert [each.precision for each in launched] == ["", "tf32", "", "", "fp16x3", "", ""]


def test_the_summary_says_what_ran_where_and_why(launched, capsys):
    with simplegemm.enable():
        multiply(), multiply(), multiply(4, torch.int64)
    simplegemm.summary()
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line] == [
        "simplegemm ran 2 of 3 products.",
        "On simplegemm's:",
        "2 mm 256x256x256 bf16 -> bf16, layout kk",
        "On PyTorch's kernels, as the operands are torch.int64 and torch.int64:",
        "1 mm 4x4 by 4x4 torch.int64",
    ]


def test_an_unmeasured_card_runs_only_what_tune_found_faster(launched, monkeypatch):
    card = for_target("sm_80")
    monkeypatch.setattr(router, "describe", lambda index: card)
    (folder := tables.user_folder()).mkdir()
    problems = {size: tuning.normalized(Case(BF16, size, size, size)) for size in (64, 128)}
    tables.GAINS.save(folder, card, {problems[64]: 0.9})
    tables.GAINS.save(folder, card, {problems[128]: 1.1})
    with simplegemm.enable():
        multiply(64), multiply(128), multiply(256)
    assert [problem.m for problem in launched] == [128]
    assert "is unmeasured" in str(LEDGER) and "found them faster" in str(LEDGER)
    with simplegemm.enable(batch_invariant=True):
        multiply(64), multiply(256)
    assert ours() == 2


def test_the_direct_kernel_takes_back_what_the_tiles_lose():
    tiny, complex_cube = Case(FP32, 3, 3, 3, batch=100_000), Case(C64, 512, 512, 512)
    assert policy.why_not(tiny.problem(), H100) is None
    assert "complex" in policy.why_not(complex_cube.problem(), H100)


def test_attention_in_full_fp32_stays_with_pytorch_where_its_result_is_narrow():
    values = Case(FP32, 512, 64, 512, batch=256, layout="kn")
    assert "33 to 64" in policy.why_not(values.problem(), H100)
    for change in ({"n": 512, "k": 64}, {"n": 16}, {"batch": 4}, {"precision": "tf32"}):
        assert policy.why_not(replace(values, **change).problem(), H100) is None


def test_an_amd_card_is_not_sent_to_tune():
    reason = policy.why_not(Case(BF16, 256, 256, 256).problem(), for_target("gfx942"))
    assert "unmeasured" in reason and "tune" not in reason


def test_freed_storage_never_reaches_a_launch(device, launched):
    a, freed = torch.ones(8, 8), torch.ones(8, 8)
    freed.untyped_storage().resize_(0)
    with simplegemm.enable():
        a @ a
        with pytest.raises(RuntimeError, match="storage of size 0"):
            a @ freed
    assert len(launched) == 1


def test_a_kernel_that_cannot_be_loaded_leaves_the_call_with_pytorch(launched, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(calls, "bind", fail)
    with simplegemm.enable(), pytest.warns(RuntimeWarning, match="too old"):
        multiply()
    assert LEDGER.calls_by_reason() == {"the driver is too old": 1}


def test_batch_invariance_refuses_rather_than_use_pytorchs_kernel(launched):
    a, out = torch.ones(4, 4, dtype=torch.int64), torch.zeros(4, 4, dtype=torch.int64)
    with simplegemm.enable(batch_invariant=True):
        with pytest.raises(RuntimeError, match="not batch invariant"):
            torch.mm(a, a, out=out)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.mm(torch.ones(4, 5), torch.ones(4, 5))
        assert torch.mm(torch.ones(0, 5), torch.ones(5, 3)).shape == (0, 3)
    assert not out.any()


def test_a_record_is_a_suite_of_the_problems_met(device, launched, tmp_path):
    for _ in ("first program", "second program"):
        with simplegemm.enable(record=tmp_path / "met.csv"):
            for name, arguments, keywords in operator_calls(device):
                if "dtype" not in name:  # The CPU has no such operators.
                    operator(name)(*arguments, **keywords)
            torch.ones(8, 4).T @ torch.ones(8, 6)
    rows = suite.read(tmp_path / "met.csv")
    assert [str(row.case.problem()) for row in rows] == list(dict.fromkeys(map(str, launched)))


def test_a_record_never_spoils_a_file_or_outgrows_a_suite(device, tmp_path, monkeypatch):
    (path := tmp_path / "notes.csv").write_text("my notes")
    with pytest.raises(ValueError, match="not a recorded suite"):
        simplegemm.enable(record=path)
    assert path.read_text() == "my notes"
    assert record.MAX_BYTES == suite.MAX_BYTES
    monkeypatch.setattr(record, "MAX_BYTES", 100)
    with simplegemm.enable(record=tmp_path / "met.csv"), pytest.warns(match="limit of a suite"):
        multiply(8), multiply(16)
    assert len(suite.read(tmp_path / "met.csv")) == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch_invariant": "yes"}, TypeError, "batch_invariant is 'yes'"),
        ({"record": True}, TypeError, "record is True"),
        ({"record": "no/such/folder.csv"}, FileNotFoundError, "no/such"),
        ({"precision": "tf16"}, ValueError, "precision is 'tf16'"),
    ],
)
def test_bad_arguments_are_named_and_enable_nothing(launched, options, error, words):
    with pytest.raises(error, match=words):
        simplegemm.enable(**options)
    multiply()
    assert not launched


def test_with_no_gpu_enable_changes_nothing_and_says_so(capsys, recwarn):
    with simplegemm.enable(batch_invariant=True):
        multiply()
    simplegemm.summary()
    assert "finds no GPU" in capsys.readouterr().out and not recwarn


SCRIPT = """
import sys, torch, beside
assert __name__ == "__main__"
torch.ones(8, 8) @ torch.ones(8, 8)
print(sys.argv[1:])
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "beside.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    yield tmp_path / "train.py"
    sys.modules.pop("beside", None)


def test_exec_runs_a_script_with_its_own_arguments(device, launched, command, script):
    met = script.with_name("met.csv")
    options = ("--summary", "--batch-invariant", "--record", met)
    result = command("exec", *options, script, "--help", "-m", "--record", "a b", "--", "x")
    assert (result.status, result.out) == (0, "['--help', '-m', '--record', 'a b', '--', 'x']\n")
    assert "ran 1 of 1 products" in result.err
    assert launched[0].batch_invariant and len(suite.read(met)) == 1


def test_exec_runs_a_module(device, launched, command, script, monkeypatch):
    monkeypatch.chdir(script.parent)
    assert command("exec", "-m", "train", "-h").out == "['-h']\n"
    assert len(launched) == 1


def test_exec_ends_as_the_script_does(device, command, refusal, script):
    script.write_text("raise ValueError('mine')")
    result = command("exec", script)
    assert result.status == 1 and 'train.py", line 1' in result.err
    script.write_text("raise SystemExit(7)")
    with pytest.raises(SystemExit, match="7"):
        command("exec", script)
    assert "there is no script" in refusal("exec", script.with_name("other.py"))


@pytest.mark.parametrize(("peer_time", "is_routed"), [(150.0, True), (50.0, False)])
def test_tune_tells_enable_where_we_gain(gpu, command, peer_time, is_routed):
    gpu.peer_time = peer_time
    assert command("tune", "256x256x256", "--dtype", "bf16", "--candidates", 2).status == 0
    card = replace(for_target("sm_90"), name="Fake H100")
    assert (policy.why_not(Case(BF16, 256, 256, 256).problem(), card) is None) == is_routed
    assert tables.gains_of(card) == {
        "256x256x256 bf16,bf16->bf16 kk": pytest.approx(peer_time / 100)
    }


def test_every_measured_loss_above_a_quarter_stays_with_pytorch():
    bench = Path(__file__).parents[2] / "bench"
    rows = json.loads((bench / "routing.json").read_text())["kinds"]
    cases = runpy.run_path(str(bench / "routing.py"))["odd_cases"]()
    assert [str(case) for case in cases] == [row["name"] for row in rows]
    for case, row in zip(cases, rows, strict=True):
        is_tiled = not isinstance(nvidia.make_plan(case.problem(), H100, None).config, Direct)
        if is_tiled:  # as they all were when these were measured
            assert row["ratio"] > 0.8 or policy.why_not(case.problem(), H100), row
    for shape in ((1, 4096, 4096), (2048, 16, 4096), (8192, 50257, 768)):
        assert policy.why_not(Case(BF16, *shape).problem(), H100) is None
