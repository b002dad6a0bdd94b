"""Choosing the device, the back end and the precision."""

import os

import torch

from text_generation_kernels.backend import Backend
from text_generation_kernels.cpu import CpuBackend
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.config_file import read_json
from text_generation_server.errors import StartupError
from text_generation_server.host import usable_cores
from text_generation_server.ranks import Ranks
from text_generation_server.shard.settings import Settings


def thread_count(ranks: Ranks) -> int:
    """OMP_NUM_THREADS, as torch's users expect, or else this rank's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, int(asked) if asked.isdecimal() else usable_cores() // ranks.size)


def choose_backend(settings: Settings, ranks: Ranks) -> Backend:
    device, dtype = _device(settings, ranks), _dtype(settings)
    if device.type == "cpu" and settings.backend != "reference":
        return CpuBackend(dtype, thread_count(ranks))
    return ReferenceBackend(device, dtype)


def _dtype(settings: Settings) -> torch.dtype:
    config = read_json(settings.folder / "config.json")
    stored = config.get("dtype") or config.get("torch_dtype")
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
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    first = device.index or 0
    if first + ranks.size > count:
        raise StartupError(f"--device {device} with {ranks.size} shard(s) cannot run: torch sees {count} such devices")
    torch.accelerator.set_device_index(first + ranks.rank)
    return torch.device(device.type, first + ranks.rank)
