import json

import pytest

from text_generation_server.checkpoint.resolve import resolve
from text_generation_server.system.errors import StartupError

PARTS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write(folder, files, indexed=None):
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
        ([*PARTS, "consolidated.safetensors"], PARTS, PARTS),
        ([*PARTS, "consolidated.safetensors"], None, PARTS),
        (["output.safetensors"], PARTS, ["output.safetensors"]),
        (["output.safetensors", "._output.safetensors"], None, ["output.safetensors"]),
    ],
)
def test_one_set_of_weights_is_chosen(tmp_path, files, indexed, chosen):
    checkpoint, download = resolve(write(tmp_path, files, indexed), None)
    assert checkpoint.weights == dict.fromkeys(chosen, 4)
    assert download is None


def test_an_adapter_is_refused_by_name_beside_a_model_or_alone(tmp_path):
    folder = write(tmp_path, ["model.safetensors", "adapter_config.json", "adapter_model.safetensors"])
    for _ in range(2):
        with pytest.raises(StartupError, match=r"has adapter_config\.json, and LoRA adapters are not supported"):
            resolve(folder, None)
        (tmp_path / "config.json").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("files", "indexed", "message"),
    [(["pytorch_model.bin"], None, "no .safetensors"), (PARTS[:1], PARTS, f"missing {PARTS[1]}")],
)
def test_absent_weights(tmp_path, files, indexed, message):
    with pytest.raises(StartupError, match=message):
        resolve(write(tmp_path, files, indexed), None)


def test_a_folder_wins_over_a_short_name(tmp_path, monkeypatch):
    write(tmp_path / "deepseek-v2", ["model.safetensors"])
    monkeypatch.chdir(tmp_path)
    checkpoint, _ = resolve("deepseek-v2", None)
    assert checkpoint.folder == tmp_path / "deepseek-v2"


def test_a_tilde_that_no_shell_expanded(tmp_path, monkeypatch):
    write(tmp_path / "model", ["model.safetensors"])
    monkeypatch.setenv("HOME", str(tmp_path))
    checkpoint, _ = resolve("~/model", None)
    assert checkpoint.folder == tmp_path / "model"


@pytest.mark.parametrize("model_id", ["/no/such/model", "./model", "a/b/c", "~nobody-at-all/m", "", "x" * 5000])
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(model_id):
    with pytest.raises(StartupError, match="There is no folder"):
        resolve(model_id, None)


def test_a_file_or_the_wrong_folder(tmp_path):
    write(tmp_path / "model", ["model.safetensors"])
    with pytest.raises(StartupError, match="is a file: give the folder"):
        resolve(str(tmp_path / "model/model.safetensors"), None)
    with pytest.raises(StartupError, match=r"has no config\.json"):
        resolve(str(tmp_path), None)
