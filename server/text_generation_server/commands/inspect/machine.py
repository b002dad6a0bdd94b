"""How a model would run on this machine's CPU with default flags, by the rules that a shard applies as it starts."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch

from text_generation_server.checkpoint.placement import fits_in_memory, plan_experts
from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import DryRunResult
from text_generation_server.model_loader.sizes import shard_weights
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup.placement import requested_by, shard_needs
from text_generation_server.system.errors import StartupError


@dataclass(frozen=True)
class MachineFit:
    """How the model would run. "disk" means that its routed experts would stay there."""

    quantize: str | None
    runs: Literal["memory", "disk", "no"]
    resident_bytes: int
    expert_bytes: int
    # This is zero unless the model would run from disk.
    expert_cache_bytes: int


def fit_to_machine(dry_run: DryRunResult, config: ModelConfig, free_bytes: int) -> list[MachineFit]:
    """`dry_run` is that of one shard. The first result is for the checkpoint as it is stored."""
    needs = shard_needs(dry_run.model, config, Ranks(), torch.bfloat16)
    requested = requested_by(ShardConfig(), Ranks(), config.max_positions)

    def fit(quantize: Quantize | None) -> MachineFit:
        weights = shard_weights(dry_run, quantize)
        runs: Literal["memory", "disk", "no"] = "memory" if fits_in_memory(weights, free_bytes) else "no"
        cache_bytes = 0
        with suppress(StartupError):
            if plan := plan_experts(weights, needs, requested, free_bytes):
                runs, cache_bytes = "disk", plan.expert_cache_bytes
        return MachineFit(quantize, runs, weights.resident_bytes, weights.expert_bytes, cache_bytes)

    choices = [None] if dry_run.aliases else [None, Quantize.FP8, Quantize.INT4]
    return list(map(fit, choices))
