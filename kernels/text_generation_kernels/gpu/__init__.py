"""The triton back end. docs/gpu.md describes its kernels, and the rules that a new one must keep."""
