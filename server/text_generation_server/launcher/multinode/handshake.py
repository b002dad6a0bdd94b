"""The multi-node handshake: each follower connects to the leader, which checks that both would run the same model."""

import hashlib
import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from threading import Lock
from typing import Any

from loguru import logger

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.args.declare import flag_name
from text_generation_server.launcher.args.parsers import format_batch_sizes
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.args.tgi_compat import WIGGLE_ROOM_VARIABLE
from text_generation_server.launcher.instruction_set import detect_instruction_set
from text_generation_server.launcher.multinode.acceptor import accept_connections
from text_generation_server.launcher.multinode.channel import WrongSecretError, accept_channel, open_channel
from text_generation_server.launcher.multinode.peer import PeerConnection
from text_generation_server.launcher.multinode.store_tunnel import STORE_REQUEST, serve_store_tunnel
from text_generation_server.launcher.supervisor import Supervisor
from text_generation_server.shard.settings import HOST_FIELDS, ShardConfig
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import ThrottledLog
from text_generation_server.system.sockets import MASTER_FLAGS, bound_socket

_CONNECT_TIMEOUT_SECONDS = 2
_RETRY_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 30
_SAMPLES_PER_FILE = 8
_SAMPLE_BYTES = 4096


def handshake_fields(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the JSON values that must be equal on every host, by the names that a refusal gives them.

    Ranks that differed in one could compute different models, or wait for each other for ever.
    """
    fields: dict[str, Any] = {"--nnodes": settings.nnodes, "--num-shard": settings.world_size}
    fields |= _config_fields(settings.shard_config)
    # Each host has a folder of its own, but a hit needs every rank's part of a block.
    fields["the use of --prefix-cache-dir"] = settings.prefix_cache_dir is not None
    if settings.runs_on_cpu:
        # Ranks that round differently would choose different experts and tokens.
        fields["the CPU's instruction set, which BENTHIC_MAX_ISA can cap,"] = detect_instruction_set()
    fields["Benthic's version"] = metadata.version("benthic")
    fields["the checkpoint's digest"] = _checkpoint_digest(checkpoint)
    return fields


def describe_differences(leader: Mapping[str, Any], follower: Mapping[str, Any], node_rank: int) -> list[str]:
    """Returns a phrase for each of the leader's handshake fields in which a follower differs."""
    return [
        f"{name} is {json.dumps(follower.get(name))} on node {node_rank} but {json.dumps(value)} on node 0"
        for name, value in leader.items()
        if follower.get(name) != value
    ]


@contextmanager
def accept_followers(
    settings: Settings,
    fields: Mapping[str, Any],
    supervisor: Supervisor,
    followers: list[PeerConnection],
    store_port: int,
) -> Iterator[None]:
    """Waits for every follower to join. There is no timeout, since one may have hours of download left.

    Each is put in `followers` as it joins, in the order of the node ranks, so that the caller can notify it if the
    wait fails. The port stays open during the block, for their shards' tunnels to the store at `store_port`.
    """
    server = _HandshakeServer(settings, fields, supervisor, followers, store_port)
    waiting_log = ThrottledLog(_LOG_INTERVAL_SECONDS)

    def all_have_joined() -> bool:
        missing = server.missing_node_ranks()
        if missing:
            waiting_log.info(f"Waiting at {settings.master_address} for --node-rank {', '.join(map(str, missing))}")
        return not missing

    with accept_connections(bound_socket(*settings.master_address, MASTER_FLAGS), server.handle):
        supervisor.wait_until(all_have_joined)
        yield


def join_leader(settings: Settings, fields: Mapping[str, Any], supervisor: Supervisor) -> PeerConnection:
    """Connects to the leader, retrying until it is there, and asks to join. A refusal fails the supervisor later."""
    address = settings.master_address
    waiting_log = ThrottledLog(_LOG_INTERVAL_SECONDS)
    while True:
        supervisor.raise_if_stopping()
        try:
            # Each try looks the name up again: a pod's name may not exist yet, or may be out of date.
            leader = PeerConnection(open_channel(address, settings.shared_secret, _CONNECT_TIMEOUT_SECONDS))
        except WrongSecretError:
            raise StartupError(
                f"Node 0 at {address} has another --master-secret (MASTER_SECRET): give every host the same"
            ) from None
        except (OSError, UnicodeError) as error:
            waiting_log.info(f"Waiting for node 0 at {address} ({error})")
            time.sleep(_RETRY_SECONDS)
        else:
            leader.send_join_request(settings.node_rank, fields)
            leader.watch("Node 0", supervisor)
            return leader


class _HandshakeServer:
    """The leader's side of each connection. A stranger or a wrongly started host does not end the leader's wait."""

    def __init__(
        self,
        settings: Settings,
        fields: Mapping[str, Any],
        supervisor: Supervisor,
        followers: list[PeerConnection],
        store_port: int,
    ) -> None:
        self._settings = settings
        self._fields = fields
        self._supervisor = supervisor
        self._followers = followers
        self._store_port = store_port
        self._by_node_rank: dict[int, PeerConnection] = {}
        self._lock = Lock()
        self._rejection_log = ThrottledLog(_LOG_INTERVAL_SECONDS)

    def missing_node_ranks(self) -> list[int]:
        with self._lock:
            return [node_rank for node_rank in range(1, self._settings.nnodes) if node_rank not in self._by_node_rank]

    def handle(self, connection: socket.socket, keep: Callable[[], None]) -> None:
        """Authenticates a connection, whose first message asks either for a tunnel to the store or to join."""
        remote_host, *_ = connection.getpeername()
        try:
            channel = accept_channel(connection, self._settings.shared_secret, keep)
        except OSError as error:
            self._rejection_log.warning(f"Turned away a connection to --master-port from {remote_host}: {error}")
            return
        request = channel.receive()
        if request == STORE_REQUEST:
            serve_store_tunnel(channel, self._store_port)
        else:
            join_request = json.loads(request)
            self._admit(PeerConnection(channel), join_request["node_rank"], join_request["fields"])

    def _admit(self, follower: PeerConnection, node_rank: int, follower_fields: Mapping[str, Any]) -> None:
        differences = describe_differences(self._fields, follower_fields, node_rank)
        with self._lock:
            if not differences and node_rank not in self._by_node_rank:
                logger.info("Node {} has joined from {}", node_rank, follower.remote_address)
                follower.watch(f"Node {node_rank}", self._supervisor)
                self._by_node_rank[node_rank] = follower
                self._followers[:] = [self._by_node_rank[joined] for joined in sorted(self._by_node_rank)]
                return
        problem = "; ".join(differences) or "another host has that --node-rank"
        reason = f"Node {node_rank} cannot join: {problem}."
        logger.warning("{}", reason)
        follower.close(reason)


def _config_fields(config: ShardConfig) -> dict[str, Any]:
    """Returns the fields that all hosts share, with the name and the spelling by which a user sets it."""
    fields = {}
    for name, value in asdict(config).items():
        if name in HOST_FIELDS:
            continue
        user_name = WIGGLE_ROOM_VARIABLE if name == "wiggle_room" else flag_name(name)
        fields[user_name] = format_batch_sizes(value) if isinstance(value, tuple) else value
    return fields


def _checkpoint_digest(checkpoint: Checkpoint) -> str:
    """Hashes the config and samples of the weights, which tell two fine-tunes apart without reading whole files."""
    if checkpoint.gguf:
        # A GGUF file's metadata is its config.
        digest = hashlib.sha256(json.dumps(checkpoint.gguf.metadata).encode())
    else:
        digest = hashlib.sha256((checkpoint.folder / "config.json").read_bytes())
    for name, size in sorted(checkpoint.weights.items()):
        with (checkpoint.folder / name).open("rb") as file:
            for sample in range(_SAMPLES_PER_FILE):
                file.seek(size * sample // _SAMPLES_PER_FILE)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
