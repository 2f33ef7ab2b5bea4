"""What planning needs to know about a GPU."""

from dataclasses import dataclass, field
from functools import cache

import torch

from .dtypes import FNUZ_FP8, FP8, OCP_FP8, DType

KIB = 1024
# The most shared memory that one block may ask for, by compute capability.
SHARED_MEMORY = {
    (7, 5): 64 * KIB,
    (8, 0): 163 * KIB,
    (8, 6): 99 * KIB,
    (8, 7): 163 * KIB,
    (8, 9): 99 * KIB,
    (9, 0): 227 * KIB,
    (10, 0): 227 * KIB,
    (10, 3): 227 * KIB,
    (11, 0): 227 * KIB,
    (12, 0): 99 * KIB,
    (12, 1): 99 * KIB,
}
SMS_PER_GROUP, LEFT_OVER_SMS = 16, 12  # what clusters of over two blocks can count on, on Hopper
# What a flush must overwrite where HIP reports only one die's L2: eight of those, and the
# last-level cache behind them.
AMD_CACHES = dict.fromkeys(("gfx942", "gfx950"), (8 * 4 + 256) * KIB * KIB)


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    sms: int
    shared_memory: int  # bytes for one block
    l2_bytes: int
    memory_rate: float = field(default=3.35e6, kw_only=True)  # bytes in a microsecond, at peak

    @property
    def target(self) -> str:
        """The compiler's name for this GPU. wgmma needs Hopper's "a" variant."""
        major, minor = self.capability
        return f"sm_{major}{minor}" + ("a" if self.capability == (9, 0) else "")

    @property
    def fp8(self) -> tuple[DType, ...]:
        """The encodings that this GPU takes e4m3 and e5m2 bytes for."""
        return {"gfx90a": (), "gfx942": FNUZ_FP8}.get(self.target, OCP_FP8)

    def check_encodings(self, *dtypes: DType) -> None:
        """The instructions would read the bytes of another fp8 encoding as other numbers."""
        for dtype in dtypes:
            if dtype in FP8 and dtype not in self.fp8:
                own = " or ".join(f"{each} ({each.torch})" for each in self.fp8) or "fp16 or bf16"
                raise TypeError(f"{self.name} has no {dtype} ({dtype.torch}); convert to {own}")

    def clusters(self, size: int) -> int:
        """How many fit at once, a block to an SM. None can span two of the GPU's groups of SMs."""
        if size <= 2:
            return self.sms // size
        groups, rest = divmod(self.sms - LEFT_OVER_SMS, SMS_PER_GROUP)
        return max(1, groups * (SMS_PER_GROUP // size) + (rest // size if size <= 4 else 0))


@dataclass(frozen=True)
class AmdDevice(Device):
    arch: str

    @classmethod
    def of(cls, name: str, arch_name: str, compute_units: int, l2_bytes: int) -> "AmdDevice":
        arch = arch_name.partition(":")[0]  # features follow, as in "gfx942:sramecc+:xnack-"
        # No capability: PyTorch reports gfx90a as 9.0, which would read as Hopper.
        return cls(name, (0, 0), compute_units, 64 * KIB, AMD_CACHES.get(arch, l2_bytes), arch)

    @property
    def target(self) -> str:
        return self.arch


@cache
def describe(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return AmdDevice.of(gpu.name, gpu.gcnArchName, gpu.multi_processor_count, gpu.L2_cache_size)
    return Device(
        name=gpu.name,
        capability=(gpu.major, gpu.minor),
        sms=gpu.multi_processor_count,
        shared_memory=gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        l2_bytes=gpu.L2_cache_size,
        memory_rate=gpu.memory_clock_rate * gpu.memory_bus_width / 4000,  # kHz, bits, two a cycle
    )


def for_target(target: str) -> Device:
    """A stand-in for compiling without the GPU. Only launches depend on its SM count and L2."""
    if target.lower().startswith("gfx"):
        return AmdDevice.of(target, target.lower(), 304, 8 * KIB * KIB)
    known = {f"sm_{major}{minor}": (major, minor) for major, minor in SHARED_MEMORY}
    capability = known.get(target.lower().removesuffix("a"))
    if capability is None:
        raise ValueError(f"target {target!r} is unknown; use one of {', '.join(known)}")
    return Device(target, capability, 132, SHARED_MEMORY[capability], 50 * KIB * KIB)
