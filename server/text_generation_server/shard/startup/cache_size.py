"""Sizing the KV cache from the free memory."""

import torch
from loguru import logger
from rich.filesize import decimal

from text_generation_kernels.backend import Backend
from text_generation_server.checkpoint.memory import kv_cache_budget
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.models.model import Model
from text_generation_server.shard.kv_cache import BLOCK_SIZE, BlockCounts, block_bytes, blocks_for, window_blocks
from text_generation_server.shard.kv_connector.writer import MAX_COPIED_BYTES
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.system.errors import StartupError
from text_generation_server.system.resources import available_memory

# At most this share of the KV cache goes to sliding-window blocks.
_SLIDING_WINDOW_SHARE = 0.5


def bytes_per_token(model: Model, backend: Backend) -> int:
    """Returns the KV bytes per token in the full-attention layers.

    It is at least 1, because the router allocates full-attention blocks even if every layer has a sliding window.
    """
    return max(1, block_bytes(model, backend.dtype, backend.cache_dtype).full // BLOCK_SIZE)


def max_seq_len(model: Model, config: ShardConfig) -> int:
    return min(config.max_total_tokens or model.max_positions, model.max_positions)


def count_blocks(
    model: Model, backend: Backend, ranks: Ranks, config: ShardConfig, cache_bytes: int | None = None
) -> BlockCounts:
    """Returns the sizes of the two block pools, which are the same on every rank.

    `cache_bytes` is the memory that a profile run or a plan left for the KV cache. Without either, it is estimated.
    """
    token_bytes = bytes_per_token(model, backend)
    # Free memory means little until every rank has loaded its weights.
    ranks.barrier()
    budget = max(_estimate_budget(model, backend, ranks, config) if cache_bytes is None else cache_bytes, 0)
    requested_tokens = config.max_batch_total_tokens
    if requested_tokens and backend.device.type != "cpu":
        # TGI ignores the flag on GPUs, so manifests hold stale values that would shrink the cache.
        logger.warning("--max-batch-total-tokens has no effect on {}: the cache is sized from memory", backend.device)
        requested_tokens = None

    num_sliding_window = 0
    if sliding_window_block_bytes := block_bytes(model, backend.dtype, backend.cache_dtype).sliding_window:
        affordable = int(budget * _SLIDING_WINDOW_SHARE) // sliding_window_block_bytes
        wanted = _count_sliding_window_blocks(window_blocks(model), config, requested_tokens, affordable)
        num_sliding_window = ranks.all_reduce_min(wanted)
    sliding_window_bytes = num_sliding_window * sliding_window_block_bytes

    max_blocks = ranks.all_reduce_min(max(budget - sliding_window_bytes, 0) // (token_bytes * BLOCK_SIZE))
    limits = {"--max-batch-total-tokens": requested_tokens, "--max-total-tokens": config.max_total_tokens}
    for flag, tokens in limits.items():
        if tokens and blocks_for(tokens) > max_blocks:
            raise StartupError(
                f"{flag} {tokens} needs a cache of {decimal(tokens * token_bytes)}, "
                f"but the free memory holds {max_blocks * BLOCK_SIZE} tokens: lower it to that or less"
            )
    if not max_blocks:
        raise StartupError(f"The model and a step leave {decimal(budget)} of memory, which is too little for a cache")

    if requested_tokens:
        num_full = blocks_for(requested_tokens)
    else:
        num_full = min(max_blocks, config.max_concurrent_requests * blocks_for(max_seq_len(model, config)))
    num_tokens = num_full * BLOCK_SIZE
    logger.info("The cache holds {} tokens in up to {}", num_tokens, decimal(num_tokens * token_bytes))
    if num_sliding_window:
        num_requests = num_sliding_window // (window_blocks(model) + 1)
        logger.info("Windows take up to {} more, for {} requests at once", decimal(sliding_window_bytes), num_requests)
    return BlockCounts(num_full, num_sliding_window)


def _count_sliding_window_blocks(window: int, config: ShardConfig, full_tokens: int | None, affordable: int) -> int:
    """Returns the size of the sliding-window pool, for a model whose tokens read `window` blocks before their own."""
    blocks_to_run = window + 1
    # Each request also leaves the end of its prompt in the prefix cache, and two full steps may be in flight.
    in_flight = 2 * blocks_for(config.step_tokens)
    wanted = config.max_concurrent_requests * (blocks_to_run + window) + in_flight
    if full_tokens:
        # A sliding-window block is of use only beside a full-attention one. The rest lets a second request start.
        wanted = min(wanted, blocks_for(full_tokens) + blocks_to_run)
    return max(min(wanted, affordable), blocks_to_run)


def _estimate_budget(model: Model, backend: Backend, ranks: Ranks, config: ShardConfig) -> int:
    free_bytes = _free_memory(backend.device, ranks) - (MAX_COPIED_BYTES if config.prefix_cache_dir else 0)
    return kv_cache_budget(free_bytes, config.step_tokens, model.hidden_size)


def _free_memory(device: torch.device, ranks: Ranks) -> int:
    if device.type in ("cpu", "mps"):
        return available_memory() // ranks.local_world_size
    torch.accelerator.empty_cache()
    free, _ = torch.accelerator.get_memory_info(device)
    return free
