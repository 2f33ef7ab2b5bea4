"""The v_ instructions: one value for each lane."""

import ctypes
import operator
import re

import numpy as np

from . import fp8
from .scalar_unit import COMPARISONS
from .wave import LANES, TYPES, bits_of, to_lanes


def fma(a, b, c):
    return a.astype(np.float64) * b + c


# The math library's fp64 functions count on an fma that rounds once, and NumPy has none.
C_FMA = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL("libm.so.6")))
exact_fma = np.vectorize(C_FMA, otypes=[float])


def saturate(dtype):
    limits = np.iinfo(dtype)
    return lambda a: np.nan_to_num(a.astype(np.float64)).clip(limits.min, limits.max)


def permute(high, low, selectors):
    constants = np.tile(np.array([0, 0xFFFFFF00], np.uint32), (LANES, 1))  # 12 is 0, 13 up 0xFF
    table = np.column_stack([low, high, constants]).view(np.uint8)
    chosen = np.minimum(selectors.view(np.uint8).reshape(LANES, 4), 13)
    assert not np.isin(chosen, (8, 9, 10, 11)).any(), "sign selectors are not modelled"
    return np.take_along_axis(table, chosen, axis=1).view(np.uint32)[:, 0]


def to_bf16(values):
    bits = bits_of(values)
    return np.where(np.isnan(values), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def to_f16(values):
    return bits_of(values.astype(np.float16)).astype(np.uint32)


def to_f16_towards_zero(values):
    return to_f16(values) - (abs(values.astype(np.float16)) > abs(values))


def truth_table(table, *inputs):
    terms = (
        np.bitwise_and.reduce([x if row >> 2 - i & 1 else ~x for i, x in enumerate(inputs)])
        for row in range(8)
        if table >> row & 1
    )
    return sum(terms, np.zeros_like(inputs[0]))


def low_24(values):
    return values << 8 >> 8


# The types of the result and of the sources (the last one repeats), then the operations.
OPERATIONS_BY_TYPE = {
    "u32 u32": {
        "mov_b32": lambda a: a,
        "accvgpr_mov_b32": lambda a: a,
        "accvgpr_read_b32": lambda a: a,
        "accvgpr_write_b32": lambda a: a,
        "not_b32": operator.invert,
        "and_b32": operator.and_,
        "or_b32": operator.or_,
        "xor_b32": operator.xor,
        "or3_b32": lambda a, b, c: a | b | c,
        "and_or_b32": lambda a, b, c: a & b | c,
        "xad_u32": lambda a, b, c: (a ^ b) + c,
        "add_u32": operator.add,
        "add3_u32": lambda a, b, c: a + b + c,
        "sub_u32": operator.sub,
        "subrev_u32": lambda a, b: b - a,
        "mul_lo_u32": operator.mul,
        "mul_hi_u32": lambda a, b: a.astype(np.uint64) * b >> 32,
        "mul_u32_u24": lambda a, b: low_24(a) * low_24(b),
        "mad_u32_u24": lambda a, b, c: low_24(a) * low_24(b) + c,
        "lshlrev_b32": lambda shift, a: a << shift % 32,
        "lshrrev_b32": lambda shift, a: a >> shift % 32,
        "lshl_add_u32": lambda a, shift, b: (a << shift % 32) + b,
        "lshl_or_b32": lambda a, shift, b: a << shift % 32 | b,
        "add_lshl_u32": lambda a, b, shift: a + b << shift % 32,
        "alignbit_b32": lambda a, b, shift: (a.astype(np.uint64) << 32 | b) >> shift % 32,
        "bfe_u32": lambda a, first, width: a >> first % 32 & (1 << width % 32) - 1,
        "bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
        "bfrev_b32": lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)),
        "perm_b32": permute,
    },
    "i32 i32": {
        "ashrrev_i32": lambda shift, a: a >> shift % 32,
        "bfe_i32": lambda a, first, width: a << 32 - first - width >> 32 - width,
        "max_i32": np.maximum,
        "min_i32": np.minimum,
        "mul_i32_i24": lambda a, b: low_24(a) * low_24(b),
        "mad_i32_i24": lambda a, b, c: low_24(a) * low_24(b) + c,
    },
    "u16 u16": {
        "add_u16": operator.add,
        "sub_u16": operator.sub,
        "lshlrev_b16": lambda shift, a: a << shift % 16,
        "lshrrev_b16": lambda shift, a: a >> shift % 16,
    },
    "i16 i16": {"ashrrev_i16": lambda shift, a: a >> shift % 16},
    "f32 f32": {
        "add_f32": operator.add,
        "sub_f32": operator.sub,
        "mul_f32": operator.mul,
        "max_f32": np.fmax,
        "fma_f32": fma,
        "fmaak_f32": fma,
        "fmamk_f32": fma,
        "fmac_f32": fma,
        "exp_f32": np.exp2,
        "rcp_f32": np.reciprocal,
        "rcp_iflag_f32": np.reciprocal,
        "rndne_f32": np.rint,
    },
    "f64 f64": {
        "add_f64": operator.add,
        "mul_f64": operator.mul,
        "fma_f64": exact_fma,
        "fmac_f64": exact_fma,
        "rcp_f64": np.reciprocal,
        "rndne_f64": np.rint,
        # A division ends with these two. The last has both of its operands, so it divides them.
        "div_fmas_f64": exact_fma,
        "div_fixup_f64": lambda quotient, divisor, dividend: dividend / divisor,
    },
    "f64 f64 i32": {"ldexp_f64": np.ldexp},
    "f64 f32": {"cvt_f64_f32": lambda a: a},
    "f64 i32": {"cvt_f64_i32": lambda a: a},
    "i32 f64": {"cvt_i32_f64": saturate(np.int32)},
    "f32 f32 i32": {"ldexp_f32": np.ldexp},
    "f32 f16": {"cvt_f32_f16": lambda a: a},
    "f16 f32": {"cvt_f16_f32": lambda a: a},
    "f32 u32": {"cvt_f32_u32": lambda a: a},
    "f32 i32": {"cvt_f32_i32": lambda a: a},
    "i32 f32": {"cvt_i32_f32": saturate(np.int32)},
    "u32 f32": {
        "cvt_u32_f32": saturate(np.uint32),
        "cvt_pk_bf16_f32": lambda low, high: to_bf16(low) | to_bf16(high) << 16,
        "cvt_pkrtz_f16_f32": lambda low, high: (
            to_f16_towards_zero(low) | to_f16_towards_zero(high) << 16
        ),
        "cvt_pk_f16_f32": lambda low, high: to_f16(low) | to_f16(high) << 16,
    },
    "u32 f16": {"pack_b32_f16": lambda low, high: to_f16(low) | to_f16(high) << 16},
    "u64 u64": {"mov_b64": lambda a: a},
    "u64 u32 u64": {"lshlrev_b64": lambda shift, a: a << shift % 64},
    "u64 u64 u32 u64": {"lshl_add_u64": lambda a, shift, b: (a << shift) + b},
}
OPERATIONS = {
    f"v_{name}": (types.split(), operation)
    for types, operations in OPERATIONS_BY_TYPE.items()
    for name, operation in operations.items()
}
PREDICATES = COMPARISONS | {
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "o": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
# The first bit and the width that a sub-dword (SDWA) selector names.
FIELDS = {f"BYTE_{i}": (8 * i, 8) for i in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16)}
UNMODELLED = {"clamp", "mul", "div", "row_mask", "idxen", "lds"}


