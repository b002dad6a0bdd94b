"""Meeting the other ranks."""

import os
import socket
import sys

import torch
import torch.distributed

from text_generation_server.errors import StartupError
from text_generation_server.ranks import Ranks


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
