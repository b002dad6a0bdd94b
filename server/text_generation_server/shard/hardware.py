"""Choosing the device, the back end and the precision."""

import os
import subprocess
from importlib.util import find_spec

import torch
from loguru import logger

from text_generation_kernels.backend import Backend
from text_generation_kernels.cpu import CpuBackend
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.config_file import read_json, stored_dtype
from text_generation_server.errors import StartupError
from text_generation_server.host import usable_cores
from text_generation_server.launcher.gpus import may_have_gpu
from text_generation_server.ranks import Ranks
from text_generation_server.shard.settings import Settings

_CACHE_DTYPES = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def thread_count(ranks: Ranks) -> int:
    """OMP_NUM_THREADS, as torch's users expect, or else this rank's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, int(asked) if asked.isdecimal() else usable_cores() // ranks.local_size)


def choose_backend(settings: Settings, ranks: Ranks) -> Backend:
    device, dtype = _device(settings, ranks), _dtype(settings)
    if settings.backend == "triton" or (settings.backend == "auto" and device.type == "cuda"):
        if not (obstacle := _obstacle_to_triton(device)):
            return _triton(device, dtype, settings.kv_cache_dtype)
        if settings.backend == "triton":
            raise StartupError(f"--backend triton cannot run: {obstacle}")
        logger.warning("Using the reference back end, which is slow, as triton cannot run: {}", obstacle)
    if settings.kv_cache_dtype:
        logger.warning("--kv-cache-dtype has no effect: only the triton back end has an FP8 cache")
    if device.type == "cpu" and settings.backend != "reference":
        return CpuBackend(dtype, thread_count(ranks))
    return ReferenceBackend(device, dtype)


def _obstacle_to_triton(device: torch.device) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed"
    from text_generation_kernels.gpu.device import INTERPRETED

    if INTERPRETED:
        return None if device.type == "cpu" else "TRITON_INTERPRET is for the CPU: unset it, or add --device cpu"
    if device.type != "cuda":
        return "it needs an NVIDIA or AMD GPU that torch can see, or TRITON_INTERPRET=1 to try it slowly on the CPU"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    return None


def _triton(device: torch.device, dtype: torch.dtype, cache_dtype: str | None) -> Backend:
    from text_generation_kernels.gpu.backend import TritonBackend

    try:
        return TritonBackend(device, dtype, _CACHE_DTYPES[cache_dtype] if cache_dtype else None)
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise StartupError(f"Triton cannot start. It needs a C compiler and Python's headers: {error}") from None


def _dtype(settings: Settings) -> torch.dtype:
    stored = stored_dtype(read_json(settings.folder / "config.json"))
    dtype: torch.dtype = getattr(torch, settings.dtype or ("float16" if stored == "float16" else "bfloat16"))
    return dtype


def _device(settings: Settings, ranks: Ranks) -> torch.device:
    accelerator = None if settings.backend == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU is there on every Mac, and the cpu back end is the better choice on one.
    default = accelerator if accelerator and accelerator.type != "mps" else "cpu"
    try:
        device = torch.device(settings.device or default)
    except RuntimeError:
        raise StartupError(f"--device {settings.device} is not a device that torch knows") from None
    if device.type == "cpu":
        if not settings.device and settings.backend == "auto" and may_have_gpu():
            logger.warning("torch {} cannot use this machine's GPU, so the model runs on the CPU", torch.__version__)
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    first = device.index or 0
    if first + ranks.local_size > count:
        raise StartupError(
            f"--device {device} with {ranks.local_size} shard(s) cannot run: torch sees {count} such devices"
        )
    torch.accelerator.set_device_index(first + ranks.local_rank)
    return torch.device(device.type, first + ranks.local_rank)
