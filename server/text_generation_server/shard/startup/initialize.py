"""From a loaded model to a worker that is ready for requests: the KV cache, the graphs and the warm-up."""

import gc
import time
from collections.abc import Callable

import torch
from loguru import logger

from text_generation_kernels.backend import Backend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.models.model import Model
from text_generation_server.shard import kv_cache
from text_generation_server.shard.kv_cache import BlockCounts
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup import cache_size, warmup
from text_generation_server.shard.structured_output.masks import StructuredOutputManager
from text_generation_server.shard.worker import Worker
from text_generation_server.system.errors import StartupError

# These are TGI's default sizes.
DEFAULT_CUDA_GRAPH_SIZES = (1, 2, 4, 8, 16, 32)
# In a larger step on a CPU, Python takes a small share of the time, and a graph would hold on to large activations.
CPU_GRAPH_SIZES = range(1, 9)
# This much of a GPU is left for the allocator's fragmentation, and for a peak between two of the profiled steps.
_SPARE_BYTES = 512 << 20


def initialize_worker(
    model: Model,
    backend: Backend,
    ranks: Ranks,
    config: ShardConfig,
    structured_output: StructuredOutputManager,
    kv_cache_bytes: int | None = None,
) -> tuple[Worker, BlockCounts]:
    """Returns the worker, and the numbers of blocks in its KV cache.

    `kv_cache_bytes` is the memory that a plan has set aside for that cache. By default it is sized from what is free.
    """

    def new_worker(num_blocks: BlockCounts) -> Worker:
        return Worker(ModelRunner(model, backend, kv_cache.allocate(model, backend, *num_blocks)), structured_output)

    if backend.compiles_kernels and backend.device.type != "cpu":
        try:
            return _initialize_on_gpu(model, backend, ranks, config, new_worker)
        except torch.OutOfMemoryError:
            raise StartupError(
                "The GPU ran out of memory in warm-up: lower --max-batch-prefill-tokens, --cuda-graphs or "
                "--cuda-memory-fraction, or raise --num-shard"
            ) from None

    gpu_flags = {"--cuda-graphs": config.cuda_graphs, "--cuda-memory-fraction": config.cuda_memory_fraction}
    for flag, value in gpu_flags.items():
        if value:
            logger.warning("{} has no effect with the {} back end on {}", flag, backend.name, backend.device)
    num_blocks = cache_size.count_blocks(model, backend, ranks, config, kv_cache_bytes)
    worker = new_worker(num_blocks)
    # The cpu back end cannot capture collectives.
    if ranks.world_size == 1:
        worker.capture_graphs(CPU_GRAPH_SIZES)
        warmup.tune_backend(worker)
    return worker, num_blocks


def _initialize_on_gpu(
    model: Model, backend: Backend, ranks: Ranks, config: ShardConfig, new_worker: Callable[[BlockCounts], Worker]
) -> tuple[Worker, BlockCounts]:
    """Profiles a worker whose KV cache has one block, and then gives the real KV cache the memory that is left."""
    started = time.monotonic()
    max_num_tokens = config.step_tokens
    graph_sizes = DEFAULT_CUDA_GRAPH_SIZES if config.cuda_graphs is None else config.cuda_graphs
    _, total_bytes = torch.accelerator.get_memory_info(backend.device)
    max_cached_tokens = total_bytes // cache_size.bytes_per_token(model, backend)
    max_seq_len = ranks.all_reduce_min(min(cache_size.max_seq_len(model, config), max_cached_tokens))

    def warmed_up_worker(num_blocks: BlockCounts) -> Worker:
        worker = new_worker(num_blocks)
        warmup.compile_kernels(worker, max_num_tokens, max_seq_len)
        worker.capture_graphs(graph_sizes)
        return worker

    logger.info("Compiling kernels and measuring memory. Triton keeps what it compiles, so the next start is quicker")
    torch.accelerator.empty_cache()
    profiled = warmed_up_worker(BlockCounts(1, 1))
    warmup.profile_run(profiled, max_num_tokens, max_seq_len, max(graph_sizes, default=1))
    # torch's allocator still holds the steps' peak. The driver also counts the graphs, the kernels' code and NCCL.
    torch.accelerator.synchronize()
    free_bytes, _ = torch.accelerator.get_memory_info(backend.device)
    usable_fraction = (config.cuda_memory_fraction or 1) * config.wiggle_room
    cache_bytes = free_bytes - int(total_bytes * (1 - usable_fraction)) - _SPARE_BYTES
    num_blocks = cache_size.count_blocks(model, backend, ranks, config, cache_bytes)

    # The graphs' memory must be free before the KV cache is allocated, even if a reference cycle still holds them.
    del profiled
    gc.collect()
    torch.accelerator.empty_cache()
    # The warm-up is repeated, since graphs hold the KV cache's address, and AMD's kernels are compiled for whether a
    # tensor is larger than 2 GB.
    worker = warmed_up_worker(num_blocks)
    elapsed = time.monotonic() - started
    logger.info("Warmed up in {:.1f} s, with CUDA graphs for {}", elapsed, list(graph_sizes) or "no step")
    return worker, num_blocks
