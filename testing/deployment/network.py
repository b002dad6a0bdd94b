"""Hosts that are network namespaces, on a switch of their own. No packet can reach or leave the machine's network."""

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
    namespace: str
    address: str

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread here. The sockets, threads and processes that it makes meanwhile stay."""
        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.namespace).open() as away:
            _enter(away)
            try:
                yield
            finally:
                _enter(home)

    def listeners(self):
        """The address and port of each listening TCP socket."""
        rows = run("ss", "--net", self.namespace, "--listening", "--tcp", "--numeric", "--no-header").splitlines()
        ends = (row.split()[3].rpartition(":") for row in rows)
        return {(address.strip("[]").removeprefix("::ffff:"), int(port)) for address, _, port in ends}

    def ip(self, command):
        return run("ip", "-netns", self.namespace, *command.split())


@dataclass(frozen=True)
class Network:
    # It has an address too, and is where the test itself runs.
    switch: Host
    hosts: list[Host]

    def cut_off(self, host):
        """Its packets vanish, as in a failed switch: nobody is told."""
        self.switch.ip(f"link set port{self.hosts.index(host)} nomaster")


@contextlib.contextmanager
def network(count):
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
