// The two kernels around a real GEMM: a copy, and the sum of split-K's slices with the epilogue.
#include "epilogue.hpp"
#include "passes.hpp"

namespace simplegemm {

// Calls `use` with a reference to the element, of the matrix's own type.
template <typename Real, typename Use>
__device__ void with_element(const Matrix& matrix, Position at, Use use) {
    if constexpr (std::is_floating_point_v<Real>) {
        if (matrix.type == Type::fp16) return use(element<_Float16>(matrix, at));
        if (matrix.type == Type::bf16) return use(element<uint16_t>(matrix, at));
    }
    if constexpr (std::is_same_v<Real, double>) {
        if (matrix.type == Type::fp32) return use(element<float>(matrix, at));
    }
    use(element<Real>(matrix, at));
}

template <typename Bits>
__global__ __launch_bounds__(threads) void copy(Call call, int64_t first_batch) {
    for_each_element(call, first_batch, [&](Position at) {
        element<Bits>(call.c, at) = element<Bits>(call.a, at);
    });
}

// The slices are added in index order, so the result has the same bits on every run.
template <typename Sum, typename Real>
__global__ __launch_bounds__(threads) void finish(Call call, int64_t first_batch, Real alpha, Real beta) {
    for_each_element(call, first_batch, [&](Position at) {
        Sum sum = 0;
#pragma clang loop unroll(disable) vectorize(disable)  // either makes integer sums spill registers
        for (int64_t slice = 0; slice < call.k; ++slice)
            sum += element<Sum>(call.a, {slice * call.batch + at.batch, at.row, at.column});
        Real value = sum;
        if constexpr (std::is_floating_point_v<Real>) {
            if (call.scale_a.data) value *= element<float>(call.scale_a, {at.batch, at.row, 0});
            if (call.scale_b.data) value *= element<float>(call.scale_b, {at.batch, at.column, 0});
        }
        value = call.k ? alpha * value : 0;
        if (beta != 0) with_element<Real>(call.c, at, [&](auto c) { value += beta * widen<Real>(c); });
        if (call.bias.data) with_element<Real>(call.bias, at, [&](auto b) { value += widen<Real>(b); });
        if constexpr (std::is_same_v<Real, float>) {
            value = activate(call.activation, value);
            with_element<Real>(call.c, at, [&]<typename T>(T& c) { c = round_to<T>(value); });
        } else {
            element<Real>(call.c, at) = value;
        }
    });
    // In the loop above, the constants of fp64's erf and exp would spill registers.
    if constexpr (std::is_same_v<Real, double>) {
        if (call.activation == Activation::none) return;
        for_each_element(call, first_batch, [&](Position at) {
            double& c = element<double>(call.c, at);
            c = activate(call.activation, c);
        });
    }
}

template <typename Sum, typename Real>
void launch_finish(const Call& call) {
    launch(finish<Sum, Real>, call, Real(call.alpha), Real(call.beta));
}

}  // namespace simplegemm

using namespace simplegemm;

// c = a, both m×n.
ENTRY_POINT simplegemm_copy(const Call* call) {
    return error_of([&] {
        switch (call->a.type) {
            case Type::fp8:
            case Type::int8: return launch(copy<uint8_t>, *call);
            case Type::fp16:
            case Type::bf16: return launch(copy<uint16_t>, *call);
            case Type::fp32:
            case Type::int32: return launch(copy<uint32_t>, *call);
            case Type::fp64: return launch(copy<uint64_t>, *call);
        }
    });
}

// c = activation(alpha * scale_a * scale_b * sum + beta * c + bias), where a holds k slices of partial
// sums, each a whole batch of m×n matrices. With k = 0 there is no product and a is not read.
ENTRY_POINT simplegemm_finish(const Call* call) {
    return error_of([&] {
        if (call->c.type == Type::int32) return launch_finish<int32_t, int32_t>(*call);
        if (call->c.type == Type::fp64) return launch_finish<double, double>(*call);
        if (call->a.type == Type::int32) return launch_finish<int32_t, float>(*call);
        launch_finish<float, float>(*call);
    });
}
