"""Writes the problems that a program meets as a suite file."""

import os
import warnings
from pathlib import Path

from ...core.problem import Problem

HEADER = b"class,dtype,batch,m,n,k,a_major,b_major,options\n"
MAX_BYTES = 2**20  # the largest suite that the commands read


class Record:
    """Appends each row at once, so ranks can share a file, and a killed program leaves it whole."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        with self.path.open("a+b") as file:
            file.seek(0)
            start = file.read(len(HEADER))
            if not start:
                file.write(HEADER)
            elif start.rstrip() != HEADER.rstrip():
                raise ValueError(f"{path} exists and is not a recorded suite; name another file")

    def add(self, problem: Problem) -> None:
        if not problem.k:
            return
        row = suite_row(problem).encode()
        try:
            with self.path.open("a+b") as file:
                file.seek(0)
                contents = file.read(MAX_BYTES)
                if row in contents.splitlines():
                    return
                # The file may have been edited or removed since the last row.
                before = b"\n" * (not contents.endswith(b"\n")) if contents else HEADER
                if len(contents + before + row) >= MAX_BYTES:
                    raise OSError(f"it has reached {MAX_BYTES >> 20} MiB, the limit of a suite")
                file.write(before + row + b"\n")
        except OSError as error:
            warnings.warn(f"simplegemm cannot add to {self.path}: {error}", RuntimeWarning, 1)


def suite_row(problem: Problem) -> str:
    dtype, other, output = problem.a.dtype, problem.b.dtype, problem.c.dtype
    scales = [scale for scale in (problem.scale_a, problem.scale_b) if scale]
    options = {
        "b_dtype": other != dtype and other,
        "out_dtype": output != dtype.default_output and output,
        "beta": problem.reads_c and 1,
        "activation": problem.activation,
        "scales": scales and ("row" if any(scale.strides[0] for scale in scales) else "tensor"),
        "precision": problem.precision,
    }
    words = ["bias"] * bool(problem.bias) + [f"{k}={v}" for k, v in options.items() if v]
    sizes = (problem.batch_count, problem.m, problem.n, problem.k)
    return ",".join(map(str, ("recorded", dtype, *sizes, *problem.layout, " ".join(words))))
