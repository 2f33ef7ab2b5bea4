// PTX's types, and the conversions between their bits and doubles.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

using Word = uint64_t;  // Every register has 64 bits, and each reader ignores those above its type.

enum Rounding { NEAREST, TO_ZERO, DOWN, UP, NEAREST_AWAY };

constexpr Word low_bits(int count) { return count >= 64 ? ~Word(0) : (Word(1) << count) - 1; }
inline float as_float(Word bits) { return std::bit_cast<float>(uint32_t(bits)); }
inline double as_double(Word bits) { return std::bit_cast<double>(bits); }
inline Word bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline Word bits_of(double value) { return std::bit_cast<Word>(value); }

struct Type {
  int bits = 0;  // of one element
  bool is_signed = false;
  int exponent = 0, fraction = 0;  // bits, in a floating-point type
  int count = 1;                   // of elements in a register
  Word mask = low_bits(bits), sign = Word(is_signed) << ((bits - 1) & 63);
  const float* values = nullptr;  // of every bit pattern, in a float of up to 16 bits

  bool is_float() const { return exponent; }
  bool is_f32() const { return bits == 32 && fraction == 23; }
  bool is_f64() const { return fraction == 52; }
  bool has_infinity() const { return exponent != 4; }
  int bytes() const { return bits * count / 8; }
  int least_exponent() const { return 2 - (1 << (exponent - 1)); }

  Word extend(Word word) const { return ((word & mask) ^ sign) - sign; }
  Word order(Word word) const { return (word & mask) ^ sign; }  // sorts as an unsigned number
  Word element(Word word, int index) const { return word >> (index * bits) & mask; }
  __int128 integer(Word word) const { return __int128(order(word)) - sign; }
  Word clamp(__int128 value) const {
    return Word(std::clamp(value, -__int128(sign), __int128(mask - sign)));
  }

  double decode(Word word) const {
    if (values) return values[word & mask];
    if (!is_float()) return double(int64_t(extend(word)));
    return bits == 64 ? as_double(word) : as_float(word & ~low_bits(23 - fraction));
  }

  Word encode(double value, Rounding rounding = NEAREST, bool stays_finite = false) const {
    if (is_f64()) return bits_of(value);
    int padding = bits - 1 - exponent - fraction;  // TF32's
    if (std::isnan(value)) return mask >> 1;
    bool is_negative = std::signbit(value);
    bool is_inward = rounding == TO_ZERO || rounding == (is_negative ? UP : DOWN);
    Word too_large = has_infinity() ? low_bits(exponent) << fraction : mask >> 1, magnitude;
    if (std::isinf(value)) {
      magnitude = too_large - stays_finite;
    } else {
      int scale = std::max(int(bits_of(value) >> 52 & 0x7FF) - 1023, least_exponent());
      double steps = std::abs(value) * as_double(Word(1023 + fraction - scale) << 52);
      Word whole = Word(steps);
      double rest = steps - double(whole);
      if (rounding == NEAREST) whole += rest > 0.5 || (rest == 0.5 && whole % 2);
      else if (rounding == NEAREST_AWAY) whole += rest >= 0.5;
      else whole += rest > 0 && !is_inward;
      magnitude = (Word(scale - least_exponent()) << fraction) + whole;
      if (magnitude >= too_large) magnitude = too_large - (stays_finite || is_inward);
    }
    return Word(is_negative) << (bits - 1) | magnitude << padding;
  }

  double flushed(double value) const {
    double least = as_double(Word(1023 + least_exponent()) << 52);
    return std::abs(value) < least ? std::copysign(0.0, value) : value;
  }
};

// Its `bits` are 0 if the name is not a type's.
Type type_named(const std::string& name);
