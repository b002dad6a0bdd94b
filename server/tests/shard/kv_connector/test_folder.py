"""The private folder inside --prefix-cache-dir."""

import errno
import os
import stat
from pathlib import Path

import pytest

from text_generation_server.shard.kv_connector.files import BlockFiles
from text_generation_server.shard.kv_connector.folder import open_private_folder, write_private_file
from text_generation_server.system.errors import StartupError


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def fill_the_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("umask", [0o000, 0o277])
def test_all_that_is_created_is_private_whatever_the_umask(tmp_path, umask):
    previous = os.umask(umask)
    try:
        write_private_file(open_private_folder(tmp_path / "a/b") / "model/block", b"bytes")
    finally:
        os.umask(previous)
    assert [mode(path) for path in sorted(tmp_path.rglob("*"))] == [0o700] * 4 + [0o600]


def test_an_existing_directory_keeps_its_mode_and_the_private_folder_regains_its_own(tmp_path):
    folder = open_private_folder(tmp_path)
    for path in (tmp_path, folder):
        path.chmod(0o775)
    open_private_folder(tmp_path)
    assert (mode(tmp_path), mode(folder)) == (0o775, 0o700)


@pytest.mark.parametrize("name", ["file", "file/below"])
def test_a_file_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=f"--prefix-cache-dir .*{name} cannot be written: Not a directory"):
        open_private_folder(tmp_path / name)


def test_a_link_or_another_users_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / f"benthic-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(StartupError, match="a link or another user's"):
        open_private_folder(tmp_path)
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    with pytest.raises(StartupError, match="a link or another user's"):
        open_private_folder(tmp_path)


def test_a_full_disk_does_not_stop_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", fill_the_disk)
    assert BlockFiles(open_private_folder(tmp_path)).namespaces() == []


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    write_private_file(tmp_path / "block", b"earlier")
    monkeypatch.setattr(Path, "replace", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_private_file(tmp_path / "block", b"later")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]
