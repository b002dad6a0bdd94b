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
from text_generation_server.model_loader.load import CheckedModel, LoadedModel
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
    plan = None
    if _can_read_experts_from_disk(backend, weights, config):
        free_bytes = _free_bytes(ranks, config)
        plan = _plan(checked, weights, config, free_bytes)
        checked.tensors.files.bypasses_page_cache = _is_page_cache_useless(weights, plan, free_bytes, ranks)
    loaded = checked.load(_ProgressLog().log, plan.expert_cache_bytes if plan else None)
    logger.info("Loaded the weights ({}) in {:.1f} s", loaded.quantization or "unquantised", time.monotonic() - started)
    if speculative and loaded.model.draft_model:
        logger.info("Drafting with the checkpoint's MTP layer, or by n-gram look-up where that promises more")
    elif speculative:
        logger.info("Drafting by n-gram look-up, as the checkpoint has no MTP layer that Benthic can run")
    return loaded, plan


def _can_read_experts_from_disk(backend: Backend, weights: ShardWeights, config: ShardConfig) -> bool:
    is_supported = backend.device.type == "cpu" and isinstance(backend.moe, IncrementalMoEOps)
    if config.expert_cache_size is not None:
        if not weights.expert_bytes:
            logger.warning("--expert-cache-size has no effect, as the model has no routed experts")
        elif not is_supported:
            raise StartupError(
                f"--expert-cache-size cannot be used with the {backend.name} back end on {backend.device}: "
                "experts are read from disk only on a CPU, so give --backend cpu"
            )
    return is_supported and weights.expert_bytes > 0


def _free_bytes(ranks: Ranks, config: ShardConfig) -> int:
    # Every rank has started by now, and none loads until all have measured.
    ranks.barrier()
    free_bytes = available_memory() // ranks.local_world_size
    ranks.barrier()
    return free_bytes - (MAX_COPIED_BYTES if config.prefix_cache_dir else 0)


def _plan(checked: CheckedModel, weights: ShardWeights, config: ShardConfig, free_bytes: int) -> DiskPlan | None:
    backend, ranks = checked.backend, checked.ranks
    model_config = checked.source.model_config
    needs = shard_needs(checked.dry_run.model, model_config, ranks, backend.dtype)
    requested = requested_by(config, ranks, model_config.max_positions)
    plan = plan_experts(weights, needs, requested, free_bytes)
    if plan is None:
        return None

    if requested.expert_cache_bytes is None:
        context = f"a KV cache of {requested.min_kv_tokens} tokens" if requested.min_kv_tokens else "a KV cache"
        logger.info(
            "The routed experts stay on disk, since {} of free memory cannot hold {} of weights, a step and {}",
            decimal(free_bytes),
            decimal(weights.resident_bytes + weights.expert_bytes),
            context,
        )
    elif plan.expert_cache_bytes < min(requested.expert_cache_bytes, weights.expert_bytes):
        lowered = decimal(plan.expert_cache_bytes * ranks.local_world_size)
        logger.warning("--expert-cache-size is lowered to {}, which is all that the free memory allows", lowered)
    _log_expectations(checked, plan)
    return plan


def _log_expectations(checked: CheckedModel, plan: DiskPlan) -> None:
    weights = checked.weights
    cached_bytes = min(checked.store_budget(plan.expert_cache_bytes).cache_bytes, weights.expert_bytes)
    cached_share = cached_bytes / weights.expert_bytes
    uncached_bytes = (1 - cached_share) * weights.stored_expert_bytes
    logger.info(
        "The expert cache will hold {} of the {} of routed experts ({:.0%}), once requests have filled it. If they "
        "are used evenly, expect to read {} from disk for each generated token, and up to {} for each {} "
        "tokens of a prompt",
        decimal(cached_bytes),
        decimal(weights.expert_bytes),
        cached_share,
        decimal(int(uncached_bytes * checked.source.model_config.routed_share)),
        decimal(int(uncached_bytes)),
        plan.step_tokens,
    )


def _is_page_cache_useless(weights: ShardWeights, plan: DiskPlan | None, free_bytes: int, ranks: Ranks) -> bool:
    """Tells whether the experts' bytes would leave the page cache before a later step or start reads them again."""
    # Ranks that each hold a slice of every expert read the same bytes, which the page cache fetches once for all.
    if ranks.local_world_size > 1 and not ranks.expert_parallel:
        return False
    room = plan.page_cache_bytes if plan else free_bytes - weights.resident_bytes - weights.expert_bytes
    return room < weights.stored_expert_bytes / 2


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
