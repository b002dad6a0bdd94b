"""A test network whose hosts are network namespaces on a private bridge, isolated from the machine's own network."""

import contextlib
import ctypes
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from deployment.programs import run

_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    """A simulated host: a network namespace with one address."""

    namespace: str
    address: str

    @contextlib.contextmanager
    def entered(self):
        """Moves the calling thread into the namespace. Sockets, threads and processes made in the block stay there."""
        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.namespace).open() as away:
            _enter(away)
            try:
                yield
            finally:
                _enter(home)

    def listeners(self):
        """Returns the address and port of each listening TCP socket."""
        rows = run("ss", "--net", self.namespace, "--listening", "--tcp", "--numeric", "--no-header").splitlines()
        listeners = set()
        for row in rows:
            _state, _receive_queue, _send_queue, local_end, *_ = row.split()
            address, _, port = local_end.rpartition(":")
            listeners.add((address.strip("[]").removeprefix("::ffff:"), int(port)))
        return listeners

    def ip(self, command):
        return run("ip", "-netns", self.namespace, *command.split())


@dataclass(frozen=True)
class Network:
    """Simulated hosts, and the bridge that joins them."""

    # The bridge's namespace has an address too. The test itself runs there.
    switch: Host
    hosts: list[Host]

    def cut_off(self, host):
        """Drops all packets to and from the host, as a failed switch would. Neither end is notified."""
        self.switch.ip(f"link set port{self.hosts.index(host)} nomaster")


@contextlib.contextmanager
def network(count):
    """Creates `count` hosts, and runs the block on their network."""
    with contextlib.ExitStack() as stack:
        switch, *hosts = (stack.enter_context(_host(f"192.0.2.{number}")) for number in range(1, count + 2))
        # Left to itself, a bridge borrows a port's MAC address, and cutting that port would cut the test off too.
        switch.ip("link add eth0 address 02:00:00:00:00:01 type bridge")
        for index, host in enumerate(hosts):
            switch.ip(f"link add port{index} type veth peer name eth0 netns {host.namespace}")
            switch.ip(f"link set port{index} master eth0 up")
        for host in (switch, *hosts):
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip("link set eth0 up")
        with switch.entered():
            yield Network(switch, hosts)


@contextlib.contextmanager
def loopback_only():
    """Runs the block in a new namespace, from which nothing can be reached but what the block itself starts."""
    with _host("127.0.0.1") as host, host.entered():
        yield


@contextlib.contextmanager
def _host(address):
    host = Host(f"benthic-{uuid.uuid4().hex[:8]}", address)
    run("ip", "netns", "add", host.namespace)
    try:
        host.ip("link set lo up")
        yield host
    finally:
        run("ip", "netns", "delete", host.namespace)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
