"""`enable`: our kernels under PyTorch's own CUDA operators, beneath autograd."""
