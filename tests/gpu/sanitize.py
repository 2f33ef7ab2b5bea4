"""Runs each kernel family on ragged shapes under compute-sanitizer's memcheck and racecheck.

    python -m tests.gpu.sanitize [FAMILY-TYPE | FAMILY-layers | direct ...]

Operands are made and checked on the CPU, so that the tools watch no kernels but ours.
"""

import os
import subprocess
import sys
from dataclasses import replace

from simplegemm.benchmark.cases import Case
from simplegemm.benchmark.layer_cases import LayerCase
from simplegemm.benchmark.tuning import normalized
from simplegemm.cli.prepare import compile_plans
from simplegemm.configs import Direct, Sm89
from simplegemm.core import device, dtypes

from . import harness

TOOLS = ("memcheck", "racecheck")
ALIGNED_SIZES = [(1, 72, 528), (255, 264, 272), (257, 136, 48)]
UNALIGNED_SIZE = (129, 131, 77)
DIRECT_SIZES = [(1001, 3, 3, 3), (1, 1001, 16, 16), (1, 1, 1, 100_003), (1, 1, 264, 520)]


def cases(wanted):
    for family in filter(harness.runs_here, harness.FAMILIES):
        for kind in harness.KINDS:
            name = f"{family.__name__}-{kind}"
            # Sm89 runs Sm80's code but for fp8, and bf16 and c128 differ only in an atom.
            repeats = family is Sm89 and kind.dtype not in dtypes.FP8
            repeats |= kind.dtype in (dtypes.BF16, dtypes.C128)
            if (name in wanted if wanted else not repeats) and harness.supports(
                family(), *kind[:2]
            ):
                yield from _cases_of(family(), kind)
        if f"{family.__name__}-layers" in wanted if wanted else family is not Sm89:
            yield from _layers_of(family())
    if "direct" in wanted or not wanted:
        for dtype in (dtypes.FP16, dtypes.FP32, dtypes.C64):
            for batch, *sizes in DIRECT_SIZES:
                yield Case(dtype, *sizes, batch, config=Direct())


def _layers_of(family):
    """With few rows and with many, which take different kernels."""
    for m in (9, 333):
        like = LayerCase(dtypes.FP16, m, 136, 272, config=family)
        gated = replace(like, gate=True, activation="silu")
        yield from (gated, replace(like, epilogue="residual"), replace(gated, groups=7))
        yield replace(like, m=136, k=m, layout="mn", k_groups=7)
        yield from (replace(like, weights="int4"), replace(gated, weights="mxfp4", groups=7))
        yield replace(like, dtype=dtypes.E4M3, scales="block", groups=7)
    yield Case(dtypes.FP64, *UNALIGNED_SIZE, precision="ozaki", config=family)


def _cases_of(family, kind):
    """For fp16 every kernel, with its splits. For the other types, one of each kernel class."""
    is_fp16 = kind.dtype == dtypes.FP16
    found = harness.candidates(family, kind, 63, 63, 2047)
    whole = {each.compiled: each for each in found[::-1] if each.split_k == 1}.values()
    whole = list(whole)[::-1]
    if not is_fp16:
        whole = {config.kernel_class: config for config in whole[::-1]}.values()
    for config in whole:
        scales = "row" if kind.dtype.size == 1 else None
        like = Case(m=1, n=1, k=1, config=config, scales=scales, **kind._asdict())
        yield from (replace(like, m=m, n=n, k=k) for m, n, k in ALIGNED_SIZES)
        if is_fp16 or not config.partition.is_persistent:
            m, n, k = UNALIGNED_SIZE
            fused = replace(like, m=m, n=n, k=k, batch=2, beta=0.5, bias=True)
            lacks_registers = config.why_not(normalized(fused), device.describe(0))
            if not config.partition.transposes:
                yield replace(fused, beta=0) if lacks_registers else fused
    shared = [config for config in found if config.split_k == 3 or config.partition.stream_k]
    for config in {(each.kernel_class, each.split_k): each for each in shared}.values():
        if is_fp16:
            yield Case(kind.dtype, 100, 136, 1040, config=config)
    if is_fp16 or kind.dtype == dtypes.INT8:
        yield Case(kind.dtype, 67, 131, 45, layout="mn", config=family)
        yield Case(kind.dtype, 72, 136, 45, layout="mn", config=family)


def _on_gpu(value):
    if isinstance(value, tuple):
        return tuple(map(_on_gpu, value))
    return value.to("cuda") if hasattr(value, "to") else value


def launch_all(wanted):
    count = 0
    for case in cases(wanted):
        data = case.operands("cpu")

        def on_gpu(case=case, data=data):
            data.c.copy_(case.ours(type(data)._make(map(_on_gpu, data)))())

        case.verify(data, on_gpu)
        count += 1
    print(f"{count} products are right", flush=True)


def main(wanted):
    plans = [case.plan() for case in cases(wanted)]
    if not plans:
        sys.exit(f"nothing is named {wanted}; name a family and a type, as in Sm90-fp16")
    compile_plans(plans, device.describe(0).target)
    script = f"import sys, {__spec__.name} as here; here.launch_all(sys.argv[1:])"
    # Without torch's cache, every tensor is an allocation whose end memcheck knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # Python's CUDA bindings probe for driver functions, which is no error of a kernel.
    options = ["--error-exitcode=1", "--print-limit=10", "--report-api-errors=no"]
    runs = {
        tool: subprocess.Popen(
            ["compute-sanitizer", f"--tool={tool}", f"--prefix={tool}:", *options]
            + [sys.executable, "-c", script, *wanted],
            env=environment,
        )
        for tool in TOOLS
    }
    if failed := [tool for tool, run in runs.items() if run.wait()]:
        sys.exit(f"{' and '.join(failed)} failed")


if __name__ == "__main__":
    main(sys.argv[1:])
