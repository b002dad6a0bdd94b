"""A shard's entry point, which loads the model, warms up and serves."""

import gc
import os
import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import grpc
import torch
from loguru import logger

from text_generation_kernels.backend import Backend
from text_generation_server.distributed import rendezvous
from text_generation_server.models.model import Model
from text_generation_server.shard import kv_cache
from text_generation_server.shard.kv_connector.factory import make_connector
from text_generation_server.shard.service import ShardInfo, ShardService, start_server
from text_generation_server.shard.settings import FLUSH_SIGNAL, ShardConfig, ShardEndpoint
from text_generation_server.shard.startup import warmup
from text_generation_server.shard.startup.device import choose_backend, num_threads
from text_generation_server.shard.startup.initialize import initialize_worker
from text_generation_server.shard.startup.load import load_weights
from text_generation_server.shard.structured_output.masks import StructuredOutputManager

_MAX_UINT32 = 2**32 - 1


class Shard(NamedTuple):
    """One rank that is serving."""

    model: Model
    backend: Backend
    service: ShardService
    server: grpc.Server


def serve(
    path: Path,
    config: ShardConfig,
    endpoint: ShardEndpoint,
    tokenizer_folder: Path | None,
    checkpoint_digest: str | None,
) -> None:
    shard = start_shard(path, config, endpoint, tokenizer_folder, checkpoint_digest)

    def flush_and_exit(*_: object) -> None:
        shard.service.flush()
        # An orderly exit would wait for a step, a collective or a disk that hangs.
        os._exit(0)

    # Until now there was nothing to flush, and the signal just ended the process.
    signal.signal(FLUSH_SIGNAL, flush_and_exit)
    shard.server.wait_for_termination()


def start_shard(
    path: Path,
    config: ShardConfig,
    endpoint: ShardEndpoint,
    tokenizer_folder: Path | None = None,
    checkpoint_digest: str | None = None,
) -> Shard:
    ranks = rendezvous.ranks_from_environment(config.expert_parallel)
    torch.set_num_threads(num_threads(ranks))
    backend = choose_backend(path, config, ranks)
    dtype = str(backend.dtype).removeprefix("torch.")
    logger.info("Using the {} back end on {}, in {}", backend.name, backend.hardware, dtype)
    rendezvous.init_process_group(ranks, backend.device)

    loaded, disk_plan = load_weights(path, backend, ranks, config)
    model = loaded.model
    if disk_plan:
        config = replace(config, max_batch_prefill_tokens=disk_plan.step_tokens)
    if backend.has_thread_pool:
        # Two thread pools that spin would fight over the cores, so torch's is used only for loading.
        torch.set_num_threads(1)

    structured_output = StructuredOutputManager(tokenizer_folder or path, model.vocabulary.size, ranks)
    # Capturing and tuning run dozens of steps, and each would have to wait for the disk.
    with loaded.expert_store.without_routed_experts() if loaded.expert_store else nullcontext():
        kv_cache_bytes = disk_plan.kv_cache_bytes if disk_plan else None
        worker, num_blocks = initialize_worker(model, backend, ranks, config, structured_output, kv_cache_bytes)
    warmup.run_trial_request(worker)
    connector = make_connector(worker.model_runner, ranks, config, checkpoint_digest)
    info = ShardInfo(
        rank=ranks.rank,
        world_size=ranks.world_size,
        backend=backend.name,
        device_type=backend.device.type,
        dtype=dtype,
        quantization=loaded.quantization,
        vocab_size=model.vocabulary.size,
        max_positions=min(model.max_positions, _MAX_UINT32),
        block_size=kv_cache.BLOCK_SIZE,
        num_blocks=num_blocks.full,
        window_blocks=kv_cache.window_blocks(model),
        num_sliding_window_blocks=num_blocks.sliding_window,
        max_step_tokens=config.step_tokens,
        reads_experts_from_disk=loaded.expert_store is not None,
        has_kv_connector=connector is not None,
    )
    service = ShardService(info, worker, loaded.expert_store, connector)
    # A full garbage collection would walk all that torch and the model have built, and stall a step.
    gc.freeze()
    return Shard(model, backend, service, start_server(service, endpoint, config.max_concurrent_requests))
