"""simplegemm inside PyTorch programs: `enable`, `linear`, `matmul` and switched layers."""
