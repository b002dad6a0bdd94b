import socket
import tempfile
from pathlib import Path

import pytest

from text_generation_server.errors import StartupError
from text_generation_server.launcher.addresses import bind_address, client_address, free_port, http_url
from text_generation_server.launcher.shard_sockets import is_listening, reserve_sockets
from text_generation_server.sockets import HTTP_FLAGS


@pytest.mark.parametrize(
    ("hostname", "bound", "url"),
    [
        ("0.0.0.0", "0.0.0.0", "http://127.0.0.1:80"),
        ("tgi-7d9f8b6c5-x2x4z", "0.0.0.0", "http://127.0.0.1:80"),
        # Docker's default, when the container's id happens to have only digits.
        ("123456789012", "0.0.0.0", "http://127.0.0.1:80"),
        ("localhost", "127.0.0.1", "http://127.0.0.1:80"),
        ("127.0.0.2", "127.0.0.2", "http://127.0.0.2:80"),
        ("::", "::", "http://[::1]:80"),
        ("[::1]", "::1", "http://[::1]:80"),
    ],
)
def test_hostnames(hostname, bound, url):
    host = bind_address(hostname)
    assert str(host) == bound
    assert http_url(client_address(host), 80) == url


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
