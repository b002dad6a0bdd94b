"""The life of a server. Whatever can refuse to start comes before whatever is slow."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.launcher.addresses import accepts_connections, client_address, free_port, http_url
from text_generation_server.launcher.commands import router_command, router_variables, shard_command
from text_generation_server.launcher.prepare import prepare
from text_generation_server.launcher.report import log_environment
from text_generation_server.launcher.scratch import scratch_folder, stand_ins
from text_generation_server.launcher.settings import Settings
from text_generation_server.launcher.shard_sockets import is_listening, reserve_sockets
from text_generation_server.launcher.supervisor import Supervisor


def launch(settings: Settings) -> None:
    """Serves until a signal raises KeyboardInterrupt, or a failure StartupError."""
    if settings.env:
        log_environment()
    free_port(str(settings.host), settings.port, host_flag="--hostname", port_flag="--port")
    _rendezvous(settings)
    prefix = settings.shard_uds_path
    with (
        scratch_folder(*[prefix.parent] if prefix else []) as scratch,
        reserve_sockets(prefix or scratch / "shard", settings.world_size) as sockets,
    ):
        _serve(settings, prepare(settings, scratch), sockets, scratch)


def _serve(settings: Settings, checkpoint: Checkpoint, sockets: Sequence[Path], scratch: Path) -> None:
    # Asked again, since a port that was free before a long download may not be now.
    rendezvous = _rendezvous(settings)
    environment = {name: value for name, value in os.environ.items() if name != "API_KEY"} | stand_ins(scratch)
    with Supervisor(settings.graceful_termination_timeout, environment, json_output=settings.json_output) as supervisor:
        logger.info("Loading {} on {} shard{}", checkpoint.name, len(sockets), "s" if len(sockets) > 1 else "")
        for rank, socket in enumerate(sockets):
            env = {"RANK": str(rank), "WORLD_SIZE": str(len(sockets)), **rendezvous}
            supervisor.start(f"Shard {rank}", shard_command(settings, checkpoint, socket), env)
        supervisor.wait_until(lambda: all(is_listening(socket) for socket in sockets))

        command = router_command(settings, checkpoint, sockets)
        supervisor.start("The router", command, router_variables(settings), drains=True)
        host = client_address(settings.host)
        supervisor.wait_until(lambda: accepts_connections(host, settings.port))
        url = http_url(host, settings.port)
        logger.info("Serving {} at {}. Try it:\n\n{}\n", checkpoint.name, url, _curl_line(url, checkpoint, settings))
        supervisor.wait_forever()


def _rendezvous(settings: Settings) -> dict[str, str]:
    """Where torch.distributed's ranks meet. A lone shard meets nobody."""
    if settings.world_size == 1:
        return {}
    port = free_port(settings.master_addr, settings.master_port, host_flag="--master-addr", port_flag="--master-port")
    return {"MASTER_ADDR": settings.master_addr, "MASTER_PORT": str(port)}


def _curl_line(url: str, checkpoint: Checkpoint, settings: Settings) -> str:
    body: dict[str, object]
    if checkpoint.has_chat_template():
        route, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Why is the sea salty?"}]}
    else:
        route, body = "/v1/completions", {"prompt": "The sea is salty because"}
    request = json.dumps(body | {"max_tokens": 64})
    line = shlex.join(["curl", url + route, "-H", "Content-Type: application/json", "-d", request])
    return line + (' -H "Authorization: Bearer $API_KEY"' if settings.key else "")
