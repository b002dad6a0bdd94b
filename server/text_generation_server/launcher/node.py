"""What one host runs. Node 0 has the router and the first shards, and the other nodes have only shards."""

import json
import secrets
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.launcher.addresses import (
    accepts_connections,
    authority,
    client_address,
    free_port,
    http_url,
)
from text_generation_server.launcher.commands import router_command, router_variables, shard_command
from text_generation_server.launcher.link import Link, saying_goodbye
from text_generation_server.launcher.meeting import common_ground, gather, join
from text_generation_server.launcher.probes import answering_probes
from text_generation_server.launcher.settings import Settings
from text_generation_server.launcher.shard_sockets import is_listening
from text_generation_server.launcher.supervisor import EXIT_SECONDS, Supervisor
from text_generation_server.launcher.variables import SHARD_TOKEN
from text_generation_server.sockets import MASTER_FLAGS, bound_socket


@dataclass(frozen=True)
class Node:
    settings: Settings
    checkpoint: Checkpoint
    # One for each of this host's ranks.
    sockets: Sequence[Path]
    supervisor: Supervisor

    def run(self) -> None:
        links: list[Link] = []
        with saying_goodbye(links):
            if self.settings.nnodes > 1:
                meet = join if self.settings.node_rank else gather
                meet(self.settings, common_ground(self.settings, self.checkpoint), self.supervisor, links)
            if self.settings.node_rank:
                self._follow(*links)
            else:
                self._lead(links)

    def _lead(self, others: Sequence[Link]) -> None:
        settings, supervisor = self.settings, self.supervisor
        token = secrets.token_hex(32)
        # Rank 0 holds torch.distributed's store. With several hosts, it takes over the port at which they met.
        host, port = settings.master
        host = str(others[0].own_address) if others else host
        port = free_port(host, port, MASTER_FLAGS) if settings.world_size > 1 else 0
        for link in others:
            link.send(token=token)
        self._load(host, port, token, {})
        supervisor.wait_until(lambda: all("shards" in link.heard for link in others))

        shards = [f"unix:{socket}" for socket in self.sockets]
        shards += [f"http://{address}" for link in others for address in link.heard["shards"]]
        command = router_command(settings, self.checkpoint, shards)
        variables = router_variables(settings) | {SHARD_TOKEN: token}
        with supervisor.in_front("The router", command, variables, settings.graceful_termination_timeout):
            address = client_address(settings.host)
            supervisor.wait_until(lambda: accepts_connections(address, settings.port))
            url = http_url(address, settings.port)
            logger.info("Serving {} at {}. Try it:\n\n{}\n", self.checkpoint.name, url, self._curl_line(url))
            supervisor.wait_forever()

    def _follow(self, leader: Link) -> None:
        settings, supervisor = self.settings, self.supervisor
        try:
            supervisor.wait_until(lambda: "token" in leader.heard)
            # The shards listen only at the address by which this host reaches node 0. A port stays bound here until
            # its shard has it, or one of the many that the collectives open in the meantime might take it.
            with ExitStack() as held:
                addresses = {}
                for rank in settings.local_ranks:
                    bound = held.enter_context(bound_socket(str(leader.own_address), None, MASTER_FLAGS))
                    addresses[rank] = authority(leader.own_address, bound.getsockname()[1])
                self._load(str(leader.peer_address), settings.master[1] or 0, leader.heard["token"], addresses)
            leader.send(shards=list(addresses.values()))
            with answering_probes(settings.host, settings.port):
                logger.info("Connected: node 0 serves the API, with the shards at {}", ", ".join(addresses.values()))
                supervisor.wait_forever()
        except KeyboardInterrupt:
            if supervisor.is_draining:
                logger.info("Stopping once node 0 has finished its requests; Ctrl-C stops at once")
                leader.send(drain=True)
                supervisor.wait_out_drain(settings.graceful_termination_timeout + 2 * EXIT_SECONDS)
            raise

    def _load(self, store_host: str, store_port: int, token: str, tcp_addresses: Mapping[int, str]) -> None:
        """Starts this host's shards, and waits until they listen."""
        settings, total = self.settings, self.settings.world_size
        logger.info("Loading {} on {} shard{}", self.checkpoint.name, total, "s" if total > 1 else "")
        variables = {"WORLD_SIZE": str(total), "LOCAL_WORLD_SIZE": str(len(self.sockets)), SHARD_TOKEN: token}
        if total > 1:
            variables |= {"MASTER_ADDR": store_host, "MASTER_PORT": str(store_port)}
        for rank, socket in zip(settings.local_ranks, self.sockets, strict=True):
            command = shard_command(settings, self.checkpoint, socket, tcp_addresses.get(rank))
            self.supervisor.start(f"Shard {rank}", command, variables | {"RANK": str(rank)})
        self.supervisor.wait_until(lambda: all(map(is_listening, self.sockets)))

    def _curl_line(self, url: str) -> str:
        body: dict[str, object]
        if self.checkpoint.can_chat():
            route, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Why is the sea salty?"}]}
        else:
            route, body = "/v1/completions", {"prompt": "The sea is salty because"}
        request = json.dumps(body | {"max_tokens": 64})
        line = shlex.join(["curl", url + route, "-H", "Content-Type: application/json", "-d", request])
        return line + (' -H "Authorization: Bearer $API_KEY"' if self.settings.key else "")
