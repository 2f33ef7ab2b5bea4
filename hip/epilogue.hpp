// What happens to one finished sum, shared by the GEMM and by the split-K reduction.
#pragma once

#include <type_traits>

#include "interface.hpp"

namespace simplegemm {

// composable_kernel keeps bf16 in an unsigned short, which a cast would treat as an integer.
template <typename T>
constexpr bool is_bf16 = sizeof(T) == 2 && !std::is_same_v<T, _Float16>;

template <typename Real, typename T>
__device__ Real widen(T value) {
    if constexpr (is_bf16<T>) {
        return __builtin_bit_cast(float, uint32_t{__builtin_bit_cast(uint16_t, value)} << 16);
    } else {
        return static_cast<Real>(value);
    }
}

template <typename T, typename Real>
__device__ T round_to(Real value) {
    if constexpr (is_bf16<T>) {
        return __builtin_bit_cast(T, static_cast<__bf16>(static_cast<float>(value)));
    } else {
        return static_cast<T>(value);
    }
}

__device__ inline float times_sigmoid(float x, float argument) {
    return x * __builtin_amdgcn_rcpf(1.0f + __expf(-argument));
}

// The normal distribution's CDF, to 1e-7 (Abramowitz and Stegun, 7.1.26). erff has branches, and
// a copy of them for each of a thread's sums takes minutes to compile.
__device__ inline float normal_cdf(float x) {
    const float z = __builtin_fabsf(x) * 0.70710678f;
    const float t = __builtin_amdgcn_rcpf(1.0f + 0.3275911f * z);
    const float series =
        0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const float tail = 0.5f * t * series * __expf(-z * z);
    return x > 0.0f ? 1.0f - tail : tail;
}

__device__ inline float activate(Activation activation, float x) {
    switch (activation) {
        case Activation::relu: return x < 0.0f ? 0.0f : x;  // unlike max, keeps a NaN
        case Activation::gelu: return x * normal_cdf(x);
        // (1 + tanh(u)) / 2 is sigmoid(2u).
        case Activation::gelu_tanh: return times_sigmoid(x, 1.59576912f * x * (1.0f + 0.044715f * x * x));
        case Activation::silu: return times_sigmoid(x, x);
        default: return x;
    }
}

// These are too long to repeat for each of a thread's sums, so the GEMM leaves them to `finish`.
__device__ inline double activate(Activation activation, double x) {
    if (activation == Activation::none) return x;
    if (activation == Activation::relu) return x < 0.0 ? 0.0 : x;
    if (activation == Activation::gelu) return 0.5 * x * (1.0 + erf(x * 0.7071067811865476));
    const bool is_silu = activation == Activation::silu;
    return x / (1.0 + exp(is_silu ? -x : -1.5957691216057308 * x * (1.0 + 0.044715 * x * x)));
}

// Planning refuses an activation on integer sums.
__device__ inline int32_t activate(Activation, int32_t x) { return x; }

}  // namespace simplegemm
