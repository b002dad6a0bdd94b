import json

import pytest
from huggingface_hub import constants

from fake_hub import write_cache
from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.checkpoint.resolve import resolve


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


@pytest.mark.parametrize(
    ("model_type", "can_chat"), [("deepseek_v3", False), ("deepseek_v32", True), ("deepseek_v4", True)]
)
def test_which_models_chat_without_a_template(tmp_path, model_type, can_chat):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert Checkpoint("m", tmp_path, {}).can_chat() == can_chat
