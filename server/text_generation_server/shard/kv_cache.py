"""The paged KV cache's memory. The router decides which block holds what, and which is evicted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from text_generation_kernels.backend import Backend
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.models.model import Model
from text_generation_server.system.errors import StartupError

# The number of tokens in a block.
BLOCK_SIZE = 32


class BlockCounts(NamedTuple):
    """A figure for each of the two block pools.

    A sequence holds full-attention blocks for all its tokens, and sliding-window blocks only for its last few.
    """

    full: int
    sliding_window: int


class KVCache(NamedTuple):
    """The KV cache's tensors, layer by layer. One block table indexes both the model's and its draft model's."""

    layers: Sequence[LayerKVCache]
    draft_layers: Sequence[LayerKVCache]

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for layer in (*self.layers, *self.draft_layers) for tensor in layer]


def blocks_for(num_tokens: int) -> int:
    return math.ceil(num_tokens / BLOCK_SIZE)


def window_blocks(model: Model) -> int:
    """Returns how many sliding-window blocks before its own a token may read, or 0 if the model has no such blocks."""
    windows = [spec.sliding_window for spec in all_specs(model) if spec.sliding_window]
    return max(1, blocks_for(max(windows) - 1)) if windows else 0


def block_bytes(model: Model, dtype: torch.dtype, cache_dtype: torch.dtype) -> BlockCounts:
    """Returns the size of one block of each pool, over all layers."""
    full = sliding_window = 0
    for spec in all_specs(model):
        size = math.prod(_block_shape(spec)) * (cache_dtype if spec.may_be_fp8 else dtype).itemsize
        if spec.sliding_window:
            sliding_window += size
        else:
            full += size
    return BlockCounts(full, sliding_window)


def allocate(model: Model, backend: Backend, num_blocks: int, num_sliding_window_blocks: int | None = None) -> KVCache:
    """Allocates the tensors that the model's layers declare. By default both pools have `num_blocks` blocks."""

    def allocate_tensor(spec: KVCacheSpec) -> torch.Tensor:
        count = (num_sliding_window_blocks or num_blocks) if spec.sliding_window else num_blocks
        dtype = backend.cache_dtype if spec.may_be_fp8 else backend.dtype
        return backend.allocate_cache((count, *_block_shape(spec)), dtype)

    try:
        return KVCache(
            layers=[[allocate_tensor(spec) for spec in layer] for layer in model.kv_cache_specs],
            draft_layers=[[allocate_tensor(spec) for spec in layer] for layer in _draft_specs(model)],
        )
    except OSError as error:
        raise StartupError(
            f"A KV cache of {num_blocks * BLOCK_SIZE} tokens cannot be allocated ({error.strerror}): "
            "lower --max-batch-total-tokens, or raise the process's limit on memory"
        ) from None


def _draft_specs(model: Model) -> Sequence[Sequence[KVCacheSpec]]:
    return model.draft_model.kv_cache_specs if model.draft_model else []


def all_specs(model: Model) -> list[KVCacheSpec]:
    """Returns the specs in the order of `KVCache.tensors`."""
    return [spec for layer in (*model.kv_cache_specs, *_draft_specs(model)) for spec in layer]


def _block_shape(spec: KVCacheSpec) -> tuple[int, int, int]:
    return spec.num_kv_heads, math.ceil(BLOCK_SIZE / spec.compress_ratio), spec.head_dim