def read(wave, operand, type_name, selector=None):
    if selector in FIELDS:
        first, width = FIELDS[selector]
        word = wave.vector(operand, "i32" if operand.sign_extended else "u32")
        field = word << 32 - first - width >> 32 - width
        values = field.astype(f"u{TYPES[type_name].itemsize}").view(TYPES[type_name])
    else:
        values = wave.vector(operand, type_name)
    values = abs(values) if operand.absolute else values
    return -values if operand.negated else values


def read_sources(wave, instruction, types, first=1):
    selectors = [instruction.modifiers.get(f"src{place}_sel") for place in range(3)]
    return [
        read(wave, operand, types[min(place, len(types) - 1)], selectors[place])
        for place, operand in enumerate(instruction.operands[first:])
    ]


def write_field(wave, destination, values, selector, keep_the_rest):
    first, width = FIELDS[selector]
    mask = np.uint32((1 << width) - 1 << first)
    rest = wave.vector(destination, "u32") & ~mask if keep_the_rest else 0
    wave.set_vector(destination, bits_of(values).astype(np.uint32) << first & mask | rest)


def flags(instruction, name, default):
    return [int(flag) for flag in re.findall(r"\d", instruction.modifiers.get(name, default))]


def plain(wave, instruction):
    (result_type, *types), operation = OPERATIONS[instruction.opcode]
    destination, modifiers = instruction.operands[0], instruction.modifiers
    assert "op_sel" not in modifiers
    sources = read_sources(wave, instruction, types)
    if instruction.opcode.startswith("v_fmac_"):
        sources.append(wave.vector(destination, result_type))
    result = operation(*sources).astype(TYPES[result_type])
    if modifiers.get("dst_sel") in FIELDS:
        keep = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[modifiers["dst_unused"]]
        write_field(wave, destination, result, modifiers["dst_sel"], keep)
    else:
        wave.set_vector(destination, result)


