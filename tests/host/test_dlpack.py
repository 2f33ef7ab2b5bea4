"""Other libraries' arrays, through stand-ins. tests/gpu/test_arrays.py uses CuPy and JAX."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from simplegemm import gemm, matmul
from simplegemm.core import private_torch
from simplegemm.frontend import arrays, dlpack

pytestmark = pytest.mark.filterwarnings("ignore:.*reference path")


class Foreign:
    def __init__(self, array, **forced):
        self.array, self.forced = array, forced

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.forced)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class BeforeVersions(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def ones(*shape, is_writable=True):
    array = np.ones(shape, np.float32)
    array.flags.writeable = is_writable
    return array


@pytest.mark.parametrize("kind", [Foreign, BeforeVersions])
def test_a_writable_c_is_written_from_read_only_inputs(kind):
    a = Foreign(ones(4, 8, is_writable=False))
    assert (gemm(a, a, kind(ones(4, 4))).array == 8).all()


def test_a_c_that_is_read_only_or_exported_as_a_copy_is_refused():
    for c in (Foreign(ones(4, 4, is_writable=False)), Foreign(ones(4, 4), copy=True)):
        with pytest.raises(ValueError, match="C is read-only"):
            gemm(ones(4, 8), ones(4, 8), c)
        assert (c.array == 1).all()


@pytest.mark.parametrize(
    "shapes", [((8,), (8,)), ((5, 8), (8,)), ((8,), (3, 8, 2)), ((2, 1, 5, 8), (3, 8, 2))]
)
def test_matmul_follows_numpy_for_any_library_s_arrays(shapes):
    a, b = (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes)
    for result in (matmul(a, b), matmul(a, Foreign(b))):
        assert type(result) is type(a @ b)
        np.testing.assert_array_equal(result, a @ b, strict=True)


class OnSecondGpu:
    """Exports as a PyTorch tensor on cuda:1 does."""

    is_cuda, device = True, torch.device("cpu")

    def __init__(self, cuda):
        self.cuda = cuda

    def get_device(self):
        return 1

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, *, stream):
        if self.cuda.current != 1 or stream == 2:
            raise BufferError
        return stream


class Library:
    """An array, and its library, which imports on the given stream."""

    def __init__(self, stream):
        self.stream, self.imports = stream, 0

    def __array_namespace__(self):
        return self

    def from_dlpack(self, array):
        self.imports += 1
        return array.__dlpack__(stream=self.stream)


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(current=0, handle=0, ours=Mock(), external=Mock())

    @contextmanager
    def device(index):
        state.current = index
        yield
        state.current = 0

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: state.ours)
    monkeypatch.setattr(torch.cuda, "ExternalStream", state.external)
    monkeypatch.setattr(private_torch, "current_device", lambda: state.current)
    monkeypatch.setattr(private_torch, "current_stream", lambda index: state.handle)
    return state


def test_a_result_is_exported_from_its_own_device(cuda):
    assert dlpack.as_kind_of(Library(stream=77), OnSecondGpu(cuda)) == 77


def test_a_per_thread_default_stream_waits_for_ours(cuda):
    assert dlpack.as_kind_of(Library(stream=2), OnSecondGpu(cuda)) == -1
    cuda.external.assert_called_once_with(2)
    cuda.external().wait_stream.assert_called_once_with(cuda.ours)


@pytest.mark.parametrize("position", [0, 1, 3])
def test_the_library_of_any_operand_waits_although_c_is_a_tensor(cuda, position):
    given = [torch.ones(1) for _ in range(4)]
    given[position] = library = Library(stream=None)
    arrays.deliver(given[2], tuple(given), {"A": OnSecondGpu(cuda)})
    assert library.imports == 1 and not cuda.ours.synchronize.called


def test_the_host_waits_for_a_library_that_cannot_import(cuda):
    c = torch.ones(1)
    arrays.deliver(c, (Foreign(ones(1)), c, c), {"A": OnSecondGpu(cuda)})
    cuda.ours.synchronize.assert_called_once()


@pytest.mark.parametrize(("ours", "theirs", "passed"), [(0, 1, -1), (77, 77, -1), (77, 1, 1)])
def test_a_result_waits_for_an_event_only_on_another_stream(
    cuda, monkeypatch, ours, theirs, passed
):
    monkeypatch.setattr(dlpack, "to_dlpack", lambda tensor: -1)
    cuda.current, cuda.handle = 1, ours
    assert dlpack.as_kind_of(Library(stream=theirs), OnSecondGpu(cuda)) == passed


@pytest.mark.parametrize(("current", "ours", "passed"), [(1, 0, 1), (1, 77, 77), (0, 77, 77)])
def test_an_array_is_exported_to_our_stream_from_its_own_device(cuda, current, ours, passed):
    class Exporter(OnSecondGpu):
        def __dlpack__(self, *, stream, **options):
            assert (cuda.current, stream) == (1, passed)
            return ones(3).__dlpack__(**options)

    cuda.current, cuda.handle = current, ours
    assert dlpack.view(Exporter(cuda), is_written=True).tolist() == [1, 1, 1]
