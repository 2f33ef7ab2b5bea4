// One instance of composable_kernel's batched XDL GEMM.
// simplegemm/hip/instances.py defines the SG_ macros, and says which calls an instance takes.
#include <array>
#include <iostream>  // CK uses it without including it
#include <limits>
#include <tuple>

// CK's two fp8 types stand for one pair of encodings in a build. The MFMA reads the GPU's own.
#define CK_USE_OCP_FP8 SG_OCP_FP8
#define CK_USE_FNUZ_FP8 (!SG_OCP_FP8)

#include "ck/utility/common_header.hpp"
#include "ck/tensor_operation/gpu/device/device_batched_gemm_multi_d.hpp"
#include "ck/tensor_operation/gpu/device/gemm_specialization.hpp"
#include "ck/tensor_operation/gpu/device/tensor_layout.hpp"
#include "ck/tensor_operation/gpu/element/element_wise_operation.hpp"
#include "ck/tensor_operation/gpu/grid/gridwise_gemm_xdl_cshuffle_v3_multi_d.hpp"
#include "epilogue.hpp"

// CK's own split-K adds with atomics, in an order that changes from run to run. We never ask for
// it, yet its launcher names those kernels. Renaming them to the plain ones spares their build.
#define AtomicAdd Set
#include "ck/tensor_operation/gpu/device/impl/device_batched_gemm_multiple_d_xdl_cshuffle_v3.hpp"
#undef AtomicAdd

namespace simplegemm {

using fp16 = ck::half_t;
using bf16 = ck::bhalf_t;
using fp32 = float;
using fp64 = double;
using e4m3 = ck::f8_ocp_t;
using e5m2 = ck::bf8_ocp_t;
using e4m3fnuz = ck::f8_fnuz_t;
using e5m2fnuz = ck::bf8_fnuz_t;
using int8 = int8_t;
using int32 = int32_t;

using InputA = SG_A;
using InputB = SG_B;
using Output = SG_OUTPUT;
using Bias = SG_BIAS;
using Sum = SG_SUM;
using Real = SG_REAL;  // of the epilogue's arithmetic
// CK's main loop has one type for both operands, and fp16 holds every fp8 value exactly.
using Multiplied = std::conditional_t<std::is_same_v<InputA, InputB>, InputA, fp16>;

using ck::Sequence;
using Row = ck::tensor_layout::gemm::RowMajor;
using Column = ck::tensor_layout::gemm::ColumnMajor;
using PassThrough = ck::tensor_operation::element_wise::PassThrough;

constexpr int threads = 256;  // 2×2 waves of 64

// How the block loads a Rows×SG_TILE_K tile, which CK sees as (K / k_pack, Rows, k_pack).
template <int Rows, bool KMajor>
struct TileLoad {
    // An MN-major tile is transposed in registers, so a short pack leaves threads for wide loads.
    static constexpr int k_pack = std::min<int>(16 / sizeof(InputA), KMajor ? 16 : 4);
    static constexpr int k_threads = SG_TILE_K / k_pack;
    static constexpr int row_threads = threads / k_threads;
    static constexpr int vector_dimension = KMajor ? 2 : 1;
    static constexpr int vector = std::min(SG_LOAD_VECTOR, KMajor ? k_pack : Rows / row_threads);
    using Threads = Sequence<k_threads, row_threads, 1>;
    using Order = std::conditional_t<KMajor, Sequence<1, 0, 2>, Sequence<0, 2, 1>>;
};
using LoadA = TileLoad<SG_TILE_M, SG_A_K_MAJOR>;
using LoadB = TileLoad<SG_TILE_N, SG_B_K_MAJOR>;

// The block stores one MFMA tile of each wave at a time.
constexpr int store_threads_n = 2 * SG_MFMA / SG_STORE_VECTOR;
using StoreThreads = Sequence<1, threads / store_threads_n, 1, store_threads_n>;

ck::index_t narrow(int64_t value) {
    if (value < 0 || value > std::numeric_limits<ck::index_t>::max()) {
        throw std::out_of_range(std::to_string(value) + " does not fit composable_kernel's 32-bit sizes");
    }
    return static_cast<ck::index_t>(value);
}

ck::index_t leading_stride(const Matrix& matrix, bool row_major) {
    return narrow(row_major ? matrix.row_stride : matrix.column_stride);
}

// An m×n input of the epilogue: one of CK's D tensors. A vector is a matrix with a stride of 0.
// CK spreads a load of width 1 over the stored vector, which is what one value a row needs.
template <Matrix Call::*Field, typename T, bool PerRow>
struct Extra {
    using Element = T;
    using Layout = std::conditional_t<PerRow, Column, Row>;
    static constexpr auto field = Field;
    static constexpr int vector = PerRow ? 1 : SG_STORE_VECTOR;
};

template <bool Used, typename T>
using Optional = std::conditional_t<Used, std::tuple<T>, std::tuple<>>;

enum class Scale { none, tensor, row };
constexpr Scale scale_a = Scale::SG_SCALE_A, scale_b = Scale::SG_SCALE_B;

using Extras = decltype(std::tuple_cat(
    Optional<scale_a == Scale::row, Extra<&Call::scale_a, fp32, true>>{},
    Optional<scale_b == Scale::row, Extra<&Call::scale_b, fp32, false>>{},
    Optional<SG_READS_C, Extra<&Call::c, Output, false>>{},
    Optional<SG_HAS_BIAS, Extra<&Call::bias, Bias, SG_BIAS_PER_ROW>>{}));

// Read as constant memory, a scale is loaded once for a wave, not again after each store to C.
__device__ inline fp32 load_once(const void* scale) {
    return *(const __attribute__((address_space(4))) fp32*)scale;
}

struct Epilogue {
    Real alpha, beta;
    const void *tensor_scale_a, *tensor_scale_b;

