"""The rendezvous, in which the ranks form torch.distributed's process group."""

import os
import sys
from datetime import timedelta

import psutil
import torch
import torch.distributed

from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.system.sockets import MASTER_FLAGS, OWN_ADDRESS_VARIABLE, bound_socket

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# One rank may load for far longer than another. The launchers notice a dead rank, and the router a stuck one.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


def ranks_from_environment(expert_parallel: bool) -> Ranks:
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    num_hosts = world_size // int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    return Ranks(int(os.environ.get("RANK", "0")), world_size, num_hosts, expert_parallel)


def init_process_group(ranks: Ranks, device: torch.device) -> None:
    if ranks.world_size == 1:
        return
    # The store is always on loopback. The launchers tunnel it between hosts that have proved their shared secret.
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    interface = _interface_with(os.environ[OWN_ADDRESS_VARIABLE]) if ranks.num_hosts > 1 else _LOOPBACK
    # Left to themselves, the store listens on every interface, and gloo and NCCL on one of their own choosing.
    listener = _listening_descriptor(host, port) if ranks.rank == 0 else None
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # Without the "=", NCCL takes the name for a prefix.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, ranks.world_size, is_master=ranks.rank == 0, master_listen_fd=listener
    )
    collective_backend = torch.distributed.get_default_backend_for_device(device)
    torch.distributed.init_process_group(
        collective_backend,
        store=store,
        rank=ranks.rank,
        world_size=ranks.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
        device_id=device if device.type == "cuda" else None,
    )


def _listening_descriptor(host: str, port: int) -> int:
    listener = bound_socket(host, port, MASTER_FLAGS)
    listener.listen()
    return listener.detach()


def _interface_with(own_address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        # An IPv6 address may end in its scope.
        if any(address.address.partition("%")[0] == own_address.partition("%")[0] for address in addresses):
            return name
    return _LOOPBACK
