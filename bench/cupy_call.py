"""The host time of a small product of CuPy's arrays, beside CuPy's own operator.

python bench/cupy_call.py
"""

from contextlib import nullcontext

import cupy

from simplegemm import gemm, matmul
from simplegemm.benchmark.timing import host_time


def main() -> None:
    a = cupy.random.rand(64, 64, dtype=cupy.float32)
    calls = {"a @ a": lambda: a @ a, "matmul": lambda: matmul(a, a), "gemm": lambda: gemm(a, a)}
    for place, stream in (("default", nullcontext()), ("its own", cupy.cuda.Stream())):
        with stream:
            for name, call in calls.items():
                call()
                print(f"{name} on {place} stream: {host_time(call):.1f} us")


if __name__ == "__main__":
    main()
