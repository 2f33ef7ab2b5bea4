// Integer arithmetic.
#include "machine.hpp"

Action lanewise_slowly(const Instruction& in,
                       std::function<Word(Word, Word, Word, Word)> function) {
  return lanewise(in, function);
}

static Word high_half(Type type, Word a, Word b) {
  return Word((unsigned __int128)type.integer(a) * type.integer(b) >> type.bits);
}

static Action multiply(Instruction& in, Type t) {
  bool adds = in.name == "mad";
  Word addend = adds ? ~Word(0) : 0;
  if (in.take("lo"))
    return lanewise(in, [=](Word a, Word b, Word c) { return a * b + (c & addend); });
  if (in.take("wide"))
    return lanewise(
        in, [=](Word a, Word b, Word c) { return t.extend(a) * t.extend(b) + (c & addend); });
  if (!in.take("hi")) return {};
  return lanewise(in, [=](Word a, Word b, Word c) { return high_half(t, a, b) + (c & addend); });
}

static Action with_carry(Instruction& in, Type t, bool sets_carry) {
  bool multiplies = in.name.starts_with("mad"), subtracts = in.name.starts_with("sub");
  bool is_high = multiplies && in.choose({"lo", "hi"}) == 1, takes_carry = in.name.ends_with("c");
  int d = in.slot(0), a = in.slot(1), b = in.slot(2), last = in.slot(in.count() - 1);
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      Word first = warp[a][lane];
      if (multiplies) first = is_high ? high_half(t, first, warp[b][lane]) : first * warp[b][lane];
      __int128 second = __int128(warp[last][lane] & t.mask) + (takes_carry && warp.carry[lane]);
      __int128 total = (first & t.mask) + (subtracts ? -second : second);
      warp[d][lane] = Word(total);
      if (sets_carry) warp.carry[lane] = total >> t.bits & 1;
    }
  };
}

static Action dot_product(Instruction& in, Type a_type) {
  Type b_type = in.take_type();
  int terms = in.name == "dp4a" ? 4 : 2, first = terms == 2 ? 2 * in.choose({"lo", "hi"}) : 0;
  Type x{32 / terms, a_type.is_signed}, y{8, b_type.is_signed};
  return lanewise_slowly(in, [=](Word a, Word b, Word sum, Word) {
    for (int i = 0; i < terms; i++)
      sum += x.extend(x.element(a, i)) * y.extend(b >> 8 * (first + i));
    return sum;
  });
}

static Action elementwise(Instruction& in, Type t, __int128 (*function)(__int128, __int128)) {
  bool saturates = in.take("sat"), is_relu = in.take("relu");
  return lanewise_slowly(in, [=](Word a, Word b, Word, Word) {
    Word packed = 0;
    for (int i = 0; i < t.count; i++) {
      __int128 value = function(t.integer(t.element(a, i)), t.integer(t.element(b, i)));
      if (is_relu && value < 0) value = 0;
      packed |= ((saturates ? t.clamp(value) : Word(value)) & t.mask) << i * t.bits;
    }
    return packed;
  });
}

Action decode_integer(Instruction& in) {
  Type t = in.take_type();
  if (!t.bits || t.is_float()) return {};
  if (bool sets_carry = in.take("cc"); sets_carry || in.is({"addc", "subc", "madc"}))
    return with_carry(in, t, sets_carry);
  if (in.is({"mul", "mad"})) return multiply(in, t);
  if (in.is({"dp4a", "dp2a"})) return dot_product(in, t);
  if (t.count == 1 && in.modifiers.empty()) {
    if (in.name == "add") return lanewise(in, [](Word a, Word b) { return a + b; });
    if (in.name == "sub") return lanewise(in, [](Word a, Word b) { return a - b; });
    if (in.name == "neg") return lanewise(in, [](Word a) { return -a; });
    if (bool is_max = in.name == "max"; is_max || in.name == "min")
      return lanewise(in,
                      [=](Word a, Word b) { return (t.order(a) > t.order(b)) == is_max ? a : b; });
  }
  using Big = __int128;
  if (in.name == "add") return elementwise(in, t, [](Big a, Big b) { return a + b; });
  if (in.name == "sub") return elementwise(in, t, [](Big a, Big b) { return a - b; });
  if (in.name == "abs") return elementwise(in, t, [](Big a, Big) { return a < 0 ? -a : a; });
  if (in.name == "min") return elementwise(in, t, [](Big a, Big b) { return a < b ? a : b; });
  if (in.name == "max") return elementwise(in, t, [](Big a, Big b) { return a > b ? a : b; });
  if (in.name == "div") return elementwise(in, t, [](Big a, Big b) { return b ? a / b : -1; });
  if (in.name == "rem") return elementwise(in, t, [](Big a, Big b) { return b ? a % b : -1; });
  return {};
}
