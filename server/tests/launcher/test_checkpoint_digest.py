"""The digest of a checkpoint's contents, and the records that spare later starts from reading it all."""

import os
import shutil

import pytest

from text_generation_server.checkpoint.files import local_checkpoint
from text_generation_server.launcher import checkpoint_digest
from text_generation_server.launcher.checkpoint_digest import CheckpointDigest
from text_generation_server.system.errors import CheckpointChangedError

WEIGHTS_BYTES = 3 << 20


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(bytes(WEIGHTS_BYTES))
    return folder


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been read. Every file counts as old enough for its digest to be remembered."""
    names = []
    hash_file = checkpoint_digest._hash_file
    monkeypatch.setattr(
        checkpoint_digest, "_hash_file", lambda path, *rest: names.append(path.name) or hash_file(path, *rest)
    )
    monkeypatch.setattr(checkpoint_digest, "SETTLED_NANOSECONDS", 0)
    return names


def digest_of(model):
    return CheckpointDigest.compute(local_checkpoint("m", model), model.parent / "cache")


def edit_in_place(file):
    """Changes one byte, and keeps the inode, the size and the modification time."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(before.st_size * 5 // 7)
        stream.write(b" ")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    # The kernel's clock for file times may not have ticked yet.
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.chmod(before.st_mode)


def test_a_file_is_read_once_and_a_copy_has_the_same_digest(model, hashed):
    assert digest_of(model).value == digest_of(model).value
    assert hashed == ["model.safetensors", "config.json"]
    assert digest_of(shutil.copytree(model, model.with_name("copy"))).value == digest_of(model).value


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "quantize_config.json"])
def test_one_changed_byte_changes_the_digest_and_is_noticed_after_loading(model, hashed, name):
    (model / "quantize_config.json").write_text("{}")
    before = digest_of(model)
    before.check_unchanged()
    hashed.clear()
    edit_in_place(model / name)
    assert digest_of(model).value != before.value
    assert hashed == [name]
    with pytest.raises(CheckpointChangedError, match=f"{name} changed while the model was loading"):
        before.check_unchanged()


def test_a_file_that_has_only_just_changed_is_not_remembered(model, hashed, monkeypatch):
    monkeypatch.setattr(checkpoint_digest, "SETTLED_NANOSECONDS", 10**15)
    digest_of(model)
    digest_of(model)
    assert hashed.count("model.safetensors") == 2


@pytest.mark.parametrize("damage", [lambda _: b"", lambda _: b"\xff", lambda record: b"x" + record[1:]])
def test_a_damaged_record_is_not_believed(model, hashed, damage):
    before = digest_of(model).value
    for record in (model.parent / "cache/digests").iterdir():
        record.write_bytes(damage(record.read_bytes()))
    assert digest_of(model).value == before
    assert hashed.count("model.safetensors") == 2
