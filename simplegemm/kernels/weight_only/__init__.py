"""The kernels that multiply 16-bit activations by quantized weights, widened in registers."""
