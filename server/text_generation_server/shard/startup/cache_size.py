"""How many blocks the cache gets."""

import torch
from loguru import logger
from rich.filesize import decimal

from text_generation_kernels.backend import Backend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.models.model import Model
from text_generation_server.shard.kv_cache import BLOCK_SIZE, ByKind, block_bytes, blocks_for, reach
from text_generation_server.shard.settings import Limits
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
    return max(1, block_bytes(model, backend.dtype, backend.cache_dtype).lasting // BLOCK_SIZE)


def longest_sequence(model: Model, limits: Limits) -> int:
    return min(limits.max_total_tokens or model.max_positions, model.max_positions)


def count_blocks(model: Model, backend: Backend, ranks: Ranks, limits: Limits, room: int | None = None) -> ByKind:
    """The cache's size, which is the same on every rank. `room` is the bytes that it may take, if that was measured."""
    size = token_bytes(model, backend)
    room = max(_estimate_room(model, backend, ranks, limits) if room is None else room, 0)
    asked = limits.max_batch_total_tokens
    if asked and backend.device.type != "cpu":
        # TGI ignores the flag on GPUs, so manifests hold stale values that would shrink the cache.
        logger.warning("--max-batch-total-tokens has no effect on {}: the cache is sized from memory", backend.device)
        asked = None

    recent, recent_size = 0, block_bytes(model, backend.dtype, backend.cache_dtype).recent
    if recent_size:
        recent = ranks.least(_count_recent(reach(model), limits, asked, int(room * _RECENT_SHARE) // recent_size))
    fitting = ranks.least(max(room - recent * recent_size, 0) // (size * BLOCK_SIZE))
    for flag, tokens in (("--max-batch-total-tokens", asked), ("--max-total-tokens", limits.max_total_tokens)):
        if tokens and blocks_for(tokens) > fitting:
            raise StartupError(
                f"{flag} {tokens} needs a cache of {decimal(tokens * size)}, "
                f"but the free memory holds {fitting * BLOCK_SIZE} tokens: lower it to that or less"
            )
    if not fitting:
        raise StartupError(f"The model and a step leave {decimal(room)} of memory, which is too little for a cache")
    longest = longest_sequence(model, limits)
    blocks = blocks_for(asked) if asked else min(fitting, limits.max_concurrent_requests * blocks_for(longest))
    logger.info("The cache holds {} tokens in up to {}", blocks * BLOCK_SIZE, decimal(blocks * BLOCK_SIZE * size))
    if recent:
        sequences = recent // (reach(model) + 1)
        logger.info("Windows take up to {} more, for {} requests at once", decimal(recent * recent_size), sequences)
    return ByKind(blocks, recent)


def _count_recent(reach: int, limits: Limits, lasting_tokens: int | None, affordable: int) -> int:
    """Enough for each request to run and to leave the end of its prompt cached, and for two full steps in flight."""
    wanted = limits.max_concurrent_requests * (2 * reach + 1) + 2 * blocks_for(limits.max_batch_prefill_tokens)
    if lasting_tokens:
        # A recent block is of use only beside a lasting one. The rest is room for a second request to start.
        wanted = min(wanted, blocks_for(lasting_tokens) + reach + 1)
    return max(min(wanted, affordable), reach + 1)


def _estimate_room(model: Model, backend: Backend, ranks: Ranks, limits: Limits) -> int:
    ranks.least(0)  # Free memory means little until every rank has loaded.
    free = _free_memory(backend.device, ranks)
    step = _STEP_BYTES + limits.max_batch_prefill_tokens * model.hidden * _STEP_STATES_PER_TOKEN * 4
    return int((free - min(step, free // 2)) * _MEMORY_SHARE)


def _free_memory(device: torch.device, ranks: Ranks) -> int:
    if device.type in ("cpu", "mps"):
        return available_memory() // ranks.local_size
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device)[0]
