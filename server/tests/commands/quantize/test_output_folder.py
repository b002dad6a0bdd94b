"""The output folder is replaced whole or not at all, and no file that is not a checkpoint's is ever deleted."""

import json
import re
import shutil
from pathlib import Path

import pytest

from text_generation_server.commands.quantize.output_folder import OutputFolder
from text_generation_server.system.errors import StartupError

# A checkpoint may have either file. The tests use them to tell an earlier output from a later one.
OLD, NEW = "vocab.json", "merges.txt"


def write(out, name, overwrite=False, size=0, source=None):
    """Writes an output that holds config.json and the file `name`."""
    with OutputFolder(str(out), overwrite).staging(size, source) as staging:
        fill(staging, "config.json", name)


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"model_type": "llama"}' if name.endswith("config.json") else name)


def output_with(name):
    """Returns the `tree` of a folder that holds only such an output."""
    return ["out", "out/config.json", f"out/{name}"]


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_folder_is_replaced_only_if_it_is_empty_or_that_was_asked_for(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path / "out", OLD)
    with pytest.raises(StartupError, match="already exists"):
        write(tmp_path / "out", NEW)
    assert tree(tmp_path) == output_with(OLD)
    write(tmp_path / "out", NEW, overwrite=True)
    assert tree(tmp_path) == output_with(NEW)
    with pytest.raises(StartupError, match="is not a folder"):
        write(tmp_path / "out/config.json", NEW, overwrite=True)


@pytest.mark.parametrize(
    "foreign_file",
    [
        "sub/thesis.tex",
        "checkpoint-500/optimizer.pt",
        "other/config.json",
        ".git/HEAD",
        "notes.txt",
        "README.md",
        "train.py",
        "modeling_experiments.py",
        "tokenizer_notes.txt",
        "classifier.model",
        "adapter_model.safetensors",
        "model.safetensors.bak",
        "tokenizer.json/inside",
        "additional_chat_templates/notes.txt",
    ],
)
@pytest.mark.parametrize("folder", ["out", ".out.replaced"])
def test_a_file_that_is_not_a_checkpoints_is_named_and_nothing_is_deleted(tmp_path, folder, foreign_file):
    write(tmp_path / "out", OLD)
    fill(tmp_path / folder, foreign_file)
    before = tree(tmp_path)
    with pytest.raises(StartupError, match=re.escape(f"such as {foreign_file} in {tmp_path / folder}:")):
        write(tmp_path / "out", NEW, overwrite=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "target"), [("model.safetensors", "kept/config.json"), ("additional_chat_templates", "kept"), ("a", "b")]
)
def test_a_link_inside_is_not_a_checkpoints_whatever_its_name(tmp_path, name, target):
    fill(tmp_path, "out/config.json", "kept/config.json")
    (tmp_path / "out" / name).symlink_to(tmp_path / target)
    with pytest.raises(StartupError, match=f"such as {name} in"):
        write(tmp_path / "out", NEW, overwrite=True)


def test_an_empty_subfolder_a_lone_tokenizer_and_another_programs_config_are_foreign(tmp_path):
    fill(tmp_path, "a/config.json", "b/tokenizer.json", "c/vocab.txt")
    (tmp_path / "c/config.json").write_text('{"database": "shop"}')
    (tmp_path / "a/runs").mkdir()
    for out, name in [("a", "runs"), ("b", "tokenizer.json"), ("c", "config.json, vocab.txt")]:
        with pytest.raises(StartupError, match=f"such as {name} in"):
            write(tmp_path / out, NEW, overwrite=True)


def test_a_checkpoint_from_another_source_is_replaced_whole(tmp_path):
    weights = ["model-00001-of-000163.safetensors", "model.safetensors.index.json"]
    code = ["modeling_deepseek.py", "configuration_deepseek.py", "tokenization_deepseek_fast.py"]
    text = ["tiktoken.model", "tokenizer.model.v3", "additional_chat_templates/tool_use.jinja", "LICENSE-MODEL"]
    fill(tmp_path / "out", "config.json", *weights, *code, *text)
    classes = {"AutoConfig": "configuration_deepseek.Config", "AutoModel": "modeling_deepseek.Model"}
    (tmp_path / "out/config.json").write_text(json.dumps({"auto_map": classes}))
    classes = {"AutoTokenizer": [None, "tokenization_deepseek_fast.Tokenizer"]}
    (tmp_path / "out/tokenizer_config.json").write_text(json.dumps({"auto_map": classes}))
    write(tmp_path / "out", NEW, overwrite=True)
    assert tree(tmp_path) == output_with(NEW)


