"""GEMM kernels for every weight layout."""
