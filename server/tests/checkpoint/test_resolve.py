"""Resolving `--model-id` to a folder and to one set of weights files."""

import json

import pytest
from huggingface_hub import constants

from fake_hub import write_cache
from text_generation_server.checkpoint.resolve import resolve
from text_generation_server.system.errors import StartupError

SPLIT_FILES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write_folder(folder, files, indexed=None):
    """Writes a config, four-byte `files`, and an index that lists `indexed`. Returns the folder as a model id."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    for name in files:
        (folder / name).write_bytes(b"1234")
    if indexed is not None:
        index = {"weight_map": {f"tensor.{number}": name for number, name in enumerate(indexed)}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


@pytest.mark.parametrize(
    ("files", "indexed", "chosen"),
    [
        (["model.safetensors", "adapter_model.safetensors", "pytorch_model.bin"], None, ["model.safetensors"]),
        ([*SPLIT_FILES, "consolidated.safetensors"], SPLIT_FILES, SPLIT_FILES),
        ([*SPLIT_FILES, "consolidated.safetensors"], None, SPLIT_FILES),
        (["output.safetensors"], SPLIT_FILES, ["output.safetensors"]),
        (["output.safetensors", "._output.safetensors"], None, ["output.safetensors"]),
    ],
)
def test_one_set_of_weights_is_chosen(tmp_path, files, indexed, chosen):
    checkpoint, download = resolve(write_folder(tmp_path, files, indexed), None)
    assert checkpoint.weights == dict.fromkeys(chosen, 4)
    assert download is None


@pytest.mark.parametrize("has_config", [True, False], ids=["beside a model", "alone"])
def test_an_adapter_is_refused_by_name(tmp_path, has_config):
    folder = write_folder(tmp_path, ["model.safetensors", "adapter_config.json", "adapter_model.safetensors"])
    if not has_config:
        (tmp_path / "config.json").unlink()
    with pytest.raises(StartupError, match=r"has adapter_config\.json, and LoRA adapters are not supported"):
        resolve(folder, None)


@pytest.mark.parametrize(
    ("files", "indexed", "message"),
    [(["pytorch_model.bin"], None, "no .safetensors"), (SPLIT_FILES[:1], SPLIT_FILES, f"missing {SPLIT_FILES[1]}")],
)
def test_missing_weights_are_refused(tmp_path, files, indexed, message):
    with pytest.raises(StartupError, match=message):
        resolve(write_folder(tmp_path, files, indexed), None)


def test_a_folder_wins_over_a_short_name(tmp_path, monkeypatch):
    write_folder(tmp_path / "deepseek-v2", ["model.safetensors"])
    monkeypatch.chdir(tmp_path)
    checkpoint, _ = resolve("deepseek-v2", None)
    assert checkpoint.folder == tmp_path / "deepseek-v2"


def test_a_tilde_that_no_shell_expanded_is_expanded(tmp_path, monkeypatch):
    write_folder(tmp_path / "model", ["model.safetensors"])
    monkeypatch.setenv("HOME", str(tmp_path))
    checkpoint, _ = resolve("~/model", None)
    assert checkpoint.folder == tmp_path / "model"


@pytest.mark.parametrize("model_id", ["/no/such/model", "./model", "a/b/c", "~nobody-at-all/m", "", "x" * 5000])
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(model_id):
    with pytest.raises(StartupError, match="There is no folder"):
        resolve(model_id, None)


def test_a_file_or_a_folder_with_no_config_is_refused(tmp_path):
    write_folder(tmp_path / "model", ["model.safetensors"])
    with pytest.raises(StartupError, match="is a file: give the folder"):
        resolve(str(tmp_path / "model/model.safetensors"), None)
    with pytest.raises(StartupError, match=r"has no config\.json"):
        resolve(str(tmp_path), None)


@pytest.mark.parametrize(
    ("name", "repo"),
    [
        ("deepseek-v3", "deepseek-ai/DeepSeek-V3"),
        ("DeepSeek-R1", "deepseek-ai/DeepSeek-R1"),
        ("deepseek-v3.2", "deepseek-ai/DeepSeek-V3.2"),
        ("deepseek-v4-flash", "deepseek-ai/DeepSeek-V4-Flash"),
    ],
)
def test_a_short_name_finds_its_model(tmp_path, monkeypatch, name, repo):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write_cache(tmp_path, repo, {"config.json": b"{}", "model.safetensors": b""})
    checkpoint, _ = resolve(name, None, tmp_path)
    assert (checkpoint.name, checkpoint.folder.is_relative_to(tmp_path)) == (repo, True)
