"""What one host runs. Node 0 has the router and the first shards, and the other nodes have only shards."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.addresses import (
    LOOPBACK,
    accepts_connections,
    authority,
    client_address,
    free_port,
)
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.banner import log_welcome
from text_generation_server.launcher.commands import router_command, router_variables, shard_command
from text_generation_server.launcher.multinode.channel import sign
from text_generation_server.launcher.multinode.handshake import common_ground, gather, join
from text_generation_server.launcher.multinode.health import answering_probes, tls_context
from text_generation_server.launcher.multinode.peer import Link, saying_goodbye
from text_generation_server.launcher.multinode.store_tunnel import tunnel_to_store
from text_generation_server.launcher.scratch import is_listening
from text_generation_server.launcher.supervisor import EXIT_SECONDS, Supervisor
from text_generation_server.launcher.variables import SHARD_TOKEN
from text_generation_server.system.logs import wants_colour
from text_generation_server.system.sockets import MASTER_FLAGS, OWN_ADDRESS, bound_socket


@dataclass(frozen=True)
class Node:
    settings: Settings
    checkpoint: Checkpoint
    # One for each of this host's ranks.
    sockets: Sequence[Path]
    supervisor: Supervisor

    def run(self) -> None:
        settings = self.settings
        if settings.nnodes == 1:
            self._lead([], free_port(*settings.master, MASTER_FLAGS) if settings.world_size > 1 else 0)
            return
        terms = common_ground(settings, self.checkpoint)
        links: list[Link] = []
        with saying_goodbye(links):
            if settings.node_rank:
                join(settings, terms, self.supervisor, links)
                self._follow(*links)
                return
            # Held for rank 0's store, which binds it again.
            with bound_socket(str(LOOPBACK), None, MASTER_FLAGS) as held:
                store_port = held.getsockname()[1]
                with gather(settings, terms, self.supervisor, links, store_port):
                    self._lead(links, store_port)

    def _lead(self, others: Sequence[Link], store_port: int) -> None:
        settings, supervisor = self.settings, self.supervisor
        run = secrets.token_hex(32)
        for link in others:
            link.send(run=run)
        token = self._shard_token(run)
        self._load(store_port, token, others, {})
        supervisor.wait_until(lambda: all("shards" in link.heard for link in others))

        shards = [f"unix:{socket}" for socket in self.sockets]
        shards += [f"http://{address}" for link in others for address in link.heard["shards"]]
        command = router_command(settings, self.checkpoint, shards)
        variables = router_variables(settings) | {SHARD_TOKEN: token}
        with supervisor.in_front("The router", command, variables, settings.graceful_termination_timeout):
            address = client_address(settings.host)
            supervisor.wait_until(lambda: accepts_connections(address, settings.port))
            log_welcome(settings, self.checkpoint)
            supervisor.wait_forever()

    def _follow(self, leader: Link) -> None:
        settings, supervisor = self.settings, self.supervisor
        tls = tls_context(settings.tls_cert, settings.tls_key)
        master = str(leader.peer_address), settings.master[1] or 0
        with tunnel_to_store(master, settings.secret) as store_port:
            try:
                supervisor.wait_until(lambda: "run" in leader.heard)
                addresses = self._load_for(leader, store_port)
                leader.send(shards=addresses)
                with answering_probes(settings.host, settings.port, tls):
                    logger.info("Connected: node 0 serves the API, with the shards at {}", ", ".join(addresses))
                    supervisor.wait_forever()
            except KeyboardInterrupt:
                if supervisor.is_draining:
                    logger.info("Stopping once node 0 has finished its requests; Ctrl-C stops at once")
                    leader.send(drain=True)
                    supervisor.wait_out_drain(settings.graceful_termination_timeout + 2 * EXIT_SECONDS)
                raise

    def _load_for(self, leader: Link, store_port: int) -> list[str]:
        """Loads shards for another host's router, and returns their addresses."""
        # The shards listen only at the address by which this host reaches node 0. A port stays bound here until
        # its shard has it, or one of the many that the collectives open in the meantime might take it.
        with ExitStack() as held:
            addresses = {}
            for rank in self.settings.local_ranks:
                bound = held.enter_context(bound_socket(str(leader.own_address), None, MASTER_FLAGS))
                addresses[rank] = authority(leader.own_address, bound.getsockname()[1])
            self._load(store_port, self._shard_token(leader.heard["run"]), [leader], addresses)
        return list(addresses.values())

    def _load(self, store_port: int, token: str, links: Sequence[Link], tcp_addresses: Mapping[int, str]) -> None:
        """Starts this host's shards, and waits until they listen."""
        settings, total = self.settings, self.settings.world_size
        logger.info("Loading {} on {} shard{}", self.checkpoint.name, total, "s" if total > 1 else "")
        variables = {"WORLD_SIZE": str(total), "LOCAL_WORLD_SIZE": str(len(self.sockets)), SHARD_TOKEN: token}
        if total > 1:
            variables |= {"MASTER_ADDR": str(LOOPBACK), "MASTER_PORT": str(store_port)}
        if links:
            variables[OWN_ADDRESS] = str(links[0].own_address)
        if wants_colour() and not settings.json_output:
            variables["FORCE_COLOR"] = "1"
        for rank, socket in zip(settings.local_ranks, self.sockets, strict=True):
            command = shard_command(settings, self.checkpoint, socket, tcp_addresses.get(rank))
            self.supervisor.start(f"Shard {rank}", command, variables | {"RANK": str(rank)})
        self.supervisor.wait_until(lambda: all(map(is_listening, self.sockets)))

    def _shard_token(self, run: str) -> str:
        """Each host works it out from the run's random id, so that the launchers need not send it."""
        return sign(self.settings.secret, f"shard token for {run}".encode()).hex()
