"""GEMM for every weight layout: out[M, N] = x[M, K] × weight[N, K]ᵀ.

M counts tokens, N a matrix's outputs and K its inputs. `pack.py` packs a weight once, into the form that
`matrix.py` describes. `tiles.py` chooses the block sizes of a call, and `kernel.py` multiplies.
"""
