"""The scratch folder and the shards' Unix sockets."""

import os
import pwd
import socket
import tempfile
from pathlib import Path

import pytest

from text_generation_server.launcher.scratch import fallback_env, is_listening, reserve_sockets, scratch_folder
from text_generation_server.system.errors import StartupError


def test_each_server_has_a_private_folder_that_is_removed():
    with scratch_folder() as first, scratch_folder() as second:
        assert first != second
        assert first.stat().st_mode & 0o077 == 0
        (first / "file").touch()
    assert not first.exists()


@pytest.mark.parametrize("name", ["x" * 100, "absent"])
def test_a_socket_fits_whatever_tmpdir_is(tmp_path, monkeypatch, name):
    (tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    with scratch_folder() as scratch, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(scratch / "shard-100"))
        assert (scratch / "shard-100").is_socket()


def test_only_what_a_user_lacks_gets_a_fallback(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)})
    monkeypatch.setattr(pwd, "getpwuid", {7: "someone"}.__getitem__)
    monkeypatch.setattr(os, "getuid", lambda: 7)
    assert fallback_env(tmp_path / "scratch") == {}
    monkeypatch.setattr(os, "getuid", lambda: 8)
    del os.environ["HOME"]
    assert fallback_env(tmp_path / "scratch") == {"HOME": str(tmp_path / "scratch"), "USER": "uid-8"}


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