    template <typename... Values>
    __device__ void operator()(Output& result, const Sum& sum, const Values&... extras) const {
        const Real terms[] = {widen<Real>(sum), widen<Real>(extras)...};  // in the order of Extras
        int next = 0;
        Real value = terms[next++];
        if constexpr (scale_a == Scale::tensor) value *= load_once(tensor_scale_a);
        if constexpr (scale_a == Scale::row) value *= terms[next++];
        if constexpr (scale_b == Scale::tensor) value *= load_once(tensor_scale_b);
        if constexpr (scale_b == Scale::row) value *= terms[next++];
        value *= alpha;
        if constexpr (SG_READS_C) value += beta * terms[next++];
        if constexpr (SG_HAS_BIAS) value += terms[next++];
        result = round_to<Output>(activate(Activation::SG_ACTIVATION, value));
    }
};

// CK's B is K×N, so our K-major B is its column-major one. Sums reach the epilogue unrounded.
template <typename... D>
using Gemm = ck::tensor_operation::device::DeviceBatchedGemmMultiD_Xdl_CShuffle_V3<
    std::conditional_t<SG_A_K_MAJOR, Row, Column>, std::conditional_t<SG_B_K_MAJOR, Column, Row>,
    ck::Tuple<typename D::Layout...>, Row,
    InputA, InputB, ck::Tuple<typename D::Element...>, Output, Sum, Sum,
    PassThrough, PassThrough, Epilogue,
    ck::tensor_operation::device::GemmSpecialization::MNKPadding,
    threads, SG_TILE_M, SG_TILE_N, SG_TILE_K, LoadA::k_pack, LoadB::k_pack,
    SG_MFMA, SG_MFMA, SG_TILE_M / (2 * SG_MFMA), SG_TILE_N / (2 * SG_MFMA),
    LoadA::Threads, LoadA::Order, LoadA::Order, LoadA::vector_dimension, LoadA::vector, LoadA::k_pack, false,
    LoadB::Threads, LoadB::Order, LoadB::Order, LoadB::vector_dimension, LoadB::vector, LoadB::k_pack, false,
    1, 1, StoreThreads, Sequence<SG_STORE_VECTOR, D::vector...>,
    ck::BlockGemmPipelineScheduler::Intrawave, ck::BlockGemmPipelineVersion::SG_PIPELINE,
    Multiplied, Multiplied, InputA, InputB>;

template <typename... D>
void launch(const Call& call, std::tuple<D...>) {
    const auto c_stride = leading_stride(call.c, true);
    const auto argument = Gemm<D...>::MakeArgument(
        call.a.data, call.b.data, {(call.*D::field).data...}, call.c.data,
        narrow(call.m), narrow(call.n), narrow(call.k), narrow(call.batch),
        leading_stride(call.a, SG_A_K_MAJOR), leading_stride(call.b, SG_B_K_MAJOR),
        {(D::field == &Call::c ? c_stride : 0)...}, c_stride,
        narrow(call.a.batch_stride), narrow(call.b.batch_stride),
        {narrow((call.*D::field).batch_stride)...}, narrow(call.c.batch_stride),
        PassThrough{}, PassThrough{},
        Epilogue{Real(call.alpha), Real(call.beta), call.scale_a.data, call.scale_b.data});
    if (!Gemm<D...>::IsSupportedArgument(argument)) {
        throw std::invalid_argument("composable_kernel refuses this shape or this GPU");
    }
    Gemm<D...>::MakeInvoker().Run(argument, StreamConfig{call.stream});
}

}  // namespace simplegemm

ENTRY_POINT simplegemm_gemm(const simplegemm::Call* call) {
    return simplegemm::error_of([&] { simplegemm::launch(*call, simplegemm::Extras{}); });
}
