"""One PTX kernel, loaded into the machine and launched as a GPU would launch it."""

import ctypes
import math
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from simplegemm.jit.cache import digest

from . import builds, faults
from .allocations import Allocation
from .assembly import SHARED_START, Entry
from .listing import listing

MAX_THREADS, MAX_CLUSTER, MAX_GRID = 1024, 16, (2**31 - 1, 2**16 - 1, 2**16 - 1)
REGISTERS_IN_SM, THREADS_IN_SM = 2**16, 2048
# Blocks can wait for each other only through these. Without them, one cluster runs at a time.
POLLS = re.compile(r"atom|ld\..*(acquire|relaxed|volatile|cv)\b")
Triple = ctypes.c_uint32 * 3


class Shape(NamedTuple):
    """Of a launch."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    may_start_early: bool = False  # by programmatic dependent launch


class Launch(ctypes.Structure):
    """As in machine.hpp."""

    _fields_ = (
        *((name, Triple) for name in ("grid", "block", "cluster")),
        ("shared_bytes", ctypes.c_uint32),
        ("dynamic_shared_bytes", ctypes.c_uint32),
        ("local_bytes", ctypes.c_uint32),
        ("registers", ctypes.c_uint32),
        ("resident_clusters", ctypes.c_uint32),
        ("may_start_early", ctypes.c_uint32),
        ("seed", ctypes.c_uint32),
        ("seconds", ctypes.c_uint32),
        ("allocation_count", ctypes.c_uint32),
        ("allocations", ctypes.POINTER(Allocation)),
    )


class Program:
    def __init__(self, ptx, name=None):
        self.ptx, self.entry = ptx, Entry(ptx, name)
        load = builds.machine().load_program
        load.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(load(listing(self.entry).encode()))
        self._polls = any(POLLS.match(each.opcode) for each in self.entry.instructions)
        self._sets_registers = "setmaxnreg" in ptx

    def run(self, gpu, shape, arguments):
        """`arguments` holds the address of each parameter's value."""
        entry, shared_bytes = self.entry, self.entry.shared_bytes + shape.dynamic_shared_bytes
        self._check(shape, shared_bytes, gpu.device)
        for at, (address, size) in enumerate(entry.parameters):
            ctypes.memmove(address, arguments[at], size)
        table = gpu.allocations.table(entry.constants)
        launch = Launch(
            grid=Triple(*shape.grid),
            block=Triple(*shape.block),
            cluster=Triple(*shape.cluster),
            shared_bytes=shared_bytes,
            dynamic_shared_bytes=shape.dynamic_shared_bytes,
            local_bytes=entry.local_bytes,
            registers=self._registers(shape),
            resident_clusters=self._resident_clusters(gpu, shape, shared_bytes),
            may_start_early=shape.may_start_early,
            seed=gpu.seed,
            seconds=gpu.seconds,
            allocation_count=len(table),
            allocations=table,
        )
        message = ctypes.create_string_buffer(2**14)
        room = ctypes.c_size_t(len(message))
        kind = builds.machine().run_program(self._handle, ctypes.byref(launch), message, room)
        gpu.allocations.record_writes(table)
        if kind >= 0:
            path = Path(tempfile.gettempdir(), f"simplegemm-{digest(self.ptx)[:8]}.ptx")
            path.write_text(self.ptx)
            text = faults.with_source(message.value.decode(), self.ptx)
            raise faults.KINDS[kind](f"{text}\nof {path}, launched with {shape}")

    def _check(self, shape, shared_bytes, device):
        required = self.entry.directives.get("reqntid", shape.block)
        refusals = {
            "an empty or oversized grid": not all(
                0 < size <= limit for size, limit in zip(shape.grid, MAX_GRID, strict=True)
            ),
            "too many threads": math.prod(shape.block) > MAX_THREADS,
            f"a block that is not {required}": math.prod(required) != math.prod(shape.block),
            f"{shared_bytes} bytes of shared memory": shared_bytes > device.shared_memory,
            "too large a cluster": math.prod(shape.cluster) > MAX_CLUSTER,
            "a grid that is not whole clusters": any(
                not part or whole % part
                for whole, part in zip(shape.grid, shape.cluster, strict=True)
            ),
        }
        for reason in filter(refusals.get, refusals):
            raise faults.IllegalUseError(f"{device.target} cannot launch {reason}: {shape}")

    def _registers(self, shape):
        """That each thread starts with, if the kernel uses setmaxnreg."""
        (blocks,) = self.entry.directives.get("minnctapersm", [1])
        (limit,) = self.entry.directives.get("maxnreg", [255])
        return min(limit, REGISTERS_IN_SM // (blocks * math.prod(shape.block))) // 8 * 8

    def _resident_clusters(self, gpu, shape, shared_bytes):
        if not self._polls:
            return 1
        threads, device = math.prod(shape.block), gpu.device
        blocks_in_sm = min(
            (device.shared_memory + SHARED_START) // (shared_bytes + SHARED_START),
            THREADS_IN_SM // threads,
            REGISTERS_IN_SM // (threads * (self._registers(shape) if self._sets_registers else 1)),
        )
        return max(1, (device.sms - gpu.busy_sms) * blocks_in_sm // math.prod(shape.cluster))
