// The passes before and after the real product that stands for a complex one.
// Both see a complex matrix as real pairs: its type is the real one, and its strides count those.
#include "passes.hpp"

namespace simplegemm {

template <typename Real>
__global__ __launch_bounds__(threads) void expand(Call call, int64_t first_batch) {
    const Real upper = call.signs[0], lower = call.signs[1], corner = call.signs[2];
    for_each_element(call, first_batch, [&](Position at) {
        const Real* pair = &element<Real>(call.a, at);
        const Real x = pair[0], y = pair[1];
        const auto block = [&](int row, int column) -> Real& {
            return element<Real>(call.c, {at.batch, call.k * at.row + row, 2 * at.column + column});
        };
        block(0, 0) = x;
        block(0, 1) = upper * y;
        if (call.k == 1) return;
        block(1, 0) = lower * y;
        block(1, 1) = corner * x;
    });
}

template <typename Real>
struct Complex {
    Real x, y;
};

template <typename Real>
__global__ __launch_bounds__(threads) void combine(Call call, int64_t first_batch, Complex<Real> alpha,
                                                   Complex<Real> beta) {
    for_each_element(call, first_batch, [&](Position at) {
        Complex<Real> total{0, 0};
        const auto add = [&](const Matrix& term, int32_t sign, Complex<Real> factor) {
            if (sign == 0) return;
            const Real* pair = &element<Real>(term, at);
            const Real x = pair[0], y = sign < 0 ? -pair[1] : pair[1];
            total.x += factor.x * x;
            total.y += factor.x * y;
            if (factor.y == 0) return;  // a real factor must not turn an infinity into a NaN
            total.x -= factor.y * y;
            total.y += factor.y * x;
        };
        add(call.a, call.signs[0], alpha);
        add(call.c, call.signs[1], beta);
        add(call.bias, call.signs[2], {1, 0});
        Real* pair = &element<Real>(call.c, at);
        pair[0] = total.x;
        pair[1] = call.signs[3] < 0 ? -total.y : total.y;
    });
}

template <typename Real>
void launch_combine(const Call& call) {
    const Complex<Real> alpha{Real(call.alpha), Real(call.alpha_imaginary)};
    launch(combine<Real>, call, alpha, Complex<Real>{Real(call.beta), Real(call.beta_imaginary)});
}

}  // namespace simplegemm

using namespace simplegemm;

// Writes each x + iy of the m×n matrix a into c, as the first k rows of the block
// [[x, upper * y], [lower * y, corner * x]]. The signs are upper, lower and corner.
ENTRY_POINT simplegemm_expand(const Call* call) {
    return error_of([&] { launch(call->c.type == Type::fp64 ? expand<double> : expand<float>, *call); });
}

// c = alpha * a + beta * c + bias, all m×n, where a may be c itself. The signs are for a, the old
// c, bias and the new c: -1 conjugates, and 0 leaves the term out.
ENTRY_POINT simplegemm_combine(const Call* call) {
    return error_of([&] {
        call->c.type == Type::fp64 ? launch_combine<double>(*call) : launch_combine<float>(*call);
    });
}
