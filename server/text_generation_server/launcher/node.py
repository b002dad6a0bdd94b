"""The processes of one host.

Node 0, the leader, runs the router and the first shards. Any other node is a follower, and runs only shards. With
several nodes, start-up goes as follows:

1. Each follower connects to the leader, which checks that it would run the same model (`multinode/handshake.py`).
2. The leader sends a random run id, from which every node derives the shard token.
3. Every node starts its shards. A follower sends their addresses to the leader once they listen.
4. The leader starts the router.
"""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.addresses import (
    LOOPBACK,
    IpAddress,
    accepts_connections,
    authority,
    client_address,
    local_port,
    probe_port,
)
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.banner import log_banner
from text_generation_server.launcher.checkpoint_digest import CheckpointDigest
from text_generation_server.launcher.commands import router_command, router_env, shard_command
from text_generation_server.launcher.multinode.channel import sign
from text_generation_server.launcher.multinode.handshake import accept_followers, handshake_fields, join_leader
from text_generation_server.launcher.multinode.health import load_tls_context, serve_health_probes
from text_generation_server.launcher.multinode.peer import PeerConnection, notify_peers_on_exit
from text_generation_server.launcher.multinode.store_tunnel import tunnel_to_store
from text_generation_server.launcher.scratch import is_listening
from text_generation_server.launcher.supervisor import EXIT_TIMEOUT_SECONDS, Supervisor
from text_generation_server.launcher.variables import SHARD_TOKEN_VARIABLE
from text_generation_server.system.logs import should_colorize
from text_generation_server.system.sockets import MASTER_FLAGS, OWN_ADDRESS_VARIABLE, bound_socket


