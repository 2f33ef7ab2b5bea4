"""Runs a kernel's grid: block after block, and a block's waves in turns between barriers."""

import ctypes
import re
from functools import cache
from itertools import product, zip_longest

import numpy as np

from . import matrix_unit, memory_unit, scalar_unit, vector_unit
from .code_object import Operand
from .wave import LANES, Wave

UNITS = {
    r"s_(nop|waitcnt|setprio)$": lambda wave, instruction: None,
    r"s_load_dword": memory_unit.scalar_load,
    r"(buffer|global)_(load|store)_": memory_unit.global_access,
    r"ds_(read|write)": memory_unit.lds_access,
    r"v_mfma_": matrix_unit.execute,
    **vector_unit.FAMILIES,
    r"v_": vector_unit.plain,
    r"s_": scalar_unit.execute,
}
# What a kernel may ask for in its first scalar registers, in the hardware's order, with sizes.
USER_REGISTERS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
}


@cache
def unit_for(opcode):
    for pattern, unit in UNITS.items():
        if re.match(pattern, opcode):
            return unit
    raise NotImplementedError(opcode)


def run_wave(kernel, wave):
    """Yields at each barrier."""
    address = kernel.entry
    while (instruction := kernel.code[address]).opcode != "s_endpgm":
        address += instruction.size
        try:
            if instruction.opcode == "s_barrier":
                yield
            elif is_taken := scalar_unit.BRANCHES.get(instruction.opcode):
                address += 4 * wave.scalar(instruction.operands[0], "i16") * is_taken(wave)
            else:
                assert vector_unit.UNMODELLED.isdisjoint(instruction.modifiers)
                unit_for(instruction.opcode)(wave, instruction)
        except Exception as error:
            raise type(error)(f"{error}, in `{instruction.text}`") from error


def start_wave(kernel, memory, lds, arguments_address, block, first_thread):
    wave = Wave(kernel.target, memory, lds)
    wave.vectors[0] = first_thread + np.arange(LANES)
    register = 0
    for name, count in USER_REGISTERS.items():
        if name == "kernarg_segment_ptr":
            wave.set_scalar(Operand("s", register, count), arguments_address)
        register += count * kernel.descriptor.get(f"user_sgpr_{name}", 0)
    for axis, index in zip("xyz", block, strict=True):
        if kernel.descriptor[f"system_sgpr_workgroup_id_{axis}"]:
            wave.scalars[register] = index
            register += 1
    return run_wave(kernel, wave)


def pack_arguments(kernel, pointers, grid, threads):
    """The kernel's own arguments, then the launch sizes that the runtime appends."""
    hidden = {f"hidden_block_count_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    hidden |= {"hidden_group_size_x": threads, "hidden_group_size_y": 1, "hidden_group_size_z": 1}
    # Scalar loads may run past the last argument, within its cache line.
    packed = np.zeros(kernel.metadata["kernarg_segment_size"] + 64, np.uint8)
    for index, (offset, size, kind) in enumerate(kernel.arguments):
        if kind.startswith("hidden"):
            value = hidden.get(kind, 0).to_bytes(size, "little")
        else:
            value = ctypes.string_at(pointers[index], size)
        packed[offset : offset + size] = list(value)
    return packed


def run_grid(kernel, grid, threads, argument_pointers, ranges):
    """`ranges` are the addresses and sizes of all the memory that the kernel may touch."""
    assert threads % LANES == 0 and threads <= kernel.metadata["max_flat_workgroup_size"]
    arguments = pack_arguments(kernel, argument_pointers, grid, threads)
    memory = memory_unit.Memory([(arguments.ctypes.data, arguments.size), *ranges])
    with np.errstate(all="ignore"):
        for block in product(*map(range, grid)):
            lds = memory_unit.Lds(kernel.metadata["group_segment_fixed_size"])
            waves = [
                start_wave(kernel, memory, lds, arguments.ctypes.data, block, first_thread)
                for first_thread in range(0, threads, LANES)
            ]
            for _ in zip_longest(*waves):
                pass
