"""What a rank's dry run and flags mean for its memory, in the terms of `checkpoint/placement.py`."""

import math

import torch

from text_generation_server.checkpoint.placement import Requested, ShardNeeds
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.models.model import Model
from text_generation_server.shard.kv_cache import BLOCK_SIZE, block_bytes, blocks_for, window_blocks
from text_generation_server.shard.settings import ShardConfig


def shard_needs(model: Model, config: ModelConfig, ranks: Ranks, dtype: torch.dtype) -> ShardNeeds:
    """`model` may be a dry run's. `dtype` is that of the KV cache."""
    block = block_bytes(model, dtype, dtype)
    return ShardNeeds(
        hidden_size=config.hidden_size,
        num_local_heads=math.ceil(config.num_heads / ranks.world_size),
        kv_bytes_per_token=max(1, math.ceil(block.full / BLOCK_SIZE)),
        min_sliding_window_bytes=block.sliding_window * (window_blocks(model) + 1),
    )


def requested_by(config: ShardConfig, ranks: Ranks, max_positions: int) -> Requested:
    def in_whole_blocks(num_tokens: int) -> int:
        return blocks_for(num_tokens) * BLOCK_SIZE

    longest = in_whole_blocks(min(config.max_total_tokens or max_positions, max_positions))
    prompt = config.max_prompt_tokens + 1 if config.max_prompt_tokens else 0
    cache_size = config.expert_cache_size
    return Requested(
        expert_cache_bytes=None if cache_size is None else cache_size // ranks.local_world_size,
        step_tokens=config.max_batch_prefill_tokens,
        min_kv_tokens=in_whole_blocks(max(config.max_batch_total_tokens or 0, config.max_total_tokens or 0, prompt)),
        max_kv_tokens=in_whole_blocks(config.max_batch_total_tokens or config.max_concurrent_requests * longest),
        longest_request=longest,
    )
