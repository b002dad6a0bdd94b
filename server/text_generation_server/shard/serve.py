"""A shard's life: load, warm up, serve, stop."""

import gc
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import torch
from loguru import logger

from text_generation_kernels.backend import Backend
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_server.distributed import rendezvous
from text_generation_server.model_loader.load import load_model
from text_generation_server.models.model import Model
from text_generation_server.shard import kv_cache
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.service import ShardService, start_server
from text_generation_server.shard.settings import ShardConfig, ShardEndpoint
from text_generation_server.shard.startup import device
from text_generation_server.shard.startup.initialize import start_passes
from text_generation_server.shard.structured_output.masks import Constraints
from text_generation_server.shard.worker import Worker
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import ThrottledLog

_SECONDS_BETWEEN_PROGRESS = 3


class Shard(NamedTuple):
    model: Model
    backend: Backend
    server: grpc.Server


def serve(folder: Path, config: ShardConfig, endpoint: ShardEndpoint) -> None:
    start_shard(folder, config, endpoint).server.wait_for_termination()


def start_shard(folder: Path, config: ShardConfig, endpoint: ShardEndpoint) -> Shard:
    ranks = rendezvous.ranks_from_environment(config.expert_parallel)
    threads = device.thread_count(ranks)
    torch.set_num_threads(threads)
    backend = device.choose_backend(folder, config, ranks)
    dtype = str(backend.dtype).removeprefix("torch.")
    runs_on = f"{threads} threads with {backend.instruction_set}" if isinstance(backend, CpuBackend) else backend.device
    logger.info("Using the {} back end on {}, in {}", backend.name, runs_on, dtype)
    rendezvous.connect(ranks, backend.device)

    started = time.monotonic()
    model, quantization = load_model(folder, backend, ranks, config.quantize, _progress_log(), config.speculate > 0)
    logger.info("Loaded the weights ({}) in {:.1f} s", quantization or "unquantised", time.monotonic() - started)
    if config.speculate > 0 and model.draft_model:
        logger.info("Drafting with the checkpoint's MTP layer, or by n-gram look-up where that promises more")
    elif config.speculate > 0:
        logger.info("Drafting by n-gram look-up, as the checkpoint has no MTP layer that Benthic can run")
    if isinstance(backend, CpuBackend):
        # The kernels have threads of their own, and two pools that spin would fight over the cores.
        torch.set_num_threads(1)

    passes, blocks = start_passes(model, backend, ranks, config)
    constraints = Constraints(folder, model.vocabulary.size, ranks)
    new_runner = partial(Worker, passes, constraints)
    _warm_up(new_runner())
    info = pb.InfoReply(
        rank=ranks.rank,
        world_size=ranks.world_size,
        backend=backend.name,
        device_type=backend.device.type,
        dtype=dtype,
        quantization=quantization,
        vocab_size=model.vocabulary.size,
        max_positions=min(model.max_positions, 2**32 - 1),
        block_size=kv_cache.BLOCK_SIZE,
        num_blocks=blocks.full,
        window_blocks=kv_cache.window_blocks(model),
        num_sliding_window_blocks=blocks.sliding_window,
    )
    # A full collection would walk all that torch and the model have built, and stall a step for 100 ms.
    gc.freeze()
    return Shard(model, backend, start_server(ShardService(info, constraints.grammars, new_runner), config, endpoint))


def _progress_log() -> Callable[[float], None]:
    log = ThrottledLog(_SECONDS_BETWEEN_PROGRESS)
    return lambda done: log.info(f"Loading the weights: {done:.0%}")


def _warm_up(runner: Worker) -> None:
    """Runs a prompt and a decoding step, so that what cannot work fails now and not on a request."""
    admission = pb.Admission(token_ids=[0, 0], prompt_length=2, sampling=pb.SamplingParams(temperature=1))
    runner.step(pb.StepRequest(admitted=[admission], chunks=[pb.Chunk(length=2, new_blocks=[0], sample=True)]))
    (result,) = runner.step(pb.StepRequest(chunks=[pb.Chunk(start=2, length=1, sample=True)])).results
    if result.error:
        raise StartupError(f"A trial step failed: {result.error}. The weights hold NaN, or overflow this --dtype")
