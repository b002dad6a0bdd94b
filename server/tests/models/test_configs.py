"""The typed configs, which the launcher parses before it downloads any weights."""

import subprocess
import sys

import pytest

from random_models import MISTRAL_7B, V2_LITE, V3, V4_FLASH, V32
from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.configs import MLPConfig, MoEConfig
from text_generation_server.models.registry import parse_model_config
from text_generation_server.system.errors import StartupError


def parse(values):
    return parse_model_config(Config(values))


def test_the_registry_imports_no_torch():
    script = "import sys, text_generation_server.models.registry; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("values", [MISTRAL_7B, V2_LITE, V3, V32, V4_FLASH], ids=lambda values: values["model_type"])
def test_every_architecture_has_the_common_fields(values):
    config = parse(values)
    assert config.model_type == values["model_type"]
    assert config.vocab_size == values["vocab_size"]
    assert config.hidden_size == values["hidden_size"]
    assert config.num_heads == values["num_attention_heads"]
    assert not config.tie_word_embeddings


def test_deepseek_v3_has_dense_layers_and_then_moe_layers():
    assert [type(mlp) for mlp in parse(V3).mlps] == [MLPConfig] * 3 + [MoEConfig] * 58


@pytest.mark.parametrize(
    ("values", "unused"),
    [
        (MISTRAL_7B, ["use_sliding_window", "max_window_layers", "num_experts", "decoder_sparse_step"]),
        (MISTRAL_7B | {"model_type": "qwen2"}, ["sliding_window", "layer_types"]),
        (V2_LITE, ["n_group", "topk_group", "index_topk"]),
        (V2_LITE | {"norm_topk_prob": True}, ["routed_scaling_factor"]),
        (V3 | {"first_k_dense_replace": 0}, ["intermediate_size", "mlp_bias"]),
        (V3 | {"first_k_dense_replace": 61}, ["moe_layer_freq", "topk_method", "moe_intermediate_size"]),
        (V4_FLASH | {"compress_ratios": [128] * 43}, ["index_topk", "norm_topk_prob"]),
    ],
)
def test_a_bad_value_is_ignored_in_a_key_that_no_layer_reads(values, unused):
    assert parse(values | dict.fromkeys(unused, "bad")) == parse(values)


def test_a_key_that_only_the_mtp_layer_reads_is_checked_with_that_layer():
    config = parse(V3 | {"first_k_dense_replace": 61, "num_nextn_predict_layers": 1, "topk_method": "bad"})
    with pytest.raises(StartupError, match=r"topk_method \('bad'\) is not supported"):
        config.parse_mtp_mlp()


ORIGINAL = {"original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize("values", [MISTRAL_7B, V3, V4_FLASH], ids=lambda values: values["model_type"])
@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("rope", "max_positions"),
    [
        (ORIGINAL | {"rope_type": "yarn", "factor": 4.0}, 131_072),
        (ORIGINAL | {"type": "yarn", "factor": 1.1}, 40_960),
        (ORIGINAL | {"type": "yarn", "factor": 1e9}, 1 << 24),
        (ORIGINAL | {"type": "yarn"}, 40_960),
        ({"type": "yarn", "factor": 2}, 81_920),
        (ORIGINAL | {"type": "linear", "factor": 4}, 131_072),
        ({"type": "linear", "factor": 4}, 40_960),
        ({"type": "dynamic", "factor": 4}, 40_960),
        (ORIGINAL | LLAMA3 | {"factor": 32}, 40_960),
    ],
)
def test_the_context_that_each_rope_scaling_allows(values, section, rope, max_positions):
    config = parse(values | {"max_position_embeddings": 40_960, "rope_scaling": None, section: rope})
    assert config.max_positions == max_positions
