"""Loads a compiled kernel through the DSL's runtime library, without importing the DSL.

That import takes seconds, and changes the program's warning filters and exception hook.
"""

import ctypes
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

MINIMUM_DRIVER = "575.51.03"
# By the newest CUDA that a driver runs: the first that NVIDIA supports the DSL on, and the first
# that has the calls with which the DSL's launch code loads a kernel.
SUPPORTED_CUDA, WORKING_CUDA = (12, 9), (12, 8)
DRIVER_VERSION_FILE = Path("/sys/module/nvidia/version")
LOCATOR = "locate"  # the function that `compiler.object_file` adds to each kernel
SIGACTION_BYTES = 256  # more than the struct takes on any platform


def load(path: Path) -> Callable[..., None]:
    """The kernel's launch function. It stays loaded for the life of the process."""
    ffi, code = tvm_ffi(), path.read_bytes()
    module, locator, status = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int32()
    libraries = (ctypes.c_char_p * 1)(bytes(_library_path()))
    one, two, size = map(ctypes.c_size_t, (1, 2, len(code)))
    _call("Module_Create_From_Bytes", ctypes.byref(module), code, size, libraries, one)
    _call("Module_Get_Function", ctypes.byref(locator), module, LOCATOR.encode())
    arguments = (ctypes.c_void_p * 2)(None, ctypes.addressof(status))
    _call("Function_Run", locator, arguments, two)
    return ffi.Function.__from_extern_c__(arguments[0])


@cache
def tvm_ffi() -> ModuleType:
    """Importing it replaces the handler of SIGSEGV, such as faulthandler's, so that is put back."""
    libc, handler = ctypes.CDLL(None), ctypes.create_string_buffer(SIGACTION_BYTES)
    libc.sigaction(signal.SIGSEGV, None, handler)
    try:
        import tvm_ffi
    finally:
        libc.sigaction(signal.SIGSEGV, handler, None)
    return tvm_ffi


@cache
def check_driver() -> None:
    """On an old driver, every launch would fail with CUDA's "unknown error"."""
    cuda = driver_cuda()
    if cuda is None or cuda >= SUPPORTED_CUDA:
        return
    found = f"is for CUDA {cuda[0]}.{cuda[1]}"
    with suppress(OSError):
        found = f"is {DRIVER_VERSION_FILE.read_text().strip()}, which {found}"
    message = (
        f"simplegemm needs NVIDIA driver {MINIMUM_DRIVER} or newer, for CUDA "
        f"{SUPPORTED_CUDA[0]}.{SUPPORTED_CUDA[1]}. This machine's {found}."
    )
    if cuda < WORKING_CUDA:
        raise RuntimeError(message)
    warnings.warn(f"{message} Launches may fail.", stacklevel=1)


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None where there is no driver."""
    number = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


@cache
def toolkit() -> Path:
    """The DSL's folder for the CUDA that it compiles with: the newest that the driver runs."""
    package = find_spec("cutlass")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("simplegemm needs the package nvidia-cutlass-dsl")
    installed = sorted(Path(package.origin).parents[2].glob("cu[0-9][0-9]"))
    cuda = driver_cuda()
    usable = [each for each in installed if cuda is None or each.name <= f"cu{cuda[0]}"]
    return (usable or installed)[-1]


def _library_path() -> Path:
    return toolkit() / "lib" / "libcute_dsl_runtime.so"


def _call(name: str, *arguments: object) -> None:
    """`include/CuteDSLRuntime.h` in the toolkit's folder declares these functions."""
    library = ctypes.CDLL(str(_library_path()))
    if error := getattr(library, f"CuteDSLRT_{name}")(*arguments):
        library.CuteDSLRT_GetErrorString.restype = ctypes.c_char_p
        reason = library.CuteDSLRT_GetErrorString(error).decode()
        raise RuntimeError(f"the CuTe DSL's runtime could not load a kernel: {reason}")
