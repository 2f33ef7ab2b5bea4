// One warp's product on a tensor core, and how its matrices lie in the warp's registers.
#pragma once

#include <cstdio>

#include "machine.hpp"

constexpr int MAX_M = 16, MAX_N = 256, MAX_K = 64;
constexpr int FP8_SUM_FRACTION = 13;  // bits that fp8's tensor cores keep of a running sum

struct Matrices {
  alignas(64) double a[MAX_M * MAX_K], b[MAX_K * MAX_N], sums[MAX_M * MAX_N];  // all row-major
};

struct Product {
  int m = 0, n = 0, k = 0;
  Type d, a, b;
  bool saturates;

  explicit Product(Instruction& in) {
    for (std::string each : in.modifiers)
      if (sscanf(each.c_str(), "m%dn%dk%d", &m, &n, &k) == 3) {
        in.take(each.c_str());
        break;
      }
    m = std::min(m, MAX_M);  // A warpgroup's four warps have 16 rows each.
    d = in.take_type(), a = in.take_type(), b = in.take_type(), saturates = in.take("satfinite");
  }

  bool is_known() const { return m && n <= MAX_N && k <= MAX_K && d.bits && a.bits && b.bits; }

  // Four lanes share a row. Each register holds a run along K, and the next one is 8 rows down.
  void read_a(Warp& warp, const Operand& from, double* to) const {
    int run = std::max(1, 32 / a.bits), halves = m / 8;
    for (int r = 0; r < from.size(); r++)
      for (int lane = 0; lane < LANES; lane++) {
        double* start = to + (lane / 4 + r % halves * 8) * k + (r / halves * 4 + lane % 4) * run;
        for (int i = 0; i < run; i++) start[i] = a.decode(warp[from[r]][lane] >> i * a.bits);
      }
  }

  void read_b(Warp& warp, const Operand& from, double* to) const {
    int run = std::max(1, 32 / b.bits);
    for (int r = 0; r < from.size(); r++)
      for (int lane = 0; lane < LANES; lane++) {
        double* start = to + (4 * r + lane % 4) * run * n + lane / 4;
        for (int i = 0; i < run; i++) start[i * n] = b.decode(warp[from[r]][lane] >> i * b.bits);
      }
  }

  // Of a lane's `index`th sum.
  int place(int lane, int index) const {
    return (lane / 4 + index / 2 % 2 * 8) * n + index / 4 * 8 + lane % 4 * 2 + index % 2;
  }

  void read_sums(Warp& warp, const Operand& from, Type type, double* to) const {
    int packed = type.bits == 16 ? 2 : 1;
    for (int i = 0; i < packed * from.size(); i++) {
      Register& words = warp[from[i / packed]];
      int shift = i % packed * 16;
      for (int lane = 0; lane < LANES; lane++)
        to[place(lane, i)] = type.decode(words[lane] >> shift);
    }
  }

  // Floating-point sums are cut towards zero, as the hardware's are.
  void write_sums(Warp& warp, const Operand& to, const double* from) const {
    Word kept = ~low_bits(52 - (a.bits == 8 ? FP8_SUM_FRACTION : 23));
    for (int r = 0; r < to.size(); r++) {
      Register& words = warp[to[r]];
      auto each = [&](auto encode) {
        for (int lane = 0; lane < LANES; lane++) words[lane] = encode(lane);
      };
      auto sum = [&](int lane, int index) { return from[place(lane, index)]; };
      if (d.is_f32())
        each([&](int l) { return bits_of(float(as_double(bits_of(sum(l, r)) & kept))); });
      else if (d.is_f64()) each([&](int l) { return bits_of(sum(l, r)); });
      else if (d.is_float())
        each([&](int l) { return d.encode(sum(l, 2 * r + 1)) << 16 | d.encode(sum(l, 2 * r)); });
      else
        each([&](int l) { return saturates ? d.clamp(int64_t(sum(l, r))) : int64_t(sum(l, r)); });
    }
  }

  // Eight rows by eight columns at a time, which fit in the host's registers.
  void multiply(Matrices& x) const {
    for (int top = 0; top < m; top += 8)
      for (int left = 0; left < n; left += 8) {
        double sums[8][8], *corner = x.sums + top * n + left;
        for (int row = 0; row < 8; row++) memcpy(sums[row], corner + row * n, sizeof sums[row]);
        for (int step = 0; step < k; step++)
#pragma GCC unroll 8
          for (int row = 0; row < 8; row++)
#pragma omp simd
            for (int column = 0; column < 8; column++)
              sums[row][column] = std::fma(x.a[(top + row) * k + step],
                                           x.b[step * n + left + column], sums[row][column]);
        for (int row = 0; row < 8; row++) memcpy(corner + row * n, sums[row], sizeof sums[row]);
      }
  }
};
