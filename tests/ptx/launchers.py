"""Calls the real launch code, and catches what it hands to the CUDA runtime or driver."""

import ctypes
from functools import cache
from types import SimpleNamespace

from cuda.bindings import driver as cuda

from simplegemm.jit import driver, runtime

from . import builds
from .program import Program, Shape, Triple

CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 4, 6  # of cudaLaunchAttributeID
Arguments = ctypes.POINTER(ctypes.c_void_p)


class Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_uint32 * 16))


class Config(ctypes.Structure):
    """cudaLaunchConfig_t"""

    _fields_ = (
        ("grid", Triple),
        ("block", Triple),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )

    def shape(self):
        # An id has 32 bits, and the padding after it is not cleared.
        given = {each.id % 2**32: each.value for each in self.attributes[: self.attribute_count]}
        cluster = tuple(given.get(CLUSTER_DIMENSION, (1, 1, 1))[:3])
        assert CLUSTER_DIMENSION not in given or cluster != (1, 1, 1), "clusters of one are slow"
        is_early = bool(given.get(PROGRAMMATIC_SERIALIZATION, [0])[0])
        return Shape(tuple(self.grid), tuple(self.block), self.shared_bytes, cluster, is_early)


OnLaunch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Config), ctypes.c_char_p, Arguments)
load_program = cache(Program)


def load_kernel(gpu, spec, target):
    """In place of `jit.kernels._load`."""
    if spec.turing:
        return driver.PtxKernel(builds.turing_file(spec))
    ptx, function = builds.compiled(spec, target).ptx, _host_function(spec, target)

    def launch(*values):
        failures = []

        @OnLaunch
        def on_launch(config, name, arguments):
            try:
                gpu.run(load_program(ptx, name.decode()), config.contents.shape(), arguments)
            except BaseException as failure:  # ctypes would only print it
                failures.append(failure)
            return 0

        with gpu.lock:
            builds.machine().connect_launches(on_launch)
            function(*values)
        if failures:
            failures[0].add_note(repr(spec))
            raise failures[0]

    return launch


@cache
def _host_function(spec, target):
    ffi, compiled = runtime.tvm_ffi(), builds.compiled(spec, target)
    function = builds.host_library(compiled.host_code)[f"__tvm_ffi_{compiled.function}"]
    return ffi.Function.__from_extern_c__(ctypes.cast(function, ctypes.c_void_p).value)


def stand_in_driver(gpu):
    """In place of the `driver` that jit/driver.py launches Turing's kernels through."""
    success = cuda.CUresult.CUDA_SUCCESS

    def launch(program, *values):
        *sizes, shared_bytes, _, arguments, _ = values
        shape = Shape(tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes)
        gpu.run(program, shape, ctypes.cast(arguments, Arguments))
        return (success,)

    idle = (
        "cuCtxPushCurrent cuCtxPopCurrent cuDeviceGet cuDevicePrimaryCtxRetain cuFuncSetAttribute"
    )
    return SimpleNamespace(
        **dict.fromkeys([*idle.split(), "cuFuncSetAttribute"], lambda *_: (success, 0)),
        cuModuleLoadData=lambda text: (success, text.decode().rstrip("\0")),
        cuModuleGetFunction=lambda ptx, name: (success, load_program(ptx, name.decode())),
        cuLaunchKernel=launch,
        CUresult=cuda.CUresult,
        CUfunction_attribute=cuda.CUfunction_attribute,
    )
