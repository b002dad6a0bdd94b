"""Absurd numbers in a model's files are refused before they can cost much memory or time."""

import json
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from capped_loading import refusals_by_key
from scripted_shard import ROUTER
from text_generation_server.checkpoint.config import MAX_CONFIG_BYTES, read_json
from text_generation_server.model_loader.from_config import source_from_config
from text_generation_server.system.errors import StartupError
from tiny_models import edit_config, write_deepseek, write_deepseek_v4, write_deepseek_v32, write_llama

# Keys with these endings decide how much memory or time a model takes, so an absurd value must be refused.
SIZE_SUFFIXES = ("_dim", "_size", "hidden_layers", "_topk", "_iters", "_embeddings")


@pytest.mark.parametrize("write", [write_llama, write_deepseek, write_deepseek_v32, write_deepseek_v4])
def test_each_absurd_setting_is_refused_by_name_or_has_no_effect(tmp_path, write):
    folder = write(tmp_path)
    with ProcessPoolExecutor(1, get_context("spawn")) as capped:
        for value in (10**9, 10**400):
            refusals = capped.submit(refusals_by_key, folder, value).result()
            for key, refusal in refusals.items():
                if refusal is None:
                    assert not key.endswith(SIZE_SUFFIXES), refusals
                else:
                    assert f"config.json: {key} " in refusal, refusals


def test_a_config_with_no_weights_cannot_imply_millions_of_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("text_generation_server.model_loader.from_config._MAX_TENSORS", 5000)
    edit_config(write_deepseek(tmp_path), num_hidden_layers=1024, n_routed_experts=8192)
    with pytest.raises(StartupError, match="num_hidden_layers and the experts imply over 5000 tensors"):
        source_from_config(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [(" " * MAX_CONFIG_BYTES + "{}", "is over 16 MB"), ("[" * 100_000, "is not valid JSON")],
    ids=["large", "deep"],
)
def test_a_file_too_large_or_too_deep_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(StartupError, match=rf"config\.json {message}"):
        read_json(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("extra_ids", "message"),
    [
        (range(1000, 1005), ""),
        (range(1000, 2000), "1000 ids of its vocab are beyond vocab_size in config.json"),
        ([4_000_000_000], "its vocab has the id 4000000000"),
    ],
    ids=["a few", "many", "huge"],
)
def test_a_tokenizer_may_have_only_a_few_ids_that_the_model_lacks(tmp_path, extra_ids, message):
    file = write_llama(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {f"word{id}": id for id in extra_ids}
    file.write_text(json.dumps(tokenizer))
    result = subprocess.run([ROUTER, "--check", "--model-path", tmp_path], capture_output=True, text=True)
    assert result.returncode == (1 if message else 0), result.stderr
    assert message in result.stderr
