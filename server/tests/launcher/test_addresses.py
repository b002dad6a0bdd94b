import os
import socket
import tempfile
from pathlib import Path

import pytest

from text_generation_server.launcher import hostname
from text_generation_server.launcher.addresses import authority, client_address, free_port
from text_generation_server.launcher.scratch import is_listening, reserve_sockets
from text_generation_server.system.errors import StartupError
from text_generation_server.system.sockets import HTTP_FLAGS

NAMES = {"laptop": "127.0.1.1", "login": "192.0.2.1", "container": "192.0.2.2"}


@pytest.fixture
def machine(monkeypatch):
    """It is called laptop, and its DNS knows only `NAMES`."""

    def first_address(name, port):
        if name not in NAMES:
            raise socket.gaierror("Name or service not known")
        return socket.AF_INET, (NAMES[name], 0)

    monkeypatch.setattr(hostname, "first_address", first_address)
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
    host = hostname.bind_address(flag)
    assert (str(host), authority(client_address(host), 80)) == (bound, called_at)


@pytest.mark.parametrize("flag", ["locahost", "127.0.0.l", " "])
def test_a_mistyped_hostname_opens_nothing(machine, flag):
    with pytest.raises(StartupError, match="--hostname"):
        hostname.bind_address(flag)


@pytest.mark.parametrize(
    ("variables", "marks", "expected"),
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
def test_with_no_flag_only_a_container_listens_beyond_loopback(machine, tmp_path, variables, marks, expected):
    os.environ.update(variables)
    (tmp_path / "run").mkdir()
    for mark in marks:
        (tmp_path / mark).touch()
    assert hostname.default_hostname(tmp_path) == expected


def test_a_port_is_busy_only_while_something_listens():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with pytest.raises(StartupError, match=f"Port {port} is already in use.*--port"):
            free_port(host, port, HTTP_FLAGS)
        # The side that closes first keeps the connection in TIME_WAIT.
        with socket.create_connection((host, port)):
            listener.accept()[0].close()
    assert free_port(host, port, HTTP_FLAGS) == port


@pytest.fixture
def prefix():
    with tempfile.TemporaryDirectory() as short_folder:
        yield Path(short_folder, "s")


def listen(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


def test_a_stale_socket_is_replaced_and_nothing_is_left(prefix):
    listen(f"{prefix}-1").close()
    with reserve_sockets(prefix, range(2)) as paths:
        assert paths == [Path(f"{prefix}-0"), Path(f"{prefix}-1")]
        listen(paths[1]).close()
    assert list(prefix.parent.iterdir()) == []


def test_a_live_socket_is_not_stolen(prefix):
    with listen(f"{prefix}-0"):
        with pytest.raises(StartupError, match="in use by another server"), reserve_sockets(prefix, range(1)):
            pass
        assert is_listening(Path(f"{prefix}-0"))


def test_a_server_that_is_still_loading_keeps_its_path(prefix):
    with reserve_sockets(prefix, range(1)):
        for _ in range(2):
            with pytest.raises(StartupError, match="in use by another server"), reserve_sockets(prefix, range(1)):
                pass


def test_an_ordinary_file_is_not_deleted(prefix):
    file = Path(f"{prefix}-0")
    file.write_text("notes")
    with pytest.raises(StartupError, match="is not a socket"), reserve_sockets(prefix, range(1)):
        pass
    assert file.read_text() == "notes"


@pytest.mark.parametrize(("name", "message"), [("x" * 100, "too long"), ("absent/s", "Cannot create")])
def test_unusable_prefixes(prefix, name, message):
    with pytest.raises(StartupError, match=message), reserve_sockets(prefix.parent / name, range(1)):
        pass
