// Floating-point arithmetic and conversions. Approximate instructions give the rounded exact value.
#include <cfenv>

#include "machine.hpp"

// So that the host's own operations, and the rounding to a narrow type after them, agree.
static Action with_rounding(Rounding rounding, Action action) {
  if (rounding == NEAREST || rounding == NEAREST_AWAY) return action;
  int mode = rounding == TO_ZERO ? FE_TOWARDZERO : rounding == DOWN ? FE_DOWNWARD : FE_UPWARD;
  return [=](Warp& warp, Mask lanes) {
    fesetround(mode);
    action(warp, lanes);
    fesetround(FE_TONEAREST);
  };
}

struct Finish {
  Rounding rounding;
  bool flushes, saturates, is_relu, stays_finite;

  explicit Finish(Instruction& in)
      : rounding(in.take_rounding()),
        flushes(in.take("ftz")),
        saturates(in.take("sat")),
        is_relu(in.take("relu")),
        stays_finite(in.take("satfinite")) {}

  Word encode(Type type, double value, bool may_flush = true) const {
    if (saturates) value = value > 0 ? std::min(value, 1.0) : 0.0;
    if (is_relu && value <= 0) value = 0;
    return type.encode(flushes && may_flush ? type.flushed(value) : value, rounding, stays_finite);
  }
};

static double smaller(double a, double b) {
  return a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b);
}

using Formula = double (*)(double, double, double);
#define FORMULA(expression) [](double a, double b, double c) -> double { return expression; }

static Formula take_formula(Instruction& in, Type t) {
  if (in.is({"min", "max"}) && in.count() != 3) return nullptr;
  if (in.is({"min", "max"}) && in.take("NaN")) {
    if (in.name == "min") return FORMULA(std::isunordered(a, b) ? NAN : smaller(a, b));
    return FORMULA(std::isunordered(a, b) ? NAN : -smaller(-a, -b));
  }
  if (in.is({"fma", "mad"}) && t.is_f32()) return FORMULA(std::fmaf(a, b, c));
  static const std::map<std::string, Formula> formulas = {
      {"add", FORMULA(a + b)},
      {"sub", FORMULA(a - b)},
      {"mul", FORMULA(a * b)},
      {"div", FORMULA(a / b)},
      {"fma", FORMULA(std::fma(a, b, c))},
      {"mad", FORMULA(std::fma(a, b, c))},
      {"neg", FORMULA(-a)},
      {"abs", FORMULA(std::abs(a))},
      {"min", FORMULA(smaller(a, b))},
      {"max", FORMULA(-smaller(-a, -b))},
      {"copysign", FORMULA(std::copysign(b, a))},
      {"rcp", FORMULA(1 / a)},
      {"sqrt", FORMULA(std::sqrt(a))},
      {"rsqrt", FORMULA(1 / std::sqrt(a))},
      {"ex2", FORMULA(std::exp2(a))},
      {"lg2", FORMULA(std::log2(a))},
      {"sin", FORMULA(std::sin(a))},
      {"cos", FORMULA(std::cos(a))},
      {"tanh", FORMULA(std::tanh(a))},
  };
  auto found = formulas.find(in.name);
  return found == formulas.end() ? nullptr : found->second;
}

// The commonest instructions, in loops that the host's compiler vectorizes.
static Action plain_f32(Instruction& in) {
  if (in.name == "fma")
    return lanewise(in, [](Word a, Word b, Word c) {
      return bits_of(std::fmaf(as_float(a), as_float(b), as_float(c)));
    });
  if (in.name == "add")
    return lanewise(in, [](Word a, Word b) { return bits_of(as_float(a) + as_float(b)); });
  if (in.name == "mul")
    return lanewise(in, [](Word a, Word b) { return bits_of(as_float(a) * as_float(b)); });
  return {};
}

Action decode_float(Instruction& in) {
  Type t = in.take_type();
  Formula formula = t.is_float() ? take_formula(in, t) : nullptr;
  if (!formula) return {};
  in.choose({"approx", "full"});
  Finish finish(in);
  bool is_plain = t.is_f32() && t.count == 1 && !finish.flushes && !finish.saturates;
  Action action = is_plain ? plain_f32(in) : Action();
  if (!action)
    action = lanewise_slowly(in, [=](Word a, Word b, Word c, Word) {
      Word packed = 0;
      for (int i = 0; i < t.count; i++) {
        auto read = [&](Word word) {
          double value = t.decode(t.element(word, i));
          return finish.flushes ? t.flushed(value) : value;
        };
        packed |= finish.encode(t, formula(read(a), read(b), read(c))) << i * t.bits;
      }
      return packed;
    });
  return with_rounding(finish.rounding, action);
}

static Action between_integers(Instruction& in, Type to, Type from) {
  if (in.take("pack")) {
    in.take("sat"), in.take("b32");
    return lanewise_slowly(in, [=](Word a, Word b, Word c, Word) {
      auto narrow = [&](Word word) { return to.clamp(from.integer(word)) & to.mask; };
      return (c << to.bits | narrow(a)) << to.bits | narrow(b);
    });
  }
  if (!in.take("sat")) return lanewise(in, [=](Word a) { return to.extend(from.extend(a)); });
  return lanewise_slowly(in, [=](Word a, Word, Word, Word) { return to.clamp(from.integer(a)); });
}

Action decode_conversion(Instruction& in) {
  if (in.name != "cvt") return {};
  Type to = in.take_type(), from = in.take_type();
  if (!to.bits || !from.bits) return {};
  if (!to.is_float() && !from.is_float()) return between_integers(in, to, from);
  int to_whole = in.choose({"rni", "rzi", "rmi", "rpi"});
  Finish finish(in);
  auto convert = [=](Word word) -> Word {
    if (!from.is_float()) {  // A double cannot hold all 64 bits, and two roundings are not one.
      long double exact =
          from.is_signed ? (long double)int64_t(from.extend(word)) : word & from.mask;
      return finish.encode(to, to.is_f32() ? float(exact) : double(exact));
    }
    double value = from.decode(word);
    if (finish.flushes && from.is_f32()) value = from.flushed(value);
    if (to_whole != Instruction::NONE) value = std::nearbyint(value);
    if (to.is_float()) return finish.encode(to, value, to.is_f32());
    if (std::isnan(value)) return from.is_f64() || to.bits == 64 ? Word(1) << (to.bits - 1) : 0;
    return to.clamp(__int128(std::clamp(value, -0x1p65, 0x1p65)));
  };
  Action action = lanewise_slowly(in, [=](Word a, Word b, Word, Word) {
    if (to.count == 1) return convert(a);
    if (from.count == 2) b = from.element(a, 0), a = from.element(a, 1);
    return convert(a) << to.bits | convert(b);
  });
  return with_rounding(to_whole == Instruction::NONE ? finish.rounding : Rounding(to_whole),
                       action);
}
