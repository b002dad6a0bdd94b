"""A model's files with absurd numbers in them, loaded in a process that has little memory and time to spare."""

import json
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from capped_loading import outcomes
from scripted_shard import ROUTER
from text_generation_server.checkpoint.config import MOST_CONFIG_BYTES, read_json
from text_generation_server.model_loader.from_config import implied_source
from text_generation_server.system.errors import StartupError
from tiny_models import edit_config, write_deepseek, write_deepseek_v4, write_deepseek_v32, write_llama


@pytest.mark.parametrize("write", [write_llama, write_deepseek, write_deepseek_v32, write_deepseek_v4])
def test_each_absurd_setting_is_refused_by_name_or_has_no_effect(tmp_path, write):
    folder = write(tmp_path)
    with ProcessPoolExecutor(1, get_context("spawn")) as capped:
        for value in (10**9, 10**400):
            found = capped.submit(outcomes, folder, value).result()
            assert all(refusal is None or f"config.json: {name} " in refusal for name, refusal in found.items()), found
            sizes = {
                name
                for name in found
                if name.endswith(("_dim", "_size", "hidden_layers", "_topk", "_iters", "_embeddings"))
            }
            assert all(found[name] for name in sizes), found


def test_a_config_with_no_weights_cannot_imply_millions_of_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("text_generation_server.model_loader.from_config._MOST_TENSORS", 5000)
    edit_config(write_deepseek(tmp_path), num_hidden_layers=1024, n_routed_experts=8192)
    with pytest.raises(StartupError, match="num_hidden_layers and the experts imply over 5000 tensors"):
        implied_source(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [(" " * MOST_CONFIG_BYTES + "{}", "is over 16 MB"), ("[" * 100_000, "is not valid JSON")],
    ids=["large", "deep"],
)
def test_a_file_too_large_or_too_deep_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(StartupError, match=rf"config\.json {message}"):
        read_json(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("more_ids", "message"),
    [
        (range(1000, 1005), ""),
        (range(1000, 2000), "1000 ids of its vocab are beyond vocab_size in config.json"),
        ([4_000_000_000], "its vocab has the id 4000000000"),
    ],
    ids=["a few", "many", "huge"],
)
def test_a_tokenizer_may_have_only_a_few_ids_that_the_model_lacks(tmp_path, more_ids, message):
    file = write_llama(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {f"word{id}": id for id in more_ids}
    file.write_text(json.dumps(tokenizer))
    done = subprocess.run([ROUTER, "--check", "--model-path", tmp_path], capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (bool(message), True), done.stderr
