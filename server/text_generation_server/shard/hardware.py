"""Choosing the device, the back end and the precision, and meeting the other ranks."""

import os
import socket
import sys

import torch
import torch.distributed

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


def ranks_from_environment() -> Ranks:
    return Ranks(int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))


def connect(ranks: Ranks, device: torch.device) -> None:
    if ranks.size == 1:
        return
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Left to themselves, the store listens on every interface and gloo on the public one. All ranks are on this host.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        # The first IPv4 address if there is one, so that every rank makes the same choice.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address[:2], family=family).detach() if ranks.rank == 0 else None
    except OSError as error:
        raise StartupError(f"--master-addr {host} --master-port {port} cannot be used: {error.strerror}") from None
    store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
        str(address[0]), port, ranks.size, is_master=ranks.rank == 0, master_listen_fd=listener
    )
    library = torch.distributed.get_default_backend_for_device(device)
    torch.distributed.init_process_group(library, store=store, rank=ranks.rank, world_size=ranks.size)