def compare(wave, instruction):
    *_, name, type_name = instruction.opcode.split("_")
    a, b = read_sources(wave, instruction, [type_name])
    holds = PREDICATES[name](a, b) if name in PREDICATES else ~PREDICATES[name[1:]](a, b)
    wave.set_mask(instruction.operands[0], holds)


def select(wave, instruction):
    destination, *choices, mask = instruction.operands
    assert instruction.modifiers.get("dst_sel", "DWORD") == "DWORD"
    if_clear, if_set, _ = read_sources(wave, instruction, ["f32"] * len(choices))
    wave.set_vector(destination, np.where(to_lanes(wave.scalar(mask)), if_set, if_clear))


def bit_operation(wave, instruction):
    assert "op_sel" not in instruction.modifiers
    inputs = read_sources(wave, instruction, [instruction.opcode[-3:]])
    table = int(instruction.modifiers.get("bitop3", "0"), 0)
    wave.set_vector(instruction.operands[0], truth_table(table, *inputs))


def add_with_carry(wave, instruction):
    destination, carry_out, a, b, *carry_in = instruction.operands
    assert not instruction.modifiers
    a, b = (wave.vector(operand, "u32").astype(np.int64) for operand in (a, b))
    a, b = (b, a) if "rev" in instruction.opcode else (a, b)
    b += to_lanes(wave.scalar(carry_in[0])) if carry_in else 0
    total = a + b if "add" in instruction.opcode else a - b
    wave.set_vector(destination, total.astype(np.uint32))
    wave.set_mask(carry_out, total >> 32 != 0)


def wide_multiply_add(wave, instruction):
    destination, carry_out, *_ = instruction.operands
    wide, narrow = instruction.opcode.split("_")[2:]
    a, b, c = read_sources(wave, instruction, [narrow, narrow, wide], first=2)
    total = a.astype(c.dtype) * b + c
    wave.set_vector(destination, total)
    wave.set_mask(carry_out, total < c)


def mixed_fma(wave, instruction):
    """Each source is fp32 or either half of a register; so is the result."""
    destination, *operands = instruction.operands
    kinds = zip(
        flags(instruction, "op_sel_hi", "000"), flags(instruction, "op_sel", "000"), strict=True
    )
    sources = (
        read(wave, operand, "f16", f"WORD_{word}") if is_half else read(wave, operand, "f32")
        for operand, (is_half, word) in zip(operands, kinds, strict=True)
    )
    result = fma(*sources).astype(np.float32)
    if instruction.opcode == "v_fma_mix_f32":
        wave.set_vector(destination, result)
    else:
        word = "WORD_1" if "mixhi" in instruction.opcode else "WORD_0"
        write_field(wave, destination, result.astype(np.float16), word, keep_the_rest=True)


