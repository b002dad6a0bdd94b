"""How a layer declares its KV cache."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class KVCacheSpec(NamedTuple):
    """One paged tensor of a layer, which is [blocks, heads, ⌈block size / stride⌉, width]."""

    num_kv_heads: int
    head_dim: int
    # It has a row for each run of this many positions.
    compress_ratio: int = 1
    # If a token reads only this many positions, its own included, the tensor is made of recent blocks.
    sliding_window: int | None = None
    # Otherwise it is in the back end's `dtype`, whatever `--kv-cache-dtype` says.
    may_be_fp8: bool = True


LayerKVCache = Sequence[Tensor]
