"""How the launchers of several hosts find each other at --master-addr, and check that they would run one model."""

import hashlib
import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from threading import Lock
from typing import Any

from loguru import logger

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.args.declare import flag_name
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.instruction_set import instruction_set
from text_generation_server.launcher.multinode.acceptor import accepting
from text_generation_server.launcher.multinode.channel import WrongSecretError, answer, connect
from text_generation_server.launcher.multinode.peer import Link
from text_generation_server.launcher.multinode.store_tunnel import STORE_REQUEST, serve_store
from text_generation_server.launcher.supervisor import Supervisor
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import ThrottledLog
from text_generation_server.system.sockets import MASTER_FLAGS, bound_socket

_CONNECT_SECONDS = 2
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_BETWEEN_LINES = 30
_SAMPLE_BYTES = 4096
# Ranks that differ in one of these would compute another model, or wait for each other for ever.
_COMMON_FLAGS = (
    *("nnodes", "expert_parallel", "quantize", "dtype", "backend", "kv_cache_dtype", "cuda_graphs", "speculate"),
    *("max_total_tokens", "max_batch_prefill_tokens", "max_batch_total_tokens", "max_concurrent_requests"),
)


def common_ground(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    """What must be the same on every host, by the name that a refusal gives it."""
    terms = {flag_name(name): getattr(settings, name) for name in _COMMON_FLAGS}
    terms["--num-shard"] = settings.world_size
    if settings.runs_on_cpu:
        # Ranks that round differently would choose different experts and tokens.
        terms["the CPU's instruction set, which BENTHIC_MAX_ISA can cap,"] = instruction_set()
    return terms | {"Benthic's version": metadata.version("benthic"), "the checkpoint's digest": _digest(checkpoint)}


@contextmanager
def gather(
    settings: Settings, terms: Mapping[str, Any], supervisor: Supervisor, links: list[Link], store_port: int
) -> Iterator[None]:
    """Adds the other hosts to `links`, in order. There is no deadline, since they may have hours of download left.

    The port stays open during the block, for their shards' connections to the store at `store_port`.
    """
    reception, reminder = (
        _Reception(settings, terms, supervisor, links, store_port),
        ThrottledLog(_SECONDS_BETWEEN_LINES),
    )

    def all_have_joined() -> bool:
        if missing := reception.missing():
            reminder.info(f"Waiting at {_master(settings)} for --node-rank {', '.join(map(str, missing))}")
        return not missing

    with accepting(bound_socket(*settings.master, MASTER_FLAGS), reception.receive):
        supervisor.wait_until(all_have_joined)
        yield


def join(settings: Settings, terms: Mapping[str, Any], supervisor: Supervisor, links: list[Link]) -> None:
    """Adds host 0 to `links`. Its name is looked up for each try: a pod's may not exist yet, or may be out of date."""
    reminder = ThrottledLog(_SECONDS_BETWEEN_LINES)

    def has_connected() -> bool:
        host, port = settings.master
        try:
            links.append(Link(connect((host, port or 0), settings.secret, _CONNECT_SECONDS)))
        except WrongSecretError:
            raise StartupError(
                f"Node 0 at {_master(settings)} has another --master-secret (MASTER_SECRET): give every host the same"
            ) from None
        except (OSError, UnicodeError) as error:
            reminder.info(f"Waiting for node 0 at {_master(settings)} ({error})")
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return bool(links)

    supervisor.wait_until(has_connected)
    links[0].send(node=settings.node_rank, terms=terms)
    links[0].watch("Node 0", supervisor)


class _Reception:
    """Node 0's side of each connection. A stranger or a wrongly started host does not end the wait."""

    def __init__(
        self, settings: Settings, terms: Mapping[str, Any], supervisor: Supervisor, links: list[Link], store_port: int
    ) -> None:
        self._settings, self._terms, self._supervisor = settings, terms, supervisor
        self._links, self._store_port = links, store_port
        self._joined: dict[int, Link] = {}
        self._lock = Lock()
        self._strangers = ThrottledLog(_SECONDS_BETWEEN_LINES)

    def missing(self) -> list[int]:
        with self._lock:
            return [rank for rank in range(1, self._settings.nnodes) if rank not in self._joined]

    def receive(self, connection: socket.socket, keep: Callable[[], None]) -> None:
        peer = connection.getpeername()[0]
        try:
            channel = answer(connection, self._settings.secret, keep)
        except OSError as error:
            self._strangers.warning(f"Turned away a connection to --master-port from {peer}: {error}")
            return
        if (request := channel.receive()) == STORE_REQUEST:
            serve_store(channel, self._store_port)
        else:
            hello = json.loads(request)
            self._admit(Link(channel), hello["node"], hello["terms"])

    def _admit(self, link: Link, rank: int, theirs: Mapping[str, Any]) -> None:
        problems = [
            f"{name} is {json.dumps(theirs.get(name))} on node {rank} but {json.dumps(ours)} on node 0"
            for name, ours in self._terms.items()
            if theirs.get(name) != ours
        ]
        with self._lock:
            if not problems and rank not in self._joined:
                logger.info("Node {} has joined from {}", rank, link.peer_address)
                link.watch(f"Node {rank}", self._supervisor)
                self._joined[rank] = link
                self._links[:] = [self._joined[rank] for rank in sorted(self._joined)]
                return
        reason = f"Node {rank} cannot join: {'; '.join(problems) or 'another host has that --node-rank'}."
        logger.warning("{}", reason)
        link.send(ended=reason)
        link.close()


def _digest(checkpoint: Checkpoint) -> str:
    """Samples of the weights tell two tunings of one model apart, without reading hundreds of gigabytes."""
    digest = hashlib.sha256((checkpoint.folder / "config.json").read_bytes())
    for name, size in sorted(checkpoint.weights.items()):
        with (checkpoint.folder / name).open("rb") as file:
            for eighth in range(8):
                file.seek(size * eighth // 8)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]


def _master(settings: Settings) -> str:
    return "{} port {}".format(*settings.master)
