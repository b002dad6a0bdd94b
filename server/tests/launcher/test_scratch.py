import os
import pwd
import socket

import pytest

from text_generation_server.launcher.scratch import scratch_folder, stand_ins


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


def test_only_what_a_user_lacks_is_stood_in_for(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)})
    monkeypatch.setattr(pwd, "getpwuid", {7: "someone"}.__getitem__)
    monkeypatch.setattr(os, "getuid", lambda: 7)
    assert stand_ins(tmp_path / "scratch") == {}
    monkeypatch.setattr(os, "getuid", lambda: 8)
    del os.environ["HOME"]
    assert stand_ins(tmp_path / "scratch") == {"HOME": str(tmp_path / "scratch"), "USER": "uid-8"}