@dataclass(frozen=True)
class Node:
    """One host's part of the server: its shards and, on the leader, the router."""

    settings: Settings
    checkpoint: Checkpoint
    # The Unix socket of each of this host's ranks, in order.
    uds_paths: Sequence[Path]
    supervisor: Supervisor
    # It is set if the prefix cache is kept on disk.
    digest: CheckpointDigest | None

    def run(self) -> None:
        """Serves until the supervisor raises KeyboardInterrupt or ChildError."""
        if self.settings.nnodes == 1:
            self._run_single_node()
        elif self.settings.node_rank == 0:
            self._run_leader()
        else:
            self._run_follower()

    def _run_single_node(self) -> None:
        needs_store = self.settings.world_size > 1
        store_port = probe_port(*self.settings.master_address, MASTER_FLAGS) if needs_store else 0
        self._serve_api([], store_port)

    def _run_leader(self) -> None:
        fields = handshake_fields(self.settings, self.checkpoint)
        followers: list[PeerConnection] = []
        # The socket reserves a port for torch.distributed's store, which rank 0 binds again.
        with notify_peers_on_exit(followers), bound_socket(str(LOOPBACK), None, MASTER_FLAGS) as reservation:
            store_port = local_port(reservation)
            with accept_followers(self.settings, fields, self.supervisor, followers, store_port):
                self._serve_api(followers, store_port)

    def _run_follower(self) -> None:
        settings = self.settings
        leader = join_leader(settings, handshake_fields(settings, self.checkpoint), self.supervisor)
        with notify_peers_on_exit([leader]):
            tls = load_tls_context(settings.tls_cert, settings.tls_key)
            leader_address = (str(leader.remote_address), settings.master_address.port)
            with tunnel_to_store(leader_address, settings.shared_secret) as store_port:
                try:
                    addresses = self._start_remote_shards(leader, store_port)
                    leader.send_shard_addresses(addresses)
                    with serve_health_probes(settings.bind_address, settings.port, tls):
                        logger.info("Connected: node 0 serves the API, with the shards at {}", ", ".join(addresses))
                        self.supervisor.wait_forever()
                except KeyboardInterrupt:
                    if self.supervisor.is_draining:
                        logger.info("Stopping once node 0 has finished its requests; Ctrl-C stops at once")
                        leader.send_drain()
                        self.supervisor.wait_for_drain(settings.graceful_termination_timeout + 2 * EXIT_TIMEOUT_SECONDS)
                    raise

    def _serve_api(self, followers: Sequence[PeerConnection], store_port: int) -> None:
        """Starts this host's shards, waits for the followers' shards, and then runs the router."""
        settings = self.settings
        run_id = secrets.token_hex(32)
        for follower in followers:
            follower.send_run_id(run_id)
        token = self._shard_token(run_id)
        own_address = followers[0].local_address if followers else None
        self._start_shards(store_port, token, own_address, tcp_addresses={})
        self.supervisor.wait_until(lambda: all(follower.shard_addresses for follower in followers))

        shard_addresses = [f"unix:{path}" for path in self.uds_paths]
        for follower in followers:
            shard_addresses += [f"http://{address}" for address in follower.shard_addresses]
        command = router_command(settings, self.checkpoint, shard_addresses)
        env = router_env(settings) | {SHARD_TOKEN_VARIABLE: token}
        with self.supervisor.run_router(command, env, settings.graceful_termination_timeout):
            router_address = client_address(settings.bind_address)
            self.supervisor.wait_until(lambda: accepts_connections(router_address, settings.port))
            log_banner(settings, self.checkpoint)
            self.supervisor.wait_forever()

    def _start_remote_shards(self, leader: PeerConnection, store_port: int) -> list[str]:
        """Starts a follower's shards, and returns the TCP addresses at which the leader's router reaches them."""
        self.supervisor.wait_until(lambda: bool(leader.run_id))
        # The shards listen only at the address by which this host reaches the leader.
        own_address = leader.local_address
        # Each port stays bound here until its shard has it. Otherwise one of the many sockets that the collectives
        # open in the meantime might take it.
        with ExitStack() as reservations:
            tcp_addresses = {}
            for rank in self.settings.local_ranks:
                reservation = reservations.enter_context(bound_socket(str(own_address), None, MASTER_FLAGS))
                tcp_addresses[rank] = authority(own_address, local_port(reservation))
            self._start_shards(store_port, self._shard_token(leader.run_id), own_address, tcp_addresses)
        return list(tcp_addresses.values())

    def _start_shards(
        self, store_port: int, token: str, own_address: IpAddress | None, tcp_addresses: Mapping[int, str]
    ) -> None:
        """Starts this host's shards, and waits until they listen. Other hosts, if any, know it as `own_address`."""
        settings = self.settings
        world_size = settings.world_size
        logger.info("Loading {} on {} shard{}", self.checkpoint.name, world_size, "s" if world_size > 1 else "")
        env = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(len(self.uds_paths)), SHARD_TOKEN_VARIABLE: token}
        if world_size > 1:
            env |= {"MASTER_ADDR": str(LOOPBACK), "MASTER_PORT": str(store_port)}
        if own_address is not None:
            env[OWN_ADDRESS_VARIABLE] = str(own_address)
        if should_colorize() and not settings.json_output:
            # A shard writes to a pipe, so it cannot tell that the log goes to a terminal.
            env["FORCE_COLOR"] = "1"
        digest = self.digest.value if self.digest else None
        for rank, uds_path in zip(settings.local_ranks, self.uds_paths, strict=True):
            command = shard_command(settings, self.checkpoint, uds_path, tcp_addresses.get(rank), digest)
            self.supervisor.start(f"Shard {rank}", command, env | {"RANK": str(rank)}, flushes=digest is not None)
        self.supervisor.wait_until(lambda: all(map(is_listening, self.uds_paths)))
        if self.digest:
            self.digest.check_unchanged()

    def _shard_token(self, run_id: str) -> str:
        """Derives the shards' bearer token from the shared secret, so that the launchers never send it."""
        return sign(self.settings.shared_secret, f"shard token for {run_id}".encode()).hex()
