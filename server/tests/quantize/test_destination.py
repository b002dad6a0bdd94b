import shutil
from pathlib import Path

import pytest

from text_generation_server.convert.destination import Destination
from text_generation_server.errors import StartupError


def write(out, text, overwrite=False, size=0):
    with Destination(str(out), overwrite).draft(size) as draft:
        (draft / text).touch()


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_folder_is_replaced_only_if_it_is_empty_or_that_was_asked_for(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path / "out", "old")
    with pytest.raises(StartupError, match="already exists"):
        write(tmp_path / "out", "new")
    assert tree(tmp_path) == ["out", "out/old"]
    write(tmp_path / "out", "new", overwrite=True)
    assert tree(tmp_path) == ["out", "out/new"]
    with pytest.raises(StartupError, match="is not a folder"):
        write(tmp_path / "out/new", "newer", overwrite=True)


def test_a_folder_of_models_is_not_taken_for_an_earlier_output(tmp_path):
    write(tmp_path / "models/one", "config.json")
    with pytest.raises(StartupError, match="holds other models"):
        write(tmp_path / "models", "new", overwrite=True)
    assert tree(tmp_path) == ["models", "models/one", "models/one/config.json"]


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "disk/out")
    write(tmp_path / "link", "new")
    assert tree(tmp_path / "disk") == ["out", "out/new"]


def test_the_source_is_never_in_the_way(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "models/source")
    for out in ("models", "models/source", "link", "models/other/../source/"):
        with pytest.raises(StartupError, match="would overwrite the source"):
            Destination(f"{tmp_path}/{out}", overwrite=True).check_apart_from([tmp_path / "link"])


def test_too_little_disk_space_is_found_at_the_start(tmp_path):
    with pytest.raises(StartupError, match="of disk space"):
        write(tmp_path / "out", "new", size=shutil.disk_usage(tmp_path).total + 1)
    assert tree(tmp_path) == []


def test_a_second_run_leaves_the_first_alone(tmp_path):
    with Destination(str(tmp_path / "out"), overwrite=False).draft(0) as draft:
        (draft / "first").touch()
        with pytest.raises(StartupError, match="Another run"):
            write(tmp_path / "out", "second")
    assert tree(tmp_path) == ["out", "out/first"]


def test_an_interrupt_between_the_renames_brings_the_old_folder_back(tmp_path, monkeypatch):
    write(tmp_path / "out", "old")
    rename = Path.rename

    def interrupted(path, target):
        if path.name.endswith("partial"):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", "new", overwrite=True)
    assert tree(tmp_path) == ["out", "out/old"]


def test_the_run_after_a_kill_between_the_renames_brings_it_back_too(tmp_path):
    write(tmp_path / ".out.replaced", "old")
    with pytest.raises(StartupError, match="already exists"):
        write(tmp_path / "out", "new")
    assert tree(tmp_path) == ["out", "out/old"]
