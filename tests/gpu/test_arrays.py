"""Operands that are not torch tensors on the GPU: NumPy, CPU tensors, CuPy and JAX."""

import numpy as np
import pytest
import torch

from simplegemm import gemm, matmul
from simplegemm.benchmark.check import check
from simplegemm.frontend import reference

from .harness import operands, random

SLEEP_CYCLES = 100_000_000


@pytest.fixture(autouse=True)
def no_reference_path(monkeypatch):
    monkeypatch.delattr(reference, "gemm")


def test_numpy_arrays_go_through_the_gpu_and_come_back():
    a, b = operands(40, 48, 64)
    c = gemm(a.cpu().numpy(), b.cpu().numpy())
    assert isinstance(c, np.ndarray) and c.dtype == np.float16
    check(torch.from_numpy(c).cuda(), a, b)


def test_a_reversed_numpy_slice_is_read_and_written_in_place():
    a, b = operands(40, 48, 64)
    old = random(40, 48)
    big = np.full((40, 100), 7, np.float16)
    c = big[::-1, :96:2]
    c[:] = old.cpu().numpy()
    assert gemm(a.cpu().numpy()[::-1], b.cpu().numpy(), c, beta=2) is c
    check(torch.from_numpy(c.copy()).cuda(), a.flip(0), b, beta=2, old_c=old)
    assert (big[:, 1::2] == 7).all() and (big[:, 96:] == 7).all()


def test_cpu_tensors_come_back_on_the_cpu():
    a, b = operands(40, 48, 64)
    c = gemm(a.cpu(), b.cpu())
    assert c.device.type == "cpu"
    check(c.cuda(), a, b)


def test_cupy_arrays_stay_in_order_with_cupy_s_stream():
    cupy = pytest.importorskip("cupy")
    a, b = operands(40, 48, 64)
    gemm(a, b)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs, given = cupy.zeros((40, 64), cupy.float16), cupy.zeros((40, 48), cupy.float16)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(SLEEP_CYCLES)  # A is not ready when gemm is called
            torch.from_dlpack(theirs).copy_(a)
        new = gemm(theirs, cupy.from_dlpack(b))
        assert gemm(theirs, cupy.from_dlpack(b), given) is given
        assert isinstance(new, cupy.ndarray)
        results = [each.get() for each in (given, new)]
    for result in results:
        check(torch.from_numpy(result).cuda(), a, b)


@pytest.mark.parametrize("is_per_thread", [False, True])
def test_cupy_waits_before_it_overwrites_an_input_of_a_tensor_s_product(is_per_thread):
    cupy = pytest.importorskip("cupy")
    a, b = operands(40, 48, 64)
    c = gemm(a, b).zero_()
    with cupy.cuda.Stream.ptds if is_per_thread else cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.asarray(a.cpu().numpy())
        theirs.copy().fill(1)  # so that CuPy has compiled it
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(SLEEP_CYCLES)
            gemm(theirs, b, c)
            new = gemm(theirs, b).get()
            torch.cuda._sleep(SLEEP_CYCLES)
            gemm(theirs, b, c)
        theirs.fill(1)
    torch.cuda.synchronize()
    check(c, a, b)
    check(torch.from_numpy(new).cuda(), a, b)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cupy_arrays_on_a_gpu_that_is_not_current():
    cupy = pytest.importorskip("cupy")
    a, b = operands(40, 48, 64)
    with cupy.cuda.Device(1):
        theirs = [cupy.asarray(each.cpu().numpy()) for each in (a, b)]
    c = gemm(*theirs)
    assert c.device.id == 1 and torch.cuda.current_device() == 0
    check(torch.from_numpy(c.get()).cuda(), a, b)


def test_jax_arrays_give_a_jax_array_and_cannot_be_written(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU support")
    a, b = operands(40, 48, 64)
    theirs = [jax.device_put(each.cpu().numpy()) for each in (a, b)]
    c = gemm(*theirs)
    assert isinstance(c, jax.Array) and c.devices() == theirs[0].devices()
    check(torch.from_numpy(np.array(c)).cuda(), a, b)
    with pytest.raises(TypeError, match="JAX array, which cannot be written"):
        gemm(*theirs, c)


@pytest.mark.parametrize(
    "shapes", [((64,), (64,)), ((40, 64), (64,)), ((64,), (3, 64, 8)), ((2, 1, 5, 64), (3, 64, 8))]
)
def test_matmul_is_cupy_s_own_operator(shapes):
    cupy = pytest.importorskip("cupy")
    a, b = (cupy.random.randint(-3, 4, shape).astype(cupy.float32) for shape in shapes)
    for _ in range(2):  # the second is a remembered call
        result = matmul(a, b)
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), a.get() @ b.get(), strict=True)


def test_a_repeated_cupy_call_keeps_its_place_on_cupy_s_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as own:
        a, ours = cupy.ones((64, 64), cupy.float32), torch.cuda.Stream()
        for value, late in enumerate((ours, ours, torch.cuda.ExternalStream(own.ptr)), 1):
            with torch.cuda.stream(late):
                torch.cuda._sleep(SLEEP_CYCLES)
            a.fill(value)
            with torch.cuda.stream(ours):
                c = matmul(a, a)
            a.fill(-7)
            assert (c.get() == 64 * value**2).all()


def test_repeated_cupy_calls_follow_their_arrays_and_scalars():
    cupy = pytest.importorskip("cupy")
    rows = cupy.random.randint(-3, 4, (3, 8, 4001)).astype(cupy.float32)
    c, bias = cupy.ones((8, 8), cupy.float32), cupy.arange(8, dtype=cupy.float32)
    for alpha, a in enumerate([*rows, *rows[:, ::-1]], 1):
        expected = alpha * a.get() @ rows[0].get().T + bias.get()
        np.testing.assert_array_equal(gemm(a, rows[0], alpha=alpha, bias=bias).get(), expected)
        expected -= c.get()
        assert gemm(a, rows[0], c, alpha=alpha, beta=-1, bias=bias) is c
        np.testing.assert_array_equal(c.get(), expected)
    gemm(c, c, c.copy())
    with pytest.raises(ValueError, match="overlap|share"):
        gemm(c, c, c)
