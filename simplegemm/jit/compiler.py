"""Runs the CuTe DSL's compiler. No GPU is needed. Only the compile server imports this."""

import importlib
import inspect
import platform
import tempfile
from pathlib import Path
from typing import Any

from cutlass import cute
from cutlass._mlir import ir

from ..core.device import for_target
from ..kernels.base import Kernel
from ..kernels.entry import Entry
from ..kernels.interface import Spec, WithPointers
from .runtime import LOCATOR

# The runtime library finds a function by these three constants, and cannot call TVM-FFI's kind.
# So this one is added, to write the address of that function into its first argument.
LOCATOR_SOURCE = """
llvm.mlir.global constant @{locator}_version("1.1\\00")
llvm.mlir.global constant @{locator}_kernel_info("{{}}\\00")
llvm.mlir.global constant @{locator}_function_name("__cute_internal_{entry}_{locator}\\00")
llvm.func @{locator}(%arguments: !llvm.ptr) {{
  %address = llvm.mlir.addressof @__tvm_ffi_{entry} : !llvm.ptr
  llvm.store %address, %arguments : !llvm.ptr, !llvm.ptr
  llvm.return
}}
"""
BASELINE_CPUS = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}


def make_kernel(spec: Spec, target: str) -> Any:
    if isinstance(spec, WithPointers):
        kernel = make_kernel(spec.spec, target)
        kernel.follows_pointers = True
        return kernel
    path, _, name = f".{spec.kernel_class}".rpartition(".")  # a leading dot leaves the package
    module = importlib.import_module(path, "simplegemm.kernels")
    return getattr(module, name)(spec, for_target(target).capability)


def compile_kernel(spec: Spec, target: str, options: str = "") -> Any:
    kernel = make_kernel(spec, target)
    if isinstance(kernel, Kernel):
        kernel = Entry(kernel)
        examples = kernel.examples()
    else:  # a step of the ladder, which takes plain numbers and a stream
        *numbers, _ = inspect.signature(kernel.__call__).parameters.values()
        examples = [*(each.annotation(0) for each in numbers), cute.runtime.make_fake_stream()]
    return cute.compile(
        kernel, *examples, options=f"--enable-tvm-ffi --gpu-arch {target} {options}"
    )


def object_file(spec: Spec, target: str) -> bytes:
    """The kernel and its launch code, ready for `runtime.load`."""
    compiled = compile_kernel(spec, target)
    compiled.ir_module = _with_locator(compiled.ir_module, compiled.function_name)
    _for_any_cpu(compiled.ir_module)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernel.o")
        compiled.export_to_c(str(path), function_name=compiled.function_name)
        return path.read_bytes()


def _with_locator(module: Any, entry: str) -> Any:
    body = str(module).rstrip().removesuffix("}")
    locator = LOCATOR_SOURCE.format(locator=LOCATOR, entry=entry)
    return ir.Module.parse(body + locator + "}", module.context)


def _for_any_cpu(module: Any) -> None:
    """The DSL tunes launch code to the CPU that builds it, but a cache may be copied or shared."""
    cpu, feature = BASELINE_CPUS[platform.machine()]
    with module.context:
        features = ir.Attribute.parse(f'#llvm.target_features<["{feature}"]>')
        for function in module.body.operations:
            if function.operation.name == "llvm.func":
                function.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                function.attributes["target_features"] = features
