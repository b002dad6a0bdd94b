"""Host-to-device copies that do not make the host wait."""

from array import array
from typing import Any

import torch
from torch import Tensor


def pinned_copy(values: "array[Any]", dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies `values` to pinned memory, from which they can go to `device` with `non_blocking`.

    torch keeps a pool of pinned buffers, and reuses one only once the transfers that read it have finished.
    """
    if not values:
        return torch.empty(0, dtype=dtype)
    source = torch.frombuffer(values, dtype=dtype)
    return torch.empty(len(source), dtype=dtype, pin_memory=device.type == "cuda").copy_(source)


def upload(values: "array[Any]", dtype: torch.dtype, device: torch.device) -> Tensor:
    """Starts to copy `values`, whose items are of `dtype`, to a new tensor on `device`."""
    return pinned_copy(values, dtype, device).to(device, non_blocking=True)
