"""Choosing the device, the back end and the precision."""

import os
from pathlib import Path

import torch
from loguru import logger

from text_generation_kernels.backend import Backend
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.checkpoint.config import read_config, stored_dtype
from text_generation_server.checkpoint.gguf.model import is_gguf
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.configs import read_configs
from text_generation_server.models.registry import architecture_of
from text_generation_server.shard.settings import BackendName, KVCacheDtype, ShardConfig
from text_generation_server.shard.startup import triton_check
from text_generation_server.system.errors import StartupError
from text_generation_server.system.gpus import may_have_gpu
from text_generation_server.system.resources import usable_cores

_CACHE_DTYPES = {KVCacheDtype.FP8_E4M3FN: torch.float8_e4m3fn, KVCacheDtype.FP8_E5M2: torch.float8_e5m2}


def num_threads(ranks: Ranks) -> int:
    """Returns OMP_NUM_THREADS, as torch's users expect, or else this rank's share of the cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, int(requested) if requested.isdecimal() else usable_cores() // ranks.local_world_size)


def choose_backend(path: Path, config: ShardConfig, ranks: Ranks) -> Backend:
    device = _choose_device(config, ranks)
    uses_cpu_kernels = device.type == "cpu" and config.backend in (BackendName.AUTO, BackendName.CPU)
    dtype = _choose_dtype(path, config, has_float32_activations=uses_cpu_kernels)
    if config.backend is BackendName.TRITON or (config.backend is BackendName.AUTO and device.type == "cuda"):
        if not (reason := triton_check.why_unavailable(device)):
            cache_dtype = _CACHE_DTYPES[config.kv_cache_dtype] if config.kv_cache_dtype else None
            return triton_check.start_backend(device, dtype, cache_dtype)
        if config.backend is BackendName.TRITON:
            raise StartupError(f"--backend triton cannot run: {reason}")
        logger.warning("Using the reference back end, which is slow, as triton cannot run: {}", reason)
    if config.kv_cache_dtype:
        logger.warning("--kv-cache-dtype has no effect: only the triton back end has an FP8 cache")
    if uses_cpu_kernels:
        # The import is late because the GPU tests run from a clone in which the native kernels are not built.
        from text_generation_kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype, num_threads(ranks))
    return ReferenceBackend(device, dtype)


def _choose_dtype(path: Path, config: ShardConfig, has_float32_activations: bool) -> torch.dtype:
    if config.dtype:
        requested: torch.dtype = getattr(torch, config.dtype)
        return requested
    model_config = read_configs(path).raw.values if is_gguf(path) else read_config(path)
    if stored_dtype(model_config) != "float16":
        return torch.bfloat16
    # DeepSeek's models were trained in bfloat16, and V2's residual stream and MoE output overflow float16.
    if not has_float32_activations and architecture_of(model_config).startswith("deepseek"):
        logger.info("The checkpoint is in float16, which this model can overflow, so it runs in bfloat16")
        return torch.bfloat16
    return torch.float16


def _choose_device(config: ShardConfig, ranks: Ranks) -> torch.device:
    accelerator = (
        None if config.backend is BackendName.CPU else torch.accelerator.current_accelerator(check_available=True)
    )
    # Apple's GPU is there on every Mac, and the cpu back end is the better choice on one.
    default = accelerator if accelerator and accelerator.type != "mps" else "cpu"
    try:
        device = torch.device(config.device or default)
    except RuntimeError:
        raise StartupError(f"--device {config.device} is not a device that torch knows") from None
    if device.type == "cpu":
        if not config.device and config.backend is BackendName.AUTO and may_have_gpu():
            logger.warning("torch {} cannot use this machine's GPU, so the model runs on the CPU", torch.__version__)
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    first = device.index or 0
    if first + ranks.local_world_size > count:
        raise StartupError(
            f"--device {device} with {ranks.local_world_size} shard(s) cannot run: torch sees {count} such devices"
        )
    torch.accelerator.set_device_index(first + ranks.local_rank)
    return torch.device(device.type, first + ranks.local_rank)
