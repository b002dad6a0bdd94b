"""KV cache specs, by which a layer tells the model runner what to allocate for it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class KVCacheSpec(NamedTuple):
    """The spec of one paged tensor, whose shape is [blocks, num_kv_heads, ⌈block size / compress_ratio⌉, head_dim]."""

    num_kv_heads: int
    head_dim: int
    # The tensor has one row for this many consecutive positions.
    compress_ratio: int = 1
    # If set, a token reads only this many positions, its own included, and the tensor uses sliding-window blocks.
    # Otherwise it uses full-attention blocks.
    sliding_window: int | None = None
    # If false, the tensor has the back end's `dtype` even when the rest of the KV cache is FP8.
    may_be_fp8: bool = True


# One layer's paged tensors, in the order of its specs.
LayerKVCache = Sequence[Tensor]
