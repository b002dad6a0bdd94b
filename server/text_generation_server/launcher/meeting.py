"""How the launchers of several hosts find each other at --master-addr, and check that they would run one model."""

import hashlib
import json
import socket
import time
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from loguru import logger

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.launcher.link import Link
from text_generation_server.launcher.options import flag_name
from text_generation_server.launcher.settings import Settings
from text_generation_server.launcher.supervisor import Supervisor
from text_generation_server.logs import ThrottledLog
from text_generation_server.sockets import MASTER_FLAGS, bound_socket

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
    return terms | {"Benthic's version": metadata.version("benthic"), "the checkpoint's digest": _digest(checkpoint)}


def gather(settings: Settings, terms: Mapping[str, Any], supervisor: Supervisor, links: list[Link]) -> None:
    """Adds the other hosts to `links`, in order. There is no deadline, since they may have hours of download left."""
    joined: dict[int, Link] = {}
    reminder = ThrottledLog(_SECONDS_BETWEEN_LINES)

    def all_have_joined() -> bool:
        missing = [rank for rank in range(1, settings.nnodes) if rank not in joined]
        if missing:
            reminder.info(f"Waiting at {_master(settings)} for --node-rank {', '.join(map(str, missing))}")
            if arrival := _admit(listener, terms, missing):
                rank, link = arrival
                link.watch(f"Node {rank}", supervisor)
                joined[rank] = link
                links[:] = (joined[rank] for rank in sorted(joined))
        return not missing

    # Closed once all are here, so that nobody else can join.
    with bound_socket(*settings.master, MASTER_FLAGS) as listener:
        listener.listen()
        listener.setblocking(False)
        supervisor.wait_until(all_have_joined)


def join(settings: Settings, terms: Mapping[str, Any], supervisor: Supervisor, links: list[Link]) -> None:
    """Adds host 0 to `links`. Its name is looked up for each try: a pod's may not exist yet, or may be out of date."""
    reminder = ThrottledLog(_SECONDS_BETWEEN_LINES)

    def has_connected() -> bool:
        host, port = settings.master
        try:
            links.append(Link(socket.create_connection((host, port or 0), _CONNECT_SECONDS)))
        except (OSError, UnicodeError) as error:
            reminder.info(f"Waiting for node 0 at {_master(settings)} ({error})")
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return bool(links)

    supervisor.wait_until(has_connected)
    links[0].send(node=settings.node_rank, terms=terms)
    links[0].watch("Node 0", supervisor)


def _admit(listener: socket.socket, terms: Mapping[str, Any], missing: list[int]) -> tuple[int, Link] | None:
    """A stray connection or a wrongly started host does not end the wait for the right one."""
    try:
        link = Link(listener.accept()[0])
    except OSError:
        return None
    try:
        hello = link.receive(_CONNECT_SECONDS)
    except OSError:
        hello = {}
    match hello:
        case {"node": int(rank), "terms": dict(theirs)}:
            problems = [
                f"{name} is {json.dumps(theirs.get(name))} on node {rank} but {json.dumps(ours)} on node 0"
                for name, ours in terms.items()
                if theirs.get(name) != ours
            ]
            if not problems and rank in missing:
                logger.info("Node {} has joined from {}", rank, link.peer_address)
                return rank, link
            reason = f"Node {rank} cannot join: {'; '.join(problems) or 'another host has that --node-rank'}."
            logger.warning("{}", reason)
            link.send(ended=reason)
    link.close()
    return None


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
