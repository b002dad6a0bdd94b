"""The triton back end: GPU kernels behind the op interface.

`backend.py` maps each op to its kernel. docs/internals/gpu-kernels.md gives the rules that a new kernel must keep.
"""
