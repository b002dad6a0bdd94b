"""The choice of the address that the HTTP port listens on."""

import os
import socket

import pytest

from text_generation_server.launcher import hostname
from text_generation_server.launcher.addresses import authority, client_address
from text_generation_server.system.errors import StartupError

NAMES = {"laptop": "127.0.1.1", "login": "192.0.2.1", "container": "192.0.2.2"}


@pytest.fixture
def machine(monkeypatch):
    """A machine that is called laptop, and whose DNS knows only `NAMES`."""

    def resolve_address(name, port):
        if name not in NAMES:
            raise socket.gaierror("Name or service not known")
        return socket.AF_INET, (NAMES[name], 0)

    monkeypatch.setattr(hostname, "resolve_address", resolve_address)
    monkeypatch.setattr(socket, "gethostname", lambda: "laptop")
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("flag", "bound", "called_at"),
    [
        ("0.0.0.0", "0.0.0.0", "127.0.0.1:80"),
        ("localhost", "127.0.0.1", "127.0.0.1:80"),
        ("127.0.0.2", "127.0.0.2", "127.0.0.2:80"),
        ("::", "::", "[::1]:80"),
        ("[::1]", "::1", "[::1]:80"),
        ("login", "192.0.2.1", "192.0.2.1:80"),
    ],
)
def test_hostnames(machine, flag, bound, called_at):
    host = hostname.resolve_hostname(flag)
    assert (str(host), authority(client_address(host), 80)) == (bound, called_at)


@pytest.mark.parametrize("flag", ["locahost", "127.0.0.l", " "])
def test_a_mistyped_hostname_opens_nothing(machine, flag):
    with pytest.raises(StartupError, match="--hostname"):
        hostname.resolve_hostname(flag)


@pytest.mark.parametrize(
    ("variables", "marker_files", "expected"),
    [
        ({}, [], "127.0.0.1"),
        # A shell exports the machine's name, and a batch job inherits that of another machine.
        ({"HOSTNAME": "laptop.local"}, [], "127.0.0.1"),
        ({"HOSTNAME": "login"}, [], "127.0.0.1"),
        ({"HOSTNAME": "unknown-login-2"}, [], "127.0.0.1"),
        ({"HOSTNAME": "benthic-0"}, [".dockerenv"], "0.0.0.0"),
        ({"HOSTNAME": "laptop"}, [".dockerenv"], "127.0.0.1"),
        ({"HOSTNAME": "container"}, ["run/.containerenv", "run/.toolboxenv"], "127.0.0.1"),
        ({"HOSTNAME": "container"}, [".dockerenv"], "0.0.0.0"),
        ({"HOSTNAME": "laptop", "KUBERNETES_SERVICE_HOST": "192.0.2.3"}, [], "0.0.0.0"),
        ({"HOSTNAME": "tgi-7d9f8b6c5-x2x4z"}, [], "0.0.0.0"),
        ({"HOSTNAME": "laptop", "BENTHIC_DEFAULT_HOSTNAME": "0.0.0.0"}, [], "0.0.0.0"),
        ({"HOSTNAME": "127.0.0.2", "BENTHIC_DEFAULT_HOSTNAME": "0.0.0.0"}, [".dockerenv"], "127.0.0.2"),
    ],
)
def test_with_no_flag_only_a_container_listens_beyond_loopback(machine, tmp_path, variables, marker_files, expected):
    os.environ.update(variables)
    (tmp_path / "run").mkdir()
    for marker_file in marker_files:
        (tmp_path / marker_file).touch()
    assert hostname.default_hostname(tmp_path) == expected
