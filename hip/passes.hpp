// How the kernels around the GEMM walk a batch of m×n matrices. Types and 64-bit strides are
// run-time values, so one small library serves every problem.
#pragma once

#include <algorithm>

#include "interface.hpp"

namespace simplegemm {

constexpr int block_rows = 4, block_columns = 64;
constexpr int threads = block_rows * block_columns;
constexpr int64_t max_grid_z = 65535;

struct Position {
    int64_t batch, row, column;
};

template <typename Visit>
__device__ void for_each_element(const Call& call, int64_t first_batch, Visit visit) {
    const int64_t first_row = blockIdx.y * block_rows + threadIdx.x / block_columns;
    const int64_t first_column = blockIdx.x * block_columns + threadIdx.x % block_columns;
    for (int64_t row = first_row; row < call.m; row += gridDim.y * block_rows)
        for (int64_t column = first_column; column < call.n; column += gridDim.x * block_columns)
            visit(Position{first_batch + blockIdx.z, row, column});
}

template <typename T>
__device__ T& element(const Matrix& matrix, Position at) {
    return static_cast<T*>(matrix.data)[at.batch * matrix.batch_stride + at.row * matrix.row_stride +
                                        at.column * matrix.column_stride];
}

template <typename... Scalars>
void launch(void (*kernel)(Call, int64_t, Scalars...), const Call& call, Scalars... scalars) {
    // The kernels loop over rows and columns, so the grid only has to fill the GPU.
    const auto blocks = [](int64_t size, int per_block) {
        return unsigned(std::min<int64_t>((size + per_block - 1) / per_block, 128));
    };
    for (int64_t first = 0; first < call.batch; first += max_grid_z) {
        const auto matrices = unsigned(std::min(call.batch - first, max_grid_z));
        const dim3 grid(blocks(call.n, block_columns), blocks(call.m, block_rows), matrices);
        kernel<<<grid, threads, 0, call.stream>>>(call, first, scalars...);
        check(hipGetLastError());
    }
}

}  // namespace simplegemm
