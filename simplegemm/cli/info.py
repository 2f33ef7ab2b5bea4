"""`simplegemm info`: the GPUs, versions and folders in use."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from .. import __version__, configs
from ..core import shipped
from ..core.device import KIB, Device, describe
from ..hip import toolchain
from ..jit import cache
from ..selection import calibration, tables

PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings", "numpy")
CUBLAS_PACKAGES = ("nvidia-cublas", "nvidia-cublas-cu12")  # whichever this torch came with


def info() -> None:
    """Show each GPU and its config, the versions in use, and the cache folder."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        print("GPU: none found, so gemm runs the CPU reference path")
    for index in range(count):
        _print_gpu(index, describe(index))
    for name, number in versions().items():
        print(f"{name}: {number}")
    if torch.version.hip:
        _print_rocm()
    print(f"Kernel cache: {cache.folder()}")
    print(f"User tuning tables: {tables.user_folder()}")
    print(f"Shipped costs: {shipped.TABLES}")
    print(f"Shipped suite: {shipped.SUITE}")


def versions() -> dict[str, str]:
    found = {
        "simplegemm": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        **{name: _installed(name) or "not installed" for name in PACKAGES},
        **{name: _installed(name) for name in CUBLAS_PACKAGES},
    }
    return {name: number for name, number in found.items() if number}


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _print_rocm() -> None:
    try:
        tools = toolchain.find()
        print(f"ROCm compiler: {tools.compiler} ({tools.version})")
        print(f"composable_kernel headers: {tools.ck_include}")
    except toolchain.ToolchainError as reason:
        print(f"ROCm compiler: not ready ({reason})")


def _print_gpu(index: int, gpu: Device) -> None:
    print(
        f"GPU {index}: {gpu.name}, {gpu.target}, {gpu.sms} SMs, "
        f"{gpu.shared_memory // KIB} KiB of shared memory, {gpu.l2_bytes / KIB**2:g} MiB of L2"
    )
    try:
        print(f"  config: {configs.family_of(gpu)}")
    except ValueError as reason:
        print(f"  config: none ({reason})")
    for folder in (tables.user_folder(), shipped.TABLES):
        if (costs := calibration.path_in(folder, gpu)).exists():
            print(f"  fitted costs: {costs}")
    for path in tables.search_paths(gpu):
        try:
            if entries := tables.read(path):
                print(f"  tuned problems: {len(entries)} in {path}")
        except (OSError, ValueError) as reason:
            print(f"  ignored table: {reason}")
