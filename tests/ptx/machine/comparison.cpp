// setp, set and testp.
#include "machine.hpp"

// A comparison is the set of outcomes that it accepts.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

static int take_outcomes(Instruction& in) {
  int found = in.choose(
      {"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (found != Instruction::NONE) return found + 1;
  constexpr int UNSIGNED[] = {0, LESS, LESS | EQUAL, GREATER, GREATER | EQUAL};
  return UNSIGNED[in.choose({"lo", "ls", "hi", "hs"}) + 1];
}

static Word compare_integers(Type t, Word a, Word b) {
  return t.order(a) < t.order(b) ? LESS : t.order(a) == t.order(b) ? EQUAL : GREATER;
}

static Word compare(Type t, Word a, Word b, bool flushes) {
  if (!t.is_float()) return compare_integers(t, a, b);
  double x = t.decode(a), y = t.decode(b);
  if (flushes) x = t.flushed(x), y = t.flushed(y);
  return x < y ? LESS : x == y ? EQUAL : x > y ? GREATER : UNORDERED;
}

static Action classify(Instruction& in) {
  Type t = in.take_type();
  int test = in.choose({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  return lanewise_slowly(in, [=](Word a, Word, Word, Word) -> Word {
    double x = t.decode(a);
    bool is_subnormal = std::isfinite(x) && t.flushed(x) != x;
    return std::array{std::isfinite(x),
                      std::isinf(x),
                      !std::isnan(x),
                      std::isnan(x),
                      std::isfinite(x) && !is_subnormal,
                      is_subnormal}[test];
  });
}

Action decode_comparison(Instruction& in) {
  if (in.name == "testp") return classify(in);
  if (!in.is({"setp", "set"})) return {};
  Type result = in.name == "set" ? in.take_type() : Type{}, t = in.take_type();
  Word accepted = take_outcomes(in);
  int logic = in.choose({"and", "or", "xor"});
  bool flushes = in.take("ftz");
  Operand to = in.operands[0];
  if (!result.bits && !t.is_float() && logic == Instruction::NONE && to.size() == 1)
    return lanewise(
        in, [=](Word a, Word b) { return Word((compare_integers(t, a, b) & accepted) != 0); });
  auto test = [=](Word a, Word b, Word c, int element, bool is_negated) -> bool {
    bool holds = compare(t, t.element(a, element), t.element(b, element), flushes) & accepted;
    holds ^= is_negated, c &= 1;
    return logic == 0 ? holds & c : logic == 1 ? holds | c : logic == 2 ? holds ^ c : holds;
  };
  if (result.bits) {
    int bits = result.bits * result.count / t.count;
    Word truth = result.is_float() ? result.encode(1) : low_bits(bits);
    return lanewise_slowly(in, [=](Word a, Word b, Word c, Word) {
      Word packed = 0;
      for (int i = 0; i < t.count; i++) packed |= truth * test(a, b, c, i, false) << i * bits;
      return packed;
    });
  }
  int a = in.slot(1), b = in.slot(2), c = in.slot(in.count() - 1);
  return [=](Warp& warp, Mask lanes) {
    FOR_LANES(lane, lanes) {
      Word x = warp[a][lane], y = warp[b][lane], z = warp[c][lane];
      // A second predicate is for the second of a pair of elements, or else the opposite.
      for (int i = 0; i < to.size(); i++)
        warp[to[i]][lane] = test(x, y, z, i % t.count, i == t.count);
    }
  };
}
