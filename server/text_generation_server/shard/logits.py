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
    """A [rows, vocab_size] tensor of logits, with a NumPy view for sampling on the host."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.num_rows = len(tensor)
        self._shared_rows: Sequence[NDArray[np.float32]] | None = None

    def on_host(self) -> "Sequence[NDArray[np.float32]]":
        """Returns the rows as float32 arrays.

        A graph writes to the same tensor in every replay, so rows that share its memory are kept for the next step.
        Making them is slow after a forward pass, which has flushed torch's code from the CPU's caches.
        """
        if self._shared_rows is not None:
            return self._shared_rows
        rows = list(self.tensor.float().numpy(force=True))
        if self.tensor.is_cpu and self.tensor.dtype == torch.float32:
            self._shared_rows = rows
        return rows
