"""The logits that the model runner hands to the sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    # The GPU tests run the model runner on machines that have only torch and Triton.
    import numpy as np
    from numpy.typing import NDArray


class Logits:
    """A [rows, vocab_size] tensor of logits, with its rows in NumPy for sampling on the host.

    `is_static` marks a graph's output, which every replay overwrites.
    """

    def __init__(self, tensor: Tensor, is_static: bool = False) -> None:
        self.tensor = tensor
        self.num_rows = len(tensor)
        self._is_static = is_static
        self._rows: Sequence[NDArray[np.float32]] | None = None

    def on_host(self) -> "Sequence[NDArray[np.float32]]":
        """Returns the rows as float32 arrays.

        They are kept for the next call, unless they are copies that a replay would make stale. Even views are slow to
        make after a forward pass, which has flushed torch's code from the CPU's caches.
        """
        if self._rows is not None:
            return self._rows
        rows = list(self.tensor.float().numpy(force=True))
        shares_memory = self.tensor.is_cpu and self.tensor.dtype == torch.float32
        if shares_memory or not self._is_static:
            self._rows = rows
        return rows
