#include "numbers.hpp"

#include <map>

static Type small_float(int exponent, int fraction) {
  Type type{1 + exponent + fraction, false, exponent, fraction};
  float* values = new float[type.mask + 1];
  for (Word word = 0; word <= type.mask; word++) {
    Word scale = word >> fraction & low_bits(exponent), steps = word & low_bits(fraction);
    int power = int(std::max(scale, Word(1))) - 1 + type.least_exponent() - fraction;
    double value = std::ldexp(double(steps | Word(scale != 0) << fraction), power);
    if (scale == low_bits(exponent) && type.has_infinity()) value = steps ? NAN : INFINITY;
    if ((word & type.mask >> 1) == type.mask >> 1) value = NAN;
    values[word] = float(word >> (type.bits - 1) ? -value : value);
  }
  type.values = values;
  return type;
}

Type type_named(const std::string& name) {
  static const std::map<std::string, Type> types = [] {
    std::map<std::string, Type> all;
    for (int bits : {4, 8, 16, 32, 64})
      for (char kind : {'b', 'u', 's'}) all[kind + std::to_string(bits)] = Type{bits, kind == 's'};
    all["pred"] = Type{1};
    all["f64"] = Type{64, false, 11, 52};
    all["f32"] = Type{32, false, 8, 23};
    all["tf32"] = Type{32, false, 8, 10};
    all["f16"] = small_float(5, 10);
    all["bf16"] = small_float(8, 7);
    all["e4m3"] = small_float(4, 3);
    all["e5m2"] = small_float(5, 2);
    for (std::string each : {"f32", "f16", "bf16", "e4m3", "e5m2", "s16", "u16"})
      (all[each + "x2"] = all[each]).count = 2;
    return all;
  }();
  auto found = types.find(name);
  return found == types.end() ? Type{} : found->second;
}
