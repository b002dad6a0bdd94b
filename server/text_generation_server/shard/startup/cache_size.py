"""How many blocks the cache gets."""

import torch
from loguru import logger
from rich.filesize import decimal

from text_generation_kernels.backend import Backend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.models.model import Model
from text_generation_server.shard.kv_cache import BLOCK_SIZE, BlockCounts, block_bytes, blocks_for, window_blocks
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.system.errors import StartupError
from text_generation_server.system.resources import available_memory

# Of the memory that is free once the model is loaded and a step has room.
_MEMORY_SHARE = 0.9
# The most of that which goes to recent blocks.
_RECENT_SHARE = 0.5
# A step's room: a part for logits and expanded attention, and some hidden states' worth for each token.
_STEP_BYTES = 768 << 20
_STEP_STATES_PER_TOKEN = 32


def token_bytes(model: Model, backend: Backend) -> int:
    """In lasting blocks. A model of windows alone has nothing in them, and they are still counted out."""
    return max(1, block_bytes(model, backend.dtype, backend.cache_dtype).full // BLOCK_SIZE)


def longest_sequence(model: Model, config: ShardConfig) -> int:
    return min(config.max_total_tokens or model.max_positions, model.max_positions)


def count_blocks(
    model: Model, backend: Backend, ranks: Ranks, config: ShardConfig, room: int | None = None
) -> BlockCounts:
    """The cache's size, which is the same on every rank. `room` is the bytes that it may take, if that was measured."""
    size = token_bytes(model, backend)
    room = max(_estimate_room(model, backend, ranks, config) if room is None else room, 0)
    asked = config.max_batch_total_tokens
    if asked and backend.device.type != "cpu":
        # TGI ignores the flag on GPUs, so manifests hold stale values that would shrink the cache.
        logger.warning("--max-batch-total-tokens has no effect on {}: the cache is sized from memory", backend.device)
        asked = None

    recent, recent_size = 0, block_bytes(model, backend.dtype, backend.cache_dtype).sliding_window
    if recent_size:
        recent = ranks.all_reduce_min(
            _count_recent(window_blocks(model), config, asked, int(room * _RECENT_SHARE) // recent_size)
        )
    fitting = ranks.all_reduce_min(max(room - recent * recent_size, 0) // (size * BLOCK_SIZE))
    for flag, tokens in (("--max-batch-total-tokens", asked), ("--max-total-tokens", config.max_total_tokens)):
        if tokens and blocks_for(tokens) > fitting:
            raise StartupError(
                f"{flag} {tokens} needs a cache of {decimal(tokens * size)}, "
                f"but the free memory holds {fitting * BLOCK_SIZE} tokens: lower it to that or less"
            )
    if not fitting:
        raise StartupError(f"The model and a step leave {decimal(room)} of memory, which is too little for a cache")
    longest = longest_sequence(model, config)
    blocks = blocks_for(asked) if asked else min(fitting, config.max_concurrent_requests * blocks_for(longest))
    logger.info("The cache holds {} tokens in up to {}", blocks * BLOCK_SIZE, decimal(blocks * BLOCK_SIZE * size))
    if recent:
        sequences = recent // (window_blocks(model) + 1)
        logger.info("Windows take up to {} more, for {} requests at once", decimal(recent * recent_size), sequences)
    return BlockCounts(blocks, recent)


def _count_recent(reach: int, config: ShardConfig, lasting_tokens: int | None, affordable: int) -> int:
    """Enough for each request to run and to leave the end of its prompt cached, and for two full steps in flight."""
    wanted = config.max_concurrent_requests * (2 * reach + 1) + 2 * blocks_for(config.max_batch_prefill_tokens)
    if lasting_tokens:
        # A recent block is of use only beside a lasting one. The rest is room for a second request to start.
        wanted = min(wanted, blocks_for(lasting_tokens) + reach + 1)
    return max(min(wanted, affordable), reach + 1)


def _estimate_room(model: Model, backend: Backend, ranks: Ranks, config: ShardConfig) -> int:
    ranks.all_reduce_min(0)  # Free memory means little until every rank has loaded.
    free = _free_memory(backend.device, ranks)
    step = _STEP_BYTES + config.max_batch_prefill_tokens * model.hidden_size * _STEP_STATES_PER_TOKEN * 4
    return int((free - min(step, free // 2)) * _MEMORY_SHARE)


def _free_memory(device: torch.device, ranks: Ranks) -> int:
    if device.type in ("cpu", "mps"):
        return available_memory() // ranks.local_world_size
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device)[0]
