"""From a loaded model to passes that are ready for requests: the cache, the recordings and the warm-up."""

import gc
import math
import os
import time

import torch
from loguru import logger

from text_generation_kernels.backend import Backend, Chunk
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.models.model import Model
from text_generation_server.shard import kv_cache
from text_generation_server.shard.kv_cache import BlockCounts
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup import cache_size, warmup
from text_generation_server.system.errors import StartupError

# TGI's defaults.
_CUDA_GRAPHS = (1, 2, 4, 8, 16, 32)
_WIGGLE_ROOM = "0.9"
# For the allocator's fragments, and for a peak that falls between two rehearsed steps.
_SPARE_BYTES = 512 << 20


def start_passes(
    model: Model, backend: Backend, ranks: Ranks, settings: ShardConfig
) -> tuple[ModelRunner, BlockCounts]:
    """The passes, and the numbers of blocks in their cache."""
    if backend.compiles_kernels and backend.device.type != "cpu":
        try:
            return _start_on_gpu(model, backend, ranks, settings)
        except torch.OutOfMemoryError:
            raise StartupError(
                "The GPU ran out of memory in warm-up: lower --max-batch-prefill-tokens, --cuda-graphs or "
                "--cuda-memory-fraction, or raise --num-shard"
            ) from None
    for flag, value in (
        ("--cuda-graphs", settings.cuda_graphs),
        ("--cuda-memory-fraction", settings.cuda_memory_fraction),
    ):
        if value:
            logger.warning("{} has no effect with the {} back end on {}", flag, backend.name, backend.device)
    blocks = cache_size.count_blocks(model, backend, ranks, settings)
    passes = ModelRunner(model, backend, kv_cache.allocate(model, backend, *blocks))
    if ranks.world_size == 1:
        passes.capture_graphs()
        backend.tune(lambda: list(passes.logits([Chunk(0, 1, [0])], [0], [0])))
    return passes, blocks


def _start_on_gpu(
    model: Model, backend: Backend, ranks: Ranks, settings: ShardConfig
) -> tuple[ModelRunner, BlockCounts]:
    limits, started = settings, time.monotonic()
    tokens, fraction = limits.max_batch_prefill_tokens, (settings.cuda_memory_fraction or 1) * _wiggle_room()
    sizes = _CUDA_GRAPHS if settings.cuda_graphs is None else settings.cuda_graphs
    _, total = torch.accelerator.get_memory_info(backend.device)
    longest = ranks.all_reduce_min(
        min(cache_size.longest_sequence(model, limits), total // cache_size.token_bytes(model, backend))
    )

    def rehearse(blocks: BlockCounts) -> ModelRunner:
        passes = ModelRunner(model, backend, kv_cache.allocate(model, backend, *blocks))
        warmup.compile_kernels(passes, tokens, longest)
        passes.capture_graphs(sizes)
        return passes

    logger.info("Compiling kernels and measuring memory. Triton keeps what it compiles, so the next start is quicker")
    torch.accelerator.empty_cache()
    trial = rehearse(BlockCounts(1, 1))
    warmup.reach_peak_memory(trial, tokens, longest, max(sizes, default=1))
    # torch still holds all that the steps took. The driver also counts the graphs, the kernels' code and NCCL.
    torch.accelerator.synchronize()
    free, _ = torch.accelerator.get_memory_info(backend.device)
    room = free - int(total * (1 - fraction)) - _SPARE_BYTES
    blocks = cache_size.count_blocks(model, backend, ranks, limits, room)
    del trial
    # Its graphs' memory must be free before the cache is allocated, even if a cycle still refers to them.
    gc.collect()
    torch.accelerator.empty_cache()
    # Again, as graphs hold the cache's address, and AMD's kernels are compiled for whether a tensor passes 2 GB.
    passes = rehearse(blocks)
    logger.info("Warmed up in {:.1f} s, with CUDA graphs for {}", time.monotonic() - started, list(sizes) or "no step")
    return passes, blocks


def _wiggle_room() -> float:
    text = os.environ.get("TGI_WIGGLE_ROOM") or _WIGGLE_ROOM
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise StartupError(f"TGI_WIGGLE_ROOM must be above 0 and at most 1, not {text!r}")
    return share
