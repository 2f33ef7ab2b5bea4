// Moves, logic, shifts and bit fields.
#include "machine.hpp"

static Action move(Instruction& in, Type t) {
  Operand to = in.operands[0], from = in.operands[1];
  if (to.size() == 1 && from.size() == 1) {
    in.is_move = true;
    return lanewise(in, [](Word a) { return a; });
  }
  int bits = t.bits / std::max(to.size(), from.size());
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      Word whole = from.size() == 1 ? warp[from[0]][lane] : 0;
      for (int i = 0; from.size() > 1 && i < from.size(); i++)
        whole |= (warp[from[i]][lane] & low_bits(bits)) << i * bits;
      for (int i = 0; i < to.size(); i++) warp[to[i]][lane] = whole >> i * bits;
    }
  };
}

static Word permute_bytes(Word a, Word b, Word selectors) {
  Word bytes = b << 32 | uint32_t(a), result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    Word byte = bytes >> 8 * (selectors & 7) & 0xFF;
    result |= (selectors & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

static Word look_up(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (int row = 0; row < 8; row++)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

static Action bit_field(Instruction& in, Type t) {
  if (in.name == "bfe")
    return lanewise_slowly(in, [=](Word a, Word start, Word length, Word) -> Word {
      if (!(length &= 0xFF)) return 0;
      Word moved = Word(t.integer(a) >> std::min<Word>(start & 0xFF, 64));
      return Type{int(std::min<Word>(length, 64)), t.is_signed}.extend(moved);
    });
  if (in.name == "bfi")
    return lanewise_slowly(in, [](Word a, Word b, Word start, Word length) {
      if ((start &= 0xFF) >= 64) return b;
      Word field = low_bits(length & 0xFF) << start;
      return (b & ~field) | (a << start & field);
    });
  bool clamps = in.choose({"wrap", "clamp"}) == 1;
  auto amount = [=](Word n) { return int(clamps ? std::min(uint32_t(n), 32u) : n & 31); };
  if (in.name == "szext")
    return lanewise_slowly(in, [=](Word a, Word length, Word, Word) {
      return amount(length) ? Type{amount(length), t.is_signed}.extend(a) : 0;
    });
  if (in.name == "bmsk")
    return lanewise_slowly(in, [=](Word start, Word length, Word, Word) {
      return low_bits(amount(length)) << amount(start);
    });
  bool goes_left = in.choose({"r", "l"}) == 1;
  return lanewise_slowly(in, [=](Word low, Word high, Word n, Word) {
    Word both = high << 32 | uint32_t(low);
    return goes_left ? both << amount(n) >> 32 : both >> amount(n);
  });
}

static Action count_bits(Instruction& in, Type t) {
  bool gives_shift = in.take("shiftamt");
  char name = in.name == "bfind" ? 'f' : in.name[0];
  return lanewise_slowly(in, [=](Word a, Word, Word, Word) -> Word {
    a = (t.integer(a) < 0 ? ~a : a) & t.mask;
    int width = std::bit_width(a);
    if (name == 'p') return std::popcount(a);
    if (name == 'c') return t.bits - width;
    if (name == 'f') return gives_shift && a ? t.bits - width : width - 1;
    Word reversed = 0;
    for (int i = 0; i < t.bits; i++) reversed = reversed << 1 | (a >> i & 1);
    return reversed;
  });
}

Action decode_bits(Instruction& in) {
  Type t = in.take_type();
  if (!t.bits) return {};
  if (in.name == "mov") return move(in, t);
  if (in.name == "selp") return lanewise(in, [](Word a, Word b, Word c) { return c & 1 ? a : b; });
  if (in.name == "and") return lanewise(in, [](Word a, Word b) { return a & b; });
  if (in.name == "or") return lanewise(in, [](Word a, Word b) { return a | b; });
  if (in.name == "xor") return lanewise(in, [](Word a, Word b) { return a ^ b; });
  if (in.name == "not") return lanewise(in, [](Word a) { return ~a; });
  if (in.name == "shl")
    return lanewise(in, [](Word a, Word n) { return uint32_t(n) < 64 ? a << (n & 63) : 0; });
  if (in.name == "shr" && t.is_signed)
    return lanewise(in, [=](Word a, Word n) {
      return Word(int64_t(t.extend(a)) >> std::min<Word>(n & low_bits(32), 63));
    });
  if (in.name == "shr")
    return lanewise(
        in, [=](Word a, Word n) { return uint32_t(n) < 64 ? (a & t.mask) >> (n & 63) : 0; });
  if (in.name == "lop3")
    return lanewise(in, [](Word a, Word b, Word c, Word table) { return look_up(a, b, c, table); });
  if (in.name == "prmt")
    return lanewise(in, [](Word a, Word b, Word c) { return permute_bytes(a, b, c); });
  if (in.is({"bfe", "bfi", "szext", "bmsk", "shf"})) return bit_field(in, t);
  if (in.is({"popc", "clz", "bfind", "brev"})) return count_bits(in, t);
  return {};
}