def packed(wave, instruction):
    """Two 32-bit operations; each source gives either of its two registers to each."""
    destination, *operands = instruction.operands
    pairs = [
        np.column_stack([wave.vector(operand, "f32"), np.zeros(LANES, np.float32)])
        if operand.kind == "constant"
        else wave.vector(operand, "u64").view(np.float32).reshape(LANES, 2)
        for operand in operands
    ]
    low, high = flags(instruction, "op_sel", "000"), flags(instruction, "op_sel_hi", "111")
    if instruction.opcode == "v_pk_mov_b32":
        results = [pairs[0][:, low[0]], pairs[1][:, low[1]]]
    else:
        _, operation = OPERATIONS[instruction.opcode.replace("pk_", "")]
        signs = (flags(instruction, name, "000") for name in ("neg_lo", "neg_hi"))
        results = [
            operation(*(pair[:, half[i]] * (-1) ** negate[i] for i, pair in enumerate(pairs)))
            for half, negate in zip((low, high), signs, strict=True)
        ]
    wave.set_lane_bytes(destination, np.column_stack(results).astype(np.float32))


def scale_for_division(wave, instruction):
    """Only operands near the ends of the range are scaled, and `div_fixup` needs none of it."""
    destination, was_scaled, source, *_ = instruction.operands
    wave.set_vector(destination, read(wave, source, "f64"))
    wave.set_scalar(was_scaled, 0)


def from_fp8(wave, instruction):
    """The lowest byte of the source as fp32, or the lowest two into two registers."""
    destination = instruction.operands[0]
    assert instruction.modifiers.keys() <= {"src0_sel"}
    (source,) = read_sources(wave, instruction, ["u32"])
    codes = source.view(np.uint8).reshape(LANES, 4)[:, : destination.count]
    wave.set_lane_bytes(destination, fp8.values(wave.target, instruction.opcode[-3:])[codes])


def fp8_pair_to_f16(wave, instruction):
    """The two bytes in the low half of the source, or in the high half if op_sel says so."""
    destination, source, scale = instruction.operands
    assert (wave.vector(scale, "f32") == 1).all() and instruction.modifiers.keys() <= {"op_sel"}
    half = flags(instruction, "op_sel", "000")[0]
    codes = wave.lane_bytes(source)[:, 2 * half : 2 * half + 2]
    values = fp8.values(wave.target, instruction.opcode[-3:])[codes]
    wave.set_lane_bytes(destination, values.astype(np.float16, order="C"))


def across_lanes(wave, instruction):
    destination, source, *lane = instruction.operands
    lane = wave.scalar(lane[0]) % LANES if lane else wave.active.argmax()
    if instruction.opcode == "v_writelane_b32":
        wave.vectors[destination.value, lane] = wave.scalar(source, "u32")
    else:
        wave.set_scalar(destination, int(wave.vectors[source.value, lane]))


FAMILIES = {
    r"v_cmp_(?!class)": compare,
    r"v_cndmask_b32": select,
    r"v_bitop3_b": bit_operation,
    r"v_(add|sub)[a-z]*_co_u32": add_with_carry,
    r"v_mad_[ui]64_[ui]32": wide_multiply_add,
    r"v_div_scale_f64": scale_for_division,
    r"v_cvt_(pk_)?f32_(fp|bf)8": from_fp8,
    r"v_cvt_scalef32_pk_f16_(fp|bf)8": fp8_pair_to_f16,
    r"v_fma_mix": mixed_fma,
    r"v_pk_(mov_b32|\w+_f32)": packed,
    r"v_(read|readfirst|write)lane_b32": across_lanes,
}
