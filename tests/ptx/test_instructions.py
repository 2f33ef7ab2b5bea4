"""Arithmetic that no product checks to the last bit, against PyTorch and exact integers."""

import random
from fractions import Fraction

import pytest
import torch

from .snippets import run

COUNT = 2048
# Each thread loads three operands into %rd4 to %rd6, %r1 to %r3 and %h1 to %h3.
LOADS = """mad.lo.u32 %r9, %block, 32, %thread; mad.wide.u32 %rd2, %r9, 24, %rd0;
    mad.wide.u32 %rd3, %r9, 8, %rd1;""" + "".join(
    f"ld.global.b64 %rd{4 + i}, [%rd2+{8 * i}]; cvt.u32.u64 %r{1 + i}, %rd{4 + i}; "
    f"cvt.u16.u64 %h{1 + i}, %rd{4 + i};"
    for i in range(3)
)
RESULTS = {"%h0": "b16", "%r0": "b32", "%rd7": "b64"}


@pytest.fixture
def apply(emulated):
    gpu = emulated("sm_90a")
    torch.manual_seed(0)

    def apply(instruction, dtype, *operands):
        """An operand with two dimensions has the elements of one register in each row."""
        inputs, results = torch.zeros(COUNT, 3, 8, dtype=torch.uint8), torch.zeros(COUNT, 8).byte()
        for at, operand in enumerate(operands):
            bits = operand.reshape(COUNT, -1).contiguous().view(torch.uint8)
            inputs[:, at, : bits.shape[1]] = bits
        result = instruction.split()[1].rstrip(",")
        store = f"st.global.{RESULTS[result]} [%rd3], {result};"
        run(gpu, f"{LOADS} {instruction}; {store}", inputs, results, blocks=COUNT // 32)
        return results[:, : int(RESULTS[result][1:]) // 8].contiguous().view(dtype).squeeze(1)

    return apply


def any_bits(dtype, *shape):
    return torch.randint(256, (COUNT, *shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[
        ..., 0
    ]


def near(dtype):
    """fp32 values all over the type's range and past it, with many ties."""
    halves = torch.randint(-4096, 4096, (COUNT,)) >> torch.randint(10, (COUNT,))
    scales = any_bits(dtype).float().nan_to_num(1, 1, 1).log2().nan_to_num(0, 0, 0).round() - 6
    return torch.cat([(halves * 2**scales)[4:], torch.tensor([torch.nan, torch.inf, -0.0, 3.4e38])])


def assert_same(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype", "to"),
    [
        ("f16x2", torch.float16, "%r0"),
        ("bf16x2", torch.bfloat16, "%r0"),
        ("satfinite.e4m3x2", torch.float8_e4m3fn, "%h0"),
        ("satfinite.e5m2x2", torch.float8_e5m2, "%h0"),
    ],
)
def test_a_pair_is_rounded_to_nearest_even(apply, name, dtype, to):
    high, low = near(dtype), near(dtype)
    exact, largest = torch.stack([low, high], 1), torch.finfo(dtype).max
    expected = (exact.clamp(-largest, largest) if "satfinite" in name else exact).to(dtype)
    assert_same(apply(f"cvt.rn.{name}.f32 {to}, %r1, %r2", dtype, high, low), expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3x2", torch.float8_e4m3fn), ("e5m2x2", torch.float8_e5m2)]
)
def test_fp8_widens_exactly(apply, name, dtype):
    pairs = any_bits(dtype, 2)
    assert_same(apply(f"cvt.rn.f16x2.{name} %r0, %h1", torch.float16, pairs), pairs)


@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
def test_directed_rounding_gives_the_neighbour_on_its_side(apply, mode):
    a, b = torch.randn(2, COUNT)
    for got, exact in [
        (apply(f"mul.{mode}.f32 %r0, %r1, %r2", torch.float32, a, b), a.double() * b),
        (apply(f"cvt.{mode}.bf16.f32 %h0, %r1", torch.bfloat16, a), a.double()),
    ]:
        side = {"rz": -exact.sign(), "rm": -exact.sign().abs(), "rp": exact.sign().abs()}[mode]
        beyond = got.nextafter(-side.to(got.dtype) * torch.inf)
        assert ((got - exact) * side >= 0).all() and ((beyond - exact) * side < 0).all()


@pytest.mark.parametrize(
    ("mode", "function"),
    [("rni", torch.round), ("rzi", torch.trunc), ("rmi", torch.floor), ("rpi", torch.ceil)],
)
def test_floats_become_integers_and_saturate(apply, mode, function):
    x = near(torch.float8_e5m2)
    expected = function(x).nan_to_num(0).clamp(-(2**15), 2**15 - 1)
    assert_same(apply(f"cvt.{mode}.s16.f32 %h0, %r1", torch.int16, x), expected)


def test_long_integers_are_rounded_once(apply):
    x = any_bits(torch.int64)
    x[0] = 2**62 + 2**38 + 1  # a tie in fp32, if it went through fp64
    assert_same(apply("cvt.rn.f32.s64 %r0, %rd4", torch.float32, x), x.float())
    assert_same(apply("cvt.rn.f64.s64 %rd7, %rd4", torch.float64, x), x.double())


@pytest.mark.parametrize(("name", "dtype"), [("f16x2", torch.half), ("bf16x2", torch.bfloat16)])
def test_a_packed_fma_gives_the_nearest_value(apply, name, dtype):
    a, b, c = (torch.randn(3, COUNT, 2) * 2 ** torch.randint(-12, 2, (3, COUNT, 2)).float()).to(
        dtype
    )
    got, exact = apply(f"fma.rn.{name} %r0, %r1, %r2, %r3", dtype, a, b, c), a.double() * b + c
    for side in (torch.inf, -torch.inf):
        assert (
            (got - exact).abs() <= (got.nextafter(torch.full_like(got, side)) - exact).abs()
        ).all()


def parts(word, bits, is_signed=False):
    fields = [word >> at & 2**bits - 1 for at in range(0, 32, bits)]
    return [each - (each >> bits - 1 << bits) * is_signed for each in fields]


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def signed(word):
    return parts(word, 32, True)[0]


def permuted(a, b, c):
    picks = [(each >> 3, (parts(a, 8) + parts(b, 8))[each & 7]) for each in parts(c, 4)[:4]]
    return int.from_bytes([255 * (byte >> 7) if sign else byte for sign, byte in picks], "little")


FORMULAS = {
    "mul.hi.s32 %r0, %r1, %r2": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mad.hi.u32 %r0, %r1, %r2, %r3": lambda a, b, c: (a * b >> 32) + c,
    "div.s32 %r0, %r1, %r2": lambda a, b, c: int(Fraction(signed(a), signed(b))),
    "rem.u32 %r0, %r1, %r2": lambda a, b, c: a % b,
    "min.relu.s32 %r0, %r1, %r2": lambda a, b, c: max(0, min(signed(a), signed(b))),
    "shr.s32 %r0, %r1, %r2": lambda a, b, c: signed(a) >> min(b, 32),
    "shl.b32 %r0, %r1, %r2": lambda a, b, c: a << min(b, 32),
    "shf.l.wrap.b32 %r0, %r1, %r2, %r3": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 %r0, %r1, %r2, %r3": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "bfe.s32 %r0, %r1, 8, 4": lambda a, b, c: parts(a, 4, True)[2],
    "bfi.b32 %r0, %r1, %r2, 8, 4": lambda a, b, c: b & ~0xF00 | a << 8 & 0xF00,
    "lop3.b32 %r0, %r1, %r2, %r3, 0xEA": lambda a, b, c: a & b | c,
    "prmt.b32 %r0, %r1, %r2, %r3": permuted,
    "dp4a.s32.u32 %r0, %r1, %r2, %r3": lambda a, b, c: dot(parts(a, 8, True), parts(b, 8)) + c,
    "dp2a.hi.u32.u32 %r0, %r1, %r2, %r3": lambda a, b, c: dot(parts(a, 16), parts(b, 8)[2:]) + c,
    "clz.b32 %r0, %r1": lambda a, b, c: 32 - a.bit_length(),
    "popc.b32 %r0, %r1": lambda a, b, c: a.bit_count(),
    "brev.b32 %r0, %r1": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "add.cc.u32 %r0, %r1, %r2; addc.u32 %r0, %r3, 0": lambda a, b, c: c + (a + b >> 32),
}


@pytest.mark.parametrize("instruction", FORMULAS)
def test_integer_instructions(apply, instruction):
    dice = random.Random(0)
    rows = [[dice.getrandbits(dice.choice([5, 16, 32])) or 1 for _ in "abc"] for _ in range(COUNT)]
    got = apply(instruction, torch.uint32, *torch.tensor(rows).T)
    assert got.tolist() == [FORMULAS[instruction](*row) % 2**32 for row in rows]


ACROSS_LANES = {
    "shfl.sync.bfly.b32 %r0, %r1, 5, 31, -1": lambda x: x[:, torch.arange(32) ^ 5],
    "shfl.sync.up.b32 %r0, %r1, 3, 0, -1": lambda x: torch.cat([x[:, :3], x[:, :-3]], 1),
    "shfl.sync.down.b32 %r0, %r1, 3, 31, -1": lambda x: torch.cat([x[:, 3:], x[:, -3:]], 1),
    "shfl.sync.idx.b32 %r0, %r1, 2, 0x181F, -1": lambda x: x[:, 2::8].repeat_interleave(8, 1),
    "redux.sync.max.s32 %r0, %r1, -1": lambda x: x.amax(1, True),
    "mov.b32 %r0, 0; setp.lt.s32 %p0, %r1, 0; vote.sync.ballot.b32 %r0, !%p0, -1": lambda x: (
        ((x >= 0) << torch.arange(32)).sum(1, True).int()
    ),
}


@pytest.mark.parametrize("instruction", ACROSS_LANES)
def test_lanes_exchange_values(apply, instruction):
    x = any_bits(torch.int32).view(-1, 32)
    assert (apply(instruction, torch.int32, x).view(-1, 32) == ACROSS_LANES[instruction](x)).all()
