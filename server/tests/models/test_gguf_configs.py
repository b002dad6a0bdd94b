"""A GGUF header gives the published model's config, and a key that cannot be honoured is refused by its own name."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from references import SHARED, needs_shared
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf.config import model_config
from text_generation_server.checkpoint.gguf.model import GgufModel, GgufTensor
from text_generation_server.model_loader.configs import gguf_configs
from text_generation_server.models.registry import parse_model_config
from text_generation_server.system.errors import StartupError

FILE = Path("absent/model.gguf")
LLAMA = {
    "block_count": 32,
    "context_length": 4096,
    "embedding_length": 4096,
    "feed_forward_length": 11008,
    "attention.head_count": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
QWEN3_MOE = LLAMA | {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 40.0, "rope.scaling.original_context_length": 4096}
# These are as the converter of 2024 and early 2025 wrote them: in the old form, and without the experts' groups.
V2 = {
    **LLAMA,
    **YARN,
    "block_count": 60,
    "context_length": 163840,
    "embedding_length": 5120,
    "feed_forward_length": 12288,
    "attention.head_count": 128,
    "attention.key_length": 192,
    "attention.value_length": 128,
    "attention.q_lora_rank": 1536,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
    "rope.scaling.yarn_log_multiplier": 0.0707,
    "leading_dense_block_count": 1,
    "expert_count": 160,
    "expert_used_count": 6,
    "expert_shared_count": 2,
    "expert_feed_forward_length": 1536,
    "expert_weights_scale": 16.0,
}
LITE = V2 | {"block_count": 27, "embedding_length": 2048, "feed_forward_length": 10944, "attention.head_count": 16}
LITE |= {"attention.q_lora_rank": None, "expert_count": 64, "expert_feed_forward_length": 1408}
LITE |= {"expert_weights_scale": 1.0}
V3 = V2 | {"block_count": 61, "embedding_length": 7168, "feed_forward_length": 18432, "leading_dense_block_count": 3}
V3 |= {"expert_count": 256, "expert_used_count": 8, "expert_shared_count": 1, "expert_feed_forward_length": 2048}
V3 |= {"expert_weights_scale": 2.5, "expert_weights_norm": True, "expert_gating_func": 2}
V3 |= {"rope.scaling.yarn_log_multiplier": 0.1}
V4 = {
    **V3,
    "block_count": 3,
    "attention.key_length": 512,
    "attention.sliding_window": 128,
    "attention.output_group_count": 8,
    "attention.output_lora_rank": 1024,
    "attention.compress_ratios": [0, 4, 128, 0],
    "attention.compress_rope_freq_base": 160000.0,
    "attention.indexer.head_count": 64,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 512,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "hash_layer_count": 1,
    "expert_gating_func": 4,
    "swiglu_clamp_exp": [10.0] * 3,
}
KEYS = {"llama": LLAMA, "qwen3": LLAMA, "qwen3moe": QWEN3_MOE, "deepseek2": V3, "deepseek32": V3, "deepseek4": V4}
BIAS = "blk.3.exp_probs_b.bias"


def header(architecture, keys, tensors=(), vocab_size=102400):
    """Returns a header whose file has not been downloaded. Only the names of `tensors` matter."""
    metadata = {"general.architecture": architecture}
    for key, value in keys.items():
        metadata[f"{architecture}.{key}"] = float(np.float32(value)) if isinstance(value, float) else value
    tensor = GgufTensor(FILE, "F32", (vocab_size, 1), 0, 0)
    names = ["token_embd.weight", "output.weight", "blk.0.attn_norm.weight", *tensors]
    return GgufModel((FILE,), metadata, dict.fromkeys(names, tensor))


@needs_shared
@pytest.mark.parametrize(
    ("name", "gguf"),
    [
        ("DeepSeek-V2", header("deepseek2", V2)),
        ("DeepSeek-V2-Lite-Chat", header("deepseek2", LITE, ["blk.0.attn_q.weight"])),
        ("DeepSeek-V3", header("deepseek2", V3, [BIAS], vocab_size=129280)),
    ],
)
def test_an_old_file_gives_the_published_config(name, gguf):
    published = json.loads((SHARED / "reference/configs" / f"{name}.json").read_text())
    assert gguf_configs(gguf).model == replace(parse_model_config(Config(published)), num_nextn_predict_layers=0)


@pytest.mark.parametrize(
    ("keys", "tensors", "routing"),
    [
        (V2, [], ("softmax", 8, 3, 1)),
        (LITE, ["blk.0.attn_q.weight"], ("softmax", 1, 1, 1)),
        (V3, [BIAS], ("sigmoid", 8, 4, 2)),
        (V3 | {"expert_gating_func": None}, [BIAS], ("sigmoid", 8, 4, 2)),
        (V3 | {"expert_group_count": 1, "expert_group_used_count": 1}, [BIAS], ("sigmoid", 1, 1, 2)),
        (V3 | {"expert_group_count": 4, "expert_group_used_count": 2}, [BIAS], ("sigmoid", 4, 2, 2)),
        (V3 | {"expert_count": 384}, [BIAS], ("sigmoid", 1, 1, 2)),
    ],
    ids=["v2", "lite", "v3", "unstated-function", "stated-as-one", "stated", "kimi-k2"],
)
def test_groups_are_restored_only_where_the_model_has_them(keys, tensors, routing):
    moe = gguf_configs(header("deepseek2", keys, tensors)).model.mlps[-1]
    assert (moe.scoring_func, moe.n_group, moe.topk_group, moe.group_score_terms) == routing
    assert moe.routed_scaling_factor == keys["expert_weights_scale"]


@pytest.mark.parametrize(("vocab_size", "scoring_func"), [(154880, "sigmoid"), (128256, "softmax")])
def test_glm_flash_is_told_by_its_sizes(vocab_size, scoring_func):
    gguf = header("deepseek2", V2 | {"block_count": 47, "expert_count": 64}, vocab_size=vocab_size)
    assert model_config(gguf)["scoring_func"] == scoring_func


def test_a_file_of_the_mtp_layer_alone_is_refused():
    gguf = header("deepseek2", V3 | {"block_count": 62}, ["blk.61.nextn.enorm.weight"])
    del gguf.tensors["blk.0.attn_norm.weight"]
    with pytest.raises(StartupError, match=rf"{FILE} holds only an MTP layer"):
        gguf_configs(gguf)


@pytest.mark.parametrize(
    ("block_count", "last_tensor", "num_mtp_layers"),
    [
        (62, "blk.61.nextn.enorm.weight", 1),
        (61, "blk.61.nextn.enorm.weight", 1),
        (62, "blk.60.attn_norm.weight", 0),
        (61, "blk.60.attn_norm.weight", 0),
    ],
)
def test_the_tensors_decide_which_blocks_are_mtp(block_count, last_tensor, num_mtp_layers):
    keys = V3 | {"block_count": block_count, "nextn_predict_layers": 1}
    config = model_config(header("deepseek2", keys, [last_tensor]))
    assert (config["num_hidden_layers"], config["num_nextn_predict_layers"]) == (61, num_mtp_layers)


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.factor": 2.0}, 2),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 2.0}, None),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}, None),
    ],
)
def test_linear_scaling_is_read_in_every_spelling(keys, factor):
    scaling = model_config(header("llama", LLAMA | keys))["rope_scaling"]
    assert scaling == (factor and {"rope_type": "linear", "factor": factor})


def test_the_attn_factor_of_r1s_qwen3_is_ignored_as_in_transformers():
    keys = LLAMA | YARN | {"rope.scaling.factor": 4.0, "rope.scaling.yarn_attn_factor": 0.8782488562869419}
    assert gguf_configs(header("qwen3", keys)).model.rope.attention_factor == pytest.approx(1.13863, abs=1e-5)


def test_rope_freqs_needs_no_download():
    gguf = header("llama", LLAMA)
    tensors = gguf.tensors | {"rope_freqs.weight": GgufTensor(FILE, "F32", (64,), 0, 256)}
    assert gguf_configs(replace(gguf, tensors=tensors)).model.max_positions == 4096


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("llama", "expert_count", 8),
        ("llama", "attention.causal", False),
        ("llama", "attention.head_count_kv", 5),
        ("llama", "attention.head_count_kv", [8, 4]),
        ("llama", "attention.key_length", 127),
        ("llama", "attention.value_length", 64),
        ("llama", "block_count", 5000),
        ("llama", "context_length", None),
        ("llama", "logit_scale", 0.5),
        ("llama", "rope.dimension_count", 64),
        ("llama", "rope.scaling.type", "longrope"),
        ("qwen3", "pooling_type", 3),
        ("qwen3", "attention.sliding_window", 128),
        ("qwen3moe", "expert_used_count", 200),
        ("qwen3moe", "expert_weights_scale", 2.0),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("deepseek2", "attention.q_lora_rank", 0),
        ("deepseek2", "expert_gating_func", 3),
        ("deepseek2", "expert_gating_func", 4),
        ("deepseek2", "rope.scaling.yarn_ext_factor", 0.5),
        ("deepseek32", "attention.indexer.head_count", None),
        ("deepseek4", "attention.compress_ratios", [0]),
        ("deepseek4", "attention.compress_rope_freq_base", 1.0),
        ("deepseek4", "attention.output_group_count", 7),
        ("deepseek4", "expert_weights_norm", False),
        ("deepseek4", "swiglu_clamp_exp", [10.0, 10.0, 7.0]),
        ("deepseek4", "swiglu_clamp_shexp", [7.0] * 3),
    ],
)
def test_a_refusal_names_the_file_and_its_key(architecture, key, value):
    with pytest.raises(StartupError) as refusal:
        gguf_configs(header(architecture, KEYS[architecture] | {key: value}))
    assert str(refusal.value).startswith(f"{FILE}: {architecture}.{key} ")


@pytest.mark.parametrize("architecture", ["gemma3", "deepseek41", "glm-dsa", "mistral3", 7])
def test_another_architecture_is_refused_by_name(architecture):
    with pytest.raises(StartupError, match=rf"{FILE}: general.architecture \('?{architecture}'?\) is not supported"):
        gguf_configs(header(architecture, LLAMA))


def test_any_value_of_any_key_gives_a_config_or_a_refusal_that_names_the_file():
    values = [None, 0, 1, 3, -1, 2**40, 0.5, 1e30, float("nan"), float("inf"), True, "x", [], [1, 1], ["x"], [[0]]]
    rng = random.Random(0)
    for architecture, keys in KEYS.items():
        for _ in range(200):
            changes = {rng.choice(list(keys | V4)): rng.choice(values) for _ in range(2)}
            try:
                outcome = json.dumps(gguf_configs(header(architecture, keys | changes)).raw.values, allow_nan=False)
            except StartupError as error:
                outcome = str(error)
            assert outcome.startswith(("{", f"{FILE}: {architecture}.")), changes
