"""The codebooks of GGUF's IQ1, IQ2 and IQ3 types, which llama.cpp calls grids. The `gguf` package holds them."""

from functools import cache

import torch
from gguf import quants
from torch import Tensor

from text_generation_kernels.layouts import Codebook


@cache
def signed_codebook(type_name: str) -> Codebook:
    """Returns the codebook of an IQ2 or IQ3 type, whose items are magnitudes."""
    return Codebook(_grid(type_name), has_signs=True)


@cache
def iq1_codebook() -> Codebook:
    """Returns the codebook of IQ1_S and IQ1_M, in eighths.

    Those types add ±⅛ to a whole vector. Here the grid appears once with each sign, which is an index's top bit.
    """
    eighths = 8 * _grid("IQ1_S")
    return Codebook(torch.cat([eighths + 1, eighths - 1]), has_signs=False)


def _grid(type_name: str) -> Tensor:
    quant = getattr(quants, type_name)
    quant.init_grid()
    return torch.tensor(quant.grid.reshape(quant.grid_shape), dtype=torch.int8)
