"""`gemm` and `plan`: arrays in, checks, the plan cache, arrays out."""
