"""MFMA: one matrix product for the whole wave."""

import re

import numpy as np

from . import fp8
from .wave import LANES, TYPES

PATTERN = r"v_mfma_([fi]\d\d)_(32|16)x\2x(\d+)_?([a-z]\w+?)(_1k)?"


def input_types(instruction, name):
    """Of A and of B. The f8f6f4 instructions take theirs from two modifiers."""
    if name == "f8f6f4":
        assert instruction.modifiers.keys() <= {"cbsz", "blgp"}
        return [("fp8", "bf8")[int(instruction.modifiers.get(key, 0))] for key in ("cbsz", "blgp")]
    assert not instruction.modifiers
    return name.split("_") if "_" in name else [name, name]


def operand_matrix(wave, operand, type_name, size):
    """(size, K). Lane l holds a run of row l % size; that row goes on `size` lanes later."""
    data = wave.lane_bytes(operand)
    if type_name == "bf16":
        values = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif type_name in ("fp8", "bf8"):
        values = fp8.values(wave.target, type_name)[data]
    else:
        values = data.view(np.int8 if type_name == "i8" else TYPES[type_name])
    return values.reshape(LANES // size, size, -1).swapaxes(0, 1).reshape(size, -1).astype(float)


def execute(wave, instruction):
    sum_type, size, depth, inputs, _ = re.fullmatch(PATTERN, instruction.opcode).groups()
    size, dtype = int(size), TYPES[sum_type]
    destination, *factors, c = instruction.operands
    pairs = zip(factors, input_types(instruction, inputs), strict=True)
    a, b = (operand_matrix(wave, operand, type_name, size) for operand, type_name in pairs)
    assert a.shape == (size, int(depth))

    # Lane l holds column l % size. Its registers hold rows in runs of four (of one for fp64),
    # taking turns with the other lanes of that column.
    run = 1 if sum_type == "f64" else 4
    product = (a @ b.T).reshape(-1, LANES // size, run, size).swapaxes(1, 2).reshape(-1, LANES).T
    addend = wave.lane_bytes(c).view(dtype) if c.kind == "v" else wave.vector(c, sum_type)[:, None]
    total = (product + addend).astype(dtype, order="C")
    wave.registers(destination)[:] = total.view(np.uint32).T
