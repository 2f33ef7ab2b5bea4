// The C interface. simplegemm/hip/library.py mirrors these structures with ctypes.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>

namespace simplegemm {

enum class Type : int32_t { fp16, bf16, fp32, int8, int32, fp64, fp8 };
enum class Activation : int32_t { none, relu, gelu, gelu_tanh, silu };

// Strides count elements. An operand that the call does not have is a null `data`.
struct Matrix {
    void* data;
    int64_t row_stride, column_stride, batch_stride;
    Type type;
};

// c = activation(alpha * (scale_a * a) @ (scale_b * b).T + beta * c + bias), with a m×k, b n×k,
// c and bias m×n, scale_a m×1 and scale_b n×1.
struct Call {
    int64_t m, n, k, batch;
    Matrix a, b, c, bias, scale_a, scale_b;
    double alpha, beta;
    double alpha_imaginary, beta_imaginary;  // these and the signs are for complex.cpp
    int32_t signs[4];
    Activation activation;
    hipStream_t stream;
};

inline void check(hipError_t status) {
    if (status != hipSuccess) throw std::runtime_error(hipGetErrorString(status));
}

// An exception that crossed into Python would abort the process, so it becomes a message.
template <typename Launch>
const char* error_of(Launch launch) noexcept {
    static thread_local std::string message;
    try {
        // Asked first because composable_kernel reports a missing GPU as an unsupported shape.
        int devices = 0;
        check(hipGetDeviceCount(&devices));
        launch();
        return nullptr;
    } catch (const std::exception& error) {
        message = error.what();
        return message.c_str();
    }
}

}  // namespace simplegemm

// An entry point enqueues its kernel and returns null, or says why it did not.
#define ENTRY_POINT extern "C" __attribute__((visibility("default"))) const char*
