"""Loading one rank's weights, with its routed experts in memory or on disk, and saying so in the log."""

import time
from pathlib import Path

from loguru import logger
from rich.filesize import decimal

from text_generation_kernels.backend import Backend
from text_generation_kernels.moe import IncrementalMoEOps
from text_generation_server.checkpoint.gguf.model import is_gguf
from text_generation_server.checkpoint.placement import DiskPlan, ShardWeights, plan_experts
from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.load import CheckedModel, ExpertsOnDisk, LoadedModel
from text_generation_server.shard.kv_connector.writer import MAX_COPIED_BYTES
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup.placement import requested_by, shard_needs
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import ThrottledLog
from text_generation_server.system.resources import available_memory

_SECONDS_BETWEEN_PROGRESS = 3


def load_weights(
    path: Path, backend: Backend, ranks: Ranks, config: ShardConfig
) -> tuple[LoadedModel, DiskPlan | None]:
    """Returns the model, and how the rank's memory is divided if the routed experts stay on disk."""
    started = time.monotonic()
    speculative = config.speculate > 0
    # As in vLLM, "gguf" names any GGUF file, even an unquantised one.
    quantize = None if config.quantize is Quantize.GGUF and is_gguf(path) else config.quantize
    checked = CheckedModel.open(path, backend, ranks, quantize, speculative)
    weights = checked.weights
    plan = _plan(checked, weights, config)
    loaded = checked.load(_ProgressLog().log, _store_settings(plan, weights, ranks) if plan else None)
    logger.info("Loaded the weights ({}) in {:.1f} s", loaded.quantization or "unquantised", time.monotonic() - started)
    if speculative and loaded.model.draft_model:
        logger.info("Drafting with the checkpoint's MTP layer, or by n-gram look-up where that promises more")
    elif speculative:
        logger.info("Drafting by n-gram look-up, as the checkpoint has no MTP layer that Benthic can run")
    return loaded, plan


def _plan(checked: CheckedModel, weights: ShardWeights, config: ShardConfig) -> DiskPlan | None:
    backend, ranks = checked.backend, checked.ranks
    is_requested = config.expert_cache_size is not None
    if is_requested and not weights.expert_bytes:
        logger.warning("--expert-cache-size has no effect, as the model has no routed experts")
        return None
    if backend.device.type != "cpu" or not isinstance(backend.moe, IncrementalMoEOps):
        if is_requested:
            raise StartupError(
                f"--expert-cache-size cannot be used with the {backend.name} back end on {backend.device}: "
                "experts are read from disk only on a CPU, so add --backend cpu"
            )
        return None

    # Every rank has started by now, and none loads until all have measured.
    ranks.barrier()
    free_bytes = available_memory() // ranks.local_world_size
    ranks.barrier()
    if config.prefix_cache_dir:
        free_bytes -= MAX_COPIED_BYTES
    model_config = checked.source.model_config
    needs = shard_needs(checked.dry_run.model, model_config, ranks, backend.dtype)
    requested = requested_by(config, ranks, model_config.max_positions)
    plan = plan_experts(weights, needs, requested, free_bytes)
    if plan is None:
        return None

    if requested.expert_cache_bytes is None:
        total = decimal(weights.resident_bytes + weights.expert_bytes)
        logger.info(
            "The weights take {}, and {} of memory is free, so the routed experts stay on disk",
            total,
            decimal(free_bytes),
        )
    elif plan.expert_cache_bytes < min(requested.expert_cache_bytes, weights.expert_bytes):
        lowered = decimal(plan.expert_cache_bytes * ranks.local_world_size)
        logger.warning("--expert-cache-size is lowered to {}, which is all that the free memory allows", lowered)
    _log_expectations(plan, weights, model_config.routed_share)
    return plan


def _log_expectations(plan: DiskPlan, weights: ShardWeights, routed_share: float) -> None:
    cached_share = min(plan.expert_cache_bytes / weights.expert_bytes, 1)
    uncached_bytes = (1 - cached_share) * weights.stored_expert_bytes
    logger.info(
        "The expert cache has {} for {} of routed experts ({:.0%}), and fills as requests use it. If they are used "
        "evenly, expect to read {} from disk for each generated token, and up to {} for each {} tokens of a prompt",
        decimal(plan.expert_cache_bytes),
        decimal(weights.expert_bytes),
        cached_share,
        decimal(int(uncached_bytes * routed_share)),
        decimal(int(uncached_bytes)),
        plan.step_tokens,
    )


def _store_settings(plan: DiskPlan, weights: ShardWeights, ranks: Ranks) -> ExpertsOnDisk:
    # Ranks that each hold a slice of every expert read the same bytes, which the page cache fetches once for all.
    shares_reads = ranks.local_world_size > 1 and not ranks.expert_parallel
    page_cache_helps = shares_reads or 2 * plan.page_cache_bytes >= weights.stored_expert_bytes
    return ExpertsOnDisk(plan.expert_cache_bytes, bypasses_page_cache=not page_cache_helps)


class _ProgressLog:
    def __init__(self) -> None:
        self._log = ThrottledLog(_SECONDS_BETWEEN_PROGRESS)
        self._started = time.monotonic()

    def log(self, done_bytes: int, total_bytes: int) -> None:
        rate = max(done_bytes, 1) / max(time.monotonic() - self._started, 1e-3)
        seconds_left = (total_bytes - done_bytes) / rate
        self._log.info(
            f"Loading the weights: {decimal(done_bytes)} of {decimal(total_bytes)} "
            f"at {decimal(int(rate))}/s, {seconds_left:.0f} s left"
        )
