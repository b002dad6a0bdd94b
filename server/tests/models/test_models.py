"""Each architecture, under each of its config's options, computes the same log-probabilities as transformers."""

import json
import shutil

import pytest
import torch

from local_shard import LocalShard
from oracle import Oracle, random_ids, write_fp8_twins
from references import SHARED, needs_shared
from text_generation_kernels.backend import Backend
from text_generation_server.layers import mla
from text_generation_server.layers.kv_cache_spec import KVCacheSpec
from tiny_models import (
    DEEPSEEK,
    QWEN3_MOE,
    V3_ROUTING,
    V32,
    edit_config,
    read_tensors,
    write_deepseek,
    write_deepseek_v4,
    write_deepseek_v32,
    write_llama,
    write_tensors,
)

YARN = DEEPSEEK["rope_scaling"]
ORIGINAL_CONTEXT = {"original_max_position_embeddings": 64}
DEEPSEEK_V2_VARIANTS = {
    "v2": {},
    "v2-lite": {"q_lora_rank": None, "topk_method": "greedy", "routed_scaling_factor": 1.0},
    "v2-normalised": {"norm_topk_prob": True},
    "v2-no-yarn": {"rope_scaling": None, "first_k_dense_replace": 0},
    "v2-all-dense": {"first_k_dense_replace": 3},
    "v2-biases": {"attention_bias": True, "tie_word_embeddings": True},
    "v2-odd-head-dims": {"qk_nope_head_dim": 24, "qk_rope_head_dim": 6, "v_head_dim": 20, "kv_lora_rank": 50},
    "v3": V3_ROUTING | {"num_nextn_predict_layers": 1},
    "v3-halves": V3_ROUTING | {"rope_interleave": False, "norm_topk_prob": False},
    "v3.2": V32 | {"num_nextn_predict_layers": 1},
    "v3.2-within-its-topk": V32 | {"index_topk": 152, "index_head_dim": 64},
    "kimi-k2": V3_ROUTING
    | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1, "rope_scaling": YARN | {"beta_fast": 1, "beta_slow": 1}},
}
DEEPSEEK_V4_VARIANTS = {
    "v4": {},
    "v4-no-yarn-long-window": {"rope_scaling": None, "sliding_window": 200, "index_topk": 50, "num_hash_layers": 4},
    "v4-small": {"hc_mult": 2, "hc_sinkhorn_iters": 1, "o_groups": 1, "sliding_window": 2, "scoring_func": "sigmoid"},
    "v4-norm-topk-off": {"norm_topk_prob": False},
    "v4-sliding-window-only": {"compress_ratios": [0] * 5, "num_hash_layers": 0},
}
LLAMA_VARIANTS = {
    "gqa": {},
    "mha-tied": {"num_attention_heads": 4, "num_key_value_heads": 4, "tie_word_embeddings": True},
    "mqa-biases": {"num_attention_heads": 8, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral-window": {"model_type": "mistral", "sliding_window": 37},
    "qwen2": {"model_type": "qwen2", "sliding_window": 37, "use_sliding_window": False, "max_window_layers": 0},
    "qwen2-window": {"model_type": "qwen2", "sliding_window": 37, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-layer-types": {
        "model_type": "qwen3",
        "attention_bias": True,
        "sliding_window": 37,
        "use_sliding_window": True,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3-moe": QWEN3_MOE,
    "qwen3-moe-mixed": QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3-moe-window": QWEN3_MOE | {"sliding_window": 37, "use_sliding_window": True, "max_window_layers": 2},
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}},
    "yarn": {"rope_scaling": ORIGINAL_CONTEXT | {"rope_type": "yarn", "factor": 32.0}},
    "yarn-beyond-max-position-embeddings": {
        "max_position_embeddings": 64,
        "rope_scaling": ORIGINAL_CONTEXT | {"rope_type": "yarn", "factor": 4.0},
    },
    "yarn-untruncated": {
        "rope_parameters": ORIGINAL_CONTEXT
        | {"rope_type": "yarn", "factor": 32.0, "truncate": False, "attention_factor": 0.8, "rope_theta": 700.0}
    },
    "llama3": {
        "rope_scaling": ORIGINAL_CONTEXT
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "longrope": {
        "rope_scaling": {
            "rope_type": "longrope",
            "original_max_position_embeddings": 256,
            "short_factor": [1 + index / 10 for index in range(20)],
            "long_factor": [9.0] * 20,
        }
    },
}
CASES = {f"deepseek-{name}": (write_deepseek, settings) for name, settings in DEEPSEEK_V2_VARIANTS.items()}
CASES |= {f"deepseek-{name}": (write_deepseek_v4, settings) for name, settings in DEEPSEEK_V4_VARIANTS.items()}
CASES |= {f"llama-{name}": (write_llama, settings) for name, settings in LLAMA_VARIANTS.items()}
PROMPT = random_ids(150)
both_backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def exact(logprobs):
    return pytest.approx(logprobs, abs=1e-4)


def mean_difference(ours, theirs):
    return (torch.tensor(ours) - torch.tensor(theirs)).abs().mean().item()


@pytest.mark.parametrize(("write", "settings"), CASES.values(), ids=CASES)
def test_matches_transformers(tmp_path, write, settings):
    oracle = Oracle(write(tmp_path, **settings))
    logprobs, greedy = oracle.logprobs(PROMPT), oracle.greedy(PROMPT, 4)
    for backend in ("cpu", "reference"):
        # These chunk sizes exercise the expanded and absorbed forms of MLA, both alone and together in one step.
        for result in LocalShard(tmp_path, backend).run([PROMPT] * 3, new_tokens=4, chunks=[150, 64, 7]):
            assert [token.logprob for token in result.prompt] == exact(logprobs), backend
            assert [token.id for token in result.sampled] == greedy, backend


@both_backends
def test_one_token_at_a_time(tmp_path, backend):
    folder = write_deepseek(tmp_path)
    assert LocalShard(folder, backend).logprobs(PROMPT[:70], chunk=1) == exact(Oracle(folder).logprobs(PROMPT[:70]))


def test_a_context_too_long_to_expand_is_absorbed(tmp_path, monkeypatch):
    folder = write_deepseek(tmp_path)
    monkeypatch.setattr(Backend, "max_expanded_kv_elements", 0)
    monkeypatch.delattr(mla.MLAAttention, "_attend_expanded")
    assert LocalShard(folder).logprobs(PROMPT) == exact(Oracle(folder).logprobs(PROMPT))


def test_the_cache_holds_only_the_latent(tmp_path):
    assert LocalShard(write_deepseek(tmp_path)).model.kv_cache_specs == [[KVCacheSpec(1, 160 + 64)]] * 3


@pytest.mark.parametrize("original", [True, False], ids=["original format", "its own format"])
@pytest.mark.parametrize("case", ["deepseek-v3", "deepseek-v3.2", "deepseek-v4", "llama-qwen3-moe"])
def test_a_checkpoint_that_transformers_saved(tmp_path, case, original):
    write, settings = CASES[case]
    oracle = Oracle(write(tmp_path / "ours", **settings))
    oracle.model.save_pretrained(tmp_path / "theirs", save_original_format=original)
    # transformers saves these two keys only because our config had them.
    edit_config(tmp_path / "theirs", topk_method=None, scoring_func=None)
    assert LocalShard(tmp_path / "theirs").logprobs(PROMPT) == exact(oracle.logprobs(PROMPT))


def test_moe_layers_can_alternate_and_lack_shared_experts(tmp_path):
    """transformers supports neither, so its twin runs a dense layer as one expert, with a shared expert of zeros."""
    one_expert = {"n_routed_experts": 1, "num_experts_per_tok": 1, "topk_method": "greedy", "n_group": 1}
    settings = one_expert | {"topk_group": 1, "routed_scaling_factor": 1.0, "intermediate_size": 72}
    ours = write_deepseek(tmp_path / "ours", **settings, moe_layer_freq=2, n_shared_experts=None)
    twin = write_deepseek(tmp_path / "twin", **settings)
    tensors = {name: torch.zeros_like(tensor) for name, tensor in read_tensors(twin).items()}
    tensors |= {name.replace("1.mlp.", "1.mlp.experts.0."): tensor for name, tensor in read_tensors(ours).items()}
    write_tensors(twin, tensors)
    assert LocalShard(ours).logprobs(PROMPT) == exact(Oracle(twin).logprobs(PROMPT))


@both_backends
@pytest.mark.parametrize("block", [(128, 128), (48, 40)], ids=str)
def test_fp8_checkpoints_compute_what_their_weights_do(tmp_path, backend, block):
    source = write_deepseek(tmp_path / "source")
    stored, dequantized = write_fp8_twins(source, tmp_path / "fp8", tmp_path / "f32", block, keep=["experts.3.up_proj"])
    # Asking for the checkpoint's own format changes nothing, so the unquantised layer stays unquantised.
    shard = LocalShard(stored, backend, quantize="fp8")
    assert shard.logprobs(PROMPT, chunk=40) == exact(Oracle(dequantized).logprobs(PROMPT))
    assert shard.quantization == "fp8"


@both_backends
@pytest.mark.parametrize("write", [write_deepseek_v32, write_deepseek_v4])
def test_quantizing_v32_and_v4_skips_the_same_layers_as_deepseek(tmp_path, backend, write):
    source = write(tmp_path / "source")
    _, dequantized = write_fp8_twins(source, tmp_path / "fp8", tmp_path / "f32")
    assert LocalShard(source, backend, quantize="fp8").logprobs(PROMPT) == exact(Oracle(dequantized).logprobs(PROMPT))


@both_backends
@pytest.mark.parametrize("write", [write_deepseek, write_llama])
def test_quantizing_while_loading_gives_the_fp8_checkpoint(tmp_path, backend, write):
    source = write(tmp_path / "source", tie_word_embeddings=write is write_llama)
    _, dequantized = write_fp8_twins(source, tmp_path / "fp8", tmp_path / "f32")
    expected = Oracle(dequantized).logprobs(PROMPT)
    assert LocalShard(source, backend, quantize="fp8").logprobs(PROMPT) == exact(expected)
    for dtype in (torch.bfloat16, torch.float16):
        assert mean_difference(LocalShard(source, backend, dtype, "fp8").logprobs(PROMPT, chunk=40), expected) < 0.15


@pytest.mark.parametrize("write", [write_deepseek, write_deepseek_v32, write_deepseek_v4])
def test_a_low_precision_result_does_not_depend_on_the_batch(tmp_path, write):
    shard = LocalShard(write(tmp_path), dtype=torch.bfloat16, quantize="fp8")
    (alone,) = shard.run([PROMPT], new_tokens=8, temperature=1, seed=3)
    prompts = [random_ids(1, 1), random_ids(300, 2), PROMPT, *(random_ids(9, seed) for seed in range(3, 20))]
    batched = shard.run(prompts, new_tokens=8, temperature=1, seed=3)[2]
    assert (batched.prompt, batched.sampled) == (alone.prompt, alone.sampled)


@needs_shared
@both_backends
@pytest.mark.parametrize(
    ("folder", "file", "settings"),
    [
        ("reference/tiny-deepseek-v2", "expected.json", {}),
        ("reference/tiny-deepseek-v2", "expected-norm-topk.json", {"norm_topk_prob": True}),
        ("checkpoints/bf16", "expected.json", {}),
        ("checkpoints/fp8-block", "expected.json", {}),
    ],
)
def test_matches_the_reference_checkpoints(tmp_path, backend, folder, file, settings):
    shutil.copytree(SHARED / folder, tmp_path / "model", copy_function=shutil.copyfile)
    edit_config(tmp_path / "model", **settings)
    expected = json.loads((SHARED / folder / file).read_text())
    ids, greedy = expected["input_ids"], expected.get("greedy", [])
    for result in LocalShard(tmp_path / "model", backend).run([ids] * 2, len(greedy), chunks=[len(ids), 7]):
        assert [token.logprob for token in result.prompt] == pytest.approx(expected["logprobs"], abs=1e-3)
        assert [token.id for token in result.sampled] == greedy
    rounded = LocalShard(tmp_path / "model", backend, torch.bfloat16)
    assert mean_difference(rounded.logprobs(ids), expected["logprobs"]) < 0.15


@needs_shared
@both_backends
@pytest.mark.parametrize("name", ["tiny-deepseek-v32", "tiny-deepseek-v4"])
def test_matches_the_v32_and_v4_reference_checkpoints(backend, name):
    folder = SHARED / "reference" / name
    expected = json.loads((folder / "expected.json").read_text())
    ids, logprobs, greedy = expected["input_ids"], expected["logprobs"], expected["greedy"]
    for result in LocalShard(folder, backend).run([ids] * 2, len(greedy), chunks=[len(ids), 7]):
        assert [token.logprob for token in result.prompt] == pytest.approx(logprobs, abs=1e-3)
        assert [token.id for token in result.sampled] == greedy
    # Rounding changes the top-k of an indexer with random weights, so the bound is transformers' own error in bfloat16.
    theirs = mean_difference(Oracle(folder, torch.bfloat16).logprobs(ids), logprobs)
    ours = mean_difference(LocalShard(folder, backend, torch.bfloat16).logprobs(ids), logprobs)
    print(f"mean |Δ logprob| in bfloat16: {ours:.3f}, and {theirs:.3f} in transformers")
    assert ours < 1.5 * theirs
