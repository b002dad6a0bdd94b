"""The paged cache's memory. Which block holds what is the router's business."""

import math
from typing import NamedTuple

import torch

from text_generation_kernels.backend import Backend
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.models.model import Model
from text_generation_server.system.errors import StartupError

BLOCK_SIZE = 32


class BlockCounts(NamedTuple):
    """A sequence holds all its lasting blocks, but only those of its recent ones that its next token can reach."""

    full: int
    sliding_window: int


def blocks_for(tokens: int) -> int:
    return math.ceil(tokens / BLOCK_SIZE)


def window_blocks(model: Model) -> int:
    """How many recent blocks before its own a token may read, or 0 if the model has none."""
    reaches = [shape.sliding_window for layer in _layers(model) for shape in layer if shape.sliding_window]
    return max(1, blocks_for(max(reaches) - 1)) if reaches else 0


def block_bytes(model: Model, dtype: torch.dtype, cache_dtype: torch.dtype) -> BlockCounts:
    sizes = [0, 0]
    for shape in (shape for layer in _layers(model) for shape in layer):
        sizes[bool(shape.sliding_window)] += (
            math.prod(_block(shape)) * (cache_dtype if shape.may_be_fp8 else dtype).itemsize
        )
    return BlockCounts(*sizes)


def allocate(model: Model, backend: Backend, blocks: int, recent_blocks: int | None = None) -> list[LayerKVCache]:
    def tensor(shape: KVCacheSpec) -> torch.Tensor:
        count = recent_blocks or blocks if shape.sliding_window else blocks
        dtype = backend.cache_dtype if shape.may_be_fp8 else backend.dtype
        return backend.allocate_cache((count, *_block(shape)), dtype)

    try:
        return [[tensor(shape) for shape in layer] for layer in _layers(model)]
    except OSError as error:
        raise StartupError(
            f"A KV cache of {blocks * BLOCK_SIZE} tokens cannot be allocated ({error.strerror}): "
            "lower --max-batch-total-tokens, or raise the process's limit on memory"
        ) from None


def _layers(model: Model) -> list[list[KVCacheSpec]]:
    return model.kv_cache_specs + (model.draft_model.kv_cache_specs if model.draft_model else [])


def _block(shape: KVCacheSpec) -> tuple[int, int, int]:
    return shape.num_kv_heads, math.ceil(BLOCK_SIZE / shape.compress_ratio), shape.head_dim
