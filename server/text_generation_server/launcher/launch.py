"""The life of a server. Whatever can refuse to start comes before whatever is slow."""

import json
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.config_file import read_json
from text_generation_server.errors import StartupError
from text_generation_server.launcher.addresses import accepts_connections, client_address, free_port, http_url
from text_generation_server.launcher.capacity import Capacity, Footprint
from text_generation_server.launcher.commands import router_command, shard_command, tokenizer_check_command
from text_generation_server.launcher.resolve import resolve
from text_generation_server.launcher.settings import Settings
from text_generation_server.launcher.shard_sockets import is_listening, reserve_sockets
from text_generation_server.launcher.stored_format import declared_method, refuse_contradiction
from text_generation_server.launcher.supervisor import Supervisor, describe_exit
from text_generation_server.models.registry import architecture_of


def launch(settings: Settings) -> None:
    """Serves until a signal raises KeyboardInterrupt, or a failure StartupError."""
    free_port(str(settings.host), settings.port, host_flag="--hostname", port_flag="--port")
    _rendezvous(settings)
    with reserve_sockets(settings.shard_uds_path, settings.num_shard) as sockets:
        _serve(settings, _prepare(settings), sockets)


def _prepare(settings: Settings) -> Checkpoint:
    checkpoint, download = resolve(settings.model_id, settings.revision)
    config = read_json(checkpoint.folder / "config.json")
    architecture_of(config)
    method = declared_method(config, checkpoint.folder)
    to_download = sum(download.missing.values()) if download else 0
    # With nothing to download, the shard soon tells from the tensors, which are surer than the config.
    if to_download:
        refuse_contradiction(checkpoint.name, method, settings.quantize)
    size = sum(checkpoint.weights.values())
    footprint = Footprint(to_download, size) if method else Footprint.of_unquantized(config, size, to_download)
    Capacity.measure(settings, checkpoint.folder).check(checkpoint.name, footprint, settings.quantize)
    if status := subprocess.run(tokenizer_check_command(checkpoint), stdin=subprocess.DEVNULL).returncode:
        raise StartupError(describe_exit("The check of the tokenizer and chat template", status))
    if download:
        download.finish()
    return checkpoint


def _serve(settings: Settings, checkpoint: Checkpoint, sockets: Sequence[Path]) -> None:
    # Asked again, since a port that was free before a long download may not be now.
    rendezvous = _rendezvous(settings)
    with Supervisor() as supervisor:
        logger.info("Loading {} on {} shard{}", checkpoint.name, len(sockets), "s" if len(sockets) > 1 else "")
        for rank, socket in enumerate(sockets):
            env = {"RANK": str(rank), "WORLD_SIZE": str(len(sockets)), **rendezvous}
            supervisor.start(f"Shard {rank}", shard_command(settings, checkpoint, socket), env)
        supervisor.wait_until(lambda: all(is_listening(socket) for socket in sockets))

        supervisor.start("The router", router_command(settings, checkpoint, sockets), drains=True)
        host = client_address(settings.host)
        supervisor.wait_until(lambda: accepts_connections(host, settings.port))
        url = http_url(host, settings.port)
        logger.info("Serving {} at {}. Try it:\n\n{}\n", checkpoint.name, url, _curl_line(url, checkpoint))
        supervisor.wait_forever()


def _rendezvous(settings: Settings) -> dict[str, str]:
    """Where torch.distributed's ranks meet. A lone shard meets nobody."""
    if settings.num_shard == 1:
        return {}
    port = free_port(settings.master_addr, settings.master_port, host_flag="--master-addr", port_flag="--master-port")
    return {"MASTER_ADDR": settings.master_addr, "MASTER_PORT": str(port)}


def _curl_line(url: str, checkpoint: Checkpoint) -> str:
    body: dict[str, object]
    if checkpoint.has_chat_template():
        route, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Why is the sea salty?"}]}
    else:
        route, body = "/v1/completions", {"prompt": "The sea is salty because"}
    request = json.dumps(body | {"max_tokens": 64})
    return shlex.join(["curl", url + route, "-H", "Content-Type: application/json", "-d", request])