def test_a_script_from_the_source_is_a_checkpoints_until_it_is_edited(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    fill(source, "convert.py")
    write(out, "convert.py")
    write(out, "convert.py", overwrite=True, source=source)
    (out / "convert.py").write_text("convert.PY")
    with pytest.raises(StartupError, match=r"such as convert\.py in"):
        write(out, NEW, overwrite=True, source=source)


def test_a_file_that_arrives_during_the_run_stops_it(tmp_path):
    write(tmp_path / "out", OLD)
    with pytest.raises(StartupError, match=r"such as notes\.txt in"), OutputFolder(f"{tmp_path}/out", True).staging(0):
        fill(tmp_path / "out", "notes.txt")
    assert tree(tmp_path) == sorted([*output_with(OLD), "out/notes.txt"])


def test_a_file_that_arrives_after_the_last_check_is_kept(tmp_path, monkeypatch):
    write(tmp_path / "out", OLD)
    rename = Path.rename

    def late(path, target):
        if path.name == "out":
            fill(path, "notes.txt")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", late)
    write(tmp_path / "out", NEW, overwrite=True)
    assert tree(tmp_path) == [".out.replaced", ".out.replaced/notes.txt", *output_with(NEW)]


def test_a_staging_folder_is_cleared_only_of_what_a_run_writes(tmp_path):
    fill(tmp_path / ".out.partial", "model.safetensors", "convert.py", "sub/thesis.py")
    with pytest.raises(StartupError, match=r"such as sub/thesis\.py in"):
        write(tmp_path / "out", NEW)
    shutil.rmtree(tmp_path / ".out.partial/sub")
    write(tmp_path / "out", NEW)
    assert tree(tmp_path) == output_with(NEW)


@pytest.mark.parametrize("name", [".out.partial", ".out.replaced"])
def test_a_link_with_the_name_of_a_staging_folder_is_not_followed(tmp_path, name):
    fill(tmp_path, "model/config.json")
    (tmp_path / name).symlink_to(tmp_path / "model")
    with pytest.raises(StartupError, match=f"{name} exists, and is not a folder"):
        write(tmp_path / "out", NEW)
    assert (tmp_path / "model/config.json").exists()


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "disk/out")
    write(tmp_path / "link", NEW)
    assert tree(tmp_path / "disk") == output_with(NEW)


def test_the_source_is_never_in_the_way(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "models/source")
    for out in ("models", "models/source", "link", "models/other/../source/"):
        with pytest.raises(StartupError, match="would overwrite the source"):
            OutputFolder(f"{tmp_path}/{out}", overwrite=True).check_apart_from([tmp_path / "link"])


def test_too_little_disk_space_is_found_at_the_start(tmp_path):
    with pytest.raises(StartupError, match="of disk space"):
        write(tmp_path / "out", NEW, size=shutil.disk_usage(tmp_path).total + 1)
    assert tree(tmp_path) == []


def test_a_second_run_leaves_the_first_alone(tmp_path):
    with OutputFolder(str(tmp_path / "out"), overwrite=False).staging(0) as staging:
        fill(staging, "config.json", OLD)
        with pytest.raises(StartupError, match="Another run"):
            write(tmp_path / "out", NEW)
    assert tree(tmp_path) == output_with(OLD)


def test_an_interrupt_between_the_renames_brings_the_old_folder_back(tmp_path, monkeypatch):
    write(tmp_path / "out", OLD)
    rename = Path.rename

    def interrupted(path, target):
        if path.name.endswith("partial"):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", NEW, overwrite=True)
    assert tree(tmp_path) == output_with(OLD)


def test_the_run_after_a_kill_between_the_renames_brings_the_old_folder_back(tmp_path):
    write(tmp_path / ".out.replaced", OLD)
    with pytest.raises(StartupError, match="already exists"):
        write(tmp_path / "out", NEW)
    assert tree(tmp_path) == output_with(OLD)
