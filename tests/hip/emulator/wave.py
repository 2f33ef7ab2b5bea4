"""The registers of one wave of 64 lanes."""

import numpy as np

from .code_object import parse_operand

LANES = 64
POISON = 0xFFFFFFFF  # a NaN in every float type, so a value that nothing wrote shows in C
EXEC, VCC = parse_operand("exec"), parse_operand("vcc")
TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "i": "i", "f": "f"}.items()
    for bits in (16, 32, 64)
}


def to_lanes(mask):
    return np.unpackbits(np.array([mask], np.uint64).view(np.uint8), bitorder="little").view(bool)


def to_mask(lanes):
    return int(np.packbits(lanes, bitorder="little").view(np.uint64)[0])


def bits_of(values):
    return values.view(f"u{values.itemsize}")


class Wave:
    def __init__(self, target, memory, lds):
        self.target, self.memory, self.lds = target, memory, lds
        self.scalars = [POISON] * 128
        self.vectors = np.full((512, LANES), POISON, np.uint32)
        self.scc = False
        self.set_scalar(EXEC, 2**LANES - 1)

    def scalar(self, operand, type_name="u64"):
        """A scalar register or a constant, as a Python integer."""
        bits = int(type_name[1:])
        if operand.kind == "s":
            words = self.scalars[operand.value : operand.value + operand.count]
            value = sum(word << 32 * place for place, word in enumerate(words))
        elif isinstance(operand.value, float):
            value = int(bits_of(np.array(operand.value, TYPES[f"f{bits}"])))
        else:
            value = operand.value
        value %= 2**bits
        return value - 2**bits if type_name[0] == "i" and value >> bits - 1 else value

    def set_scalar(self, operand, value):
        for place in range(operand.count):
            self.scalars[operand.value + place] = value >> 32 * place & 0xFFFFFFFF
        if operand.value >= EXEC.value:
            self.active = to_lanes(self.scalar(EXEC))

    def registers(self, operand):
        return self.vectors[operand.value : operand.value + operand.count]

    def lane_bytes(self, operand):
        """(lane, byte)"""
        return self.registers(operand).T.copy().view(np.uint8)

    def set_lane_bytes(self, operand, values):
        np.copyto(self.registers(operand), values.view(np.uint32).T, where=self.active)

    def vector(self, operand, type_name):
        """Any operand, as one value for each lane."""
        dtype = TYPES[type_name]
        if type_name == "f64" and operand.is_literal:  # its 32 bits are the upper half
            bits = np.full(LANES, operand.value % 2**32 << 32, np.uint64)
        elif operand.kind != "v":
            bits = np.full(LANES, self.scalar(operand, f"u{type_name[1:]}"), f"u{dtype.itemsize}")
        elif dtype.itemsize == 8:
            bits = self.lane_bytes(operand).view(np.uint64)[:, 0]
        else:
            bits = self.vectors[operand.value].astype(f"u{dtype.itemsize}")
        return bits.view(dtype)

    def set_vector(self, operand, values):
        if values.itemsize == 8:
            self.set_lane_bytes(operand, values[:, None])
        else:
            np.copyto(self.vectors[operand.value], bits_of(values), where=self.active)

    def set_mask(self, operand, lanes):
        self.set_scalar(operand, to_mask(lanes & self.active))
