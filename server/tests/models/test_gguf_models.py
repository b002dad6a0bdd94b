"""A GGUF file of each architecture and form gives the results that transformers does with its dequantised weights."""

import json
import shutil

import pytest
import torch

from gguf_blocks import QUANTIZED_TYPES
from gguf_models import write_gguf
from local_ranks import logprobs_on_threads
from local_shard import LocalShard
from oracle import DraftOracle, Oracle, random_ids
from references import SHARED, needs_shared
from text_generation_server.checkpoint.gguf.config import model_config
from text_generation_server.checkpoint.gguf.model import read_gguf
from text_generation_server.shard.sampling.base import SamplerTask
from text_generation_server.shard.spec_decode import mtp
from tiny_models import V3_ROUTING

TYPES = [*QUANTIZED_TYPES, "F8_E4M3", "BF16", "F16"]
YARN = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
LITE = {"q_lora_rank": None, "topk_method": "greedy", "n_group": None, "topk_group": None, "routed_scaling_factor": 1.0}
# These are the architecture, the options of its writer, and the numbers of ranks beyond one.
VARIANTS = {
    "llama-3": ("llama", {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}, [3]),
    "llama-fused": (
        "llama",
        {"fuse": True, "quantize_all": True, "attention_bias": True, "tie_word_embeddings": True},
        [2],
    ),
    "llama-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "head_dim": 64}, []),
    "llama-with-qwen2s-biases": ("llama", {"model_type": "qwen2"}, []),
    "mistral-window": ("llama", {"model_type": "mistral", "sliding_window": 23}, []),
    "qwen2": ("qwen2", {"rope_scaling": YARN}, [3]),
    "qwen3": ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.1, "truncate": False}}, [2]),
    "qwen3moe": ("qwen3moe", {"num_experts": 3, "parts": 3}, [3]),
    "v2-lite": ("deepseek2", LITE | {"fuse": True}, [2]),
    "v2-old": ("deepseek2", {"form": "old", "norm_topk_prob": True}, [3]),
    "v3-ik": ("deepseek2", V3_ROUTING | {"form": "ik", "rope_scaling": None}, []),
    "v3": ("deepseek2", V3_ROUTING | {"n_routed_experts": 6, "quantize_all": True}, [3]),
    "v3.2": ("deepseek32", {"num_nextn_predict_layers": 1}, [2]),
    "v4": ("deepseek4", {"quantize_all": True}, [3]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_in_mixed_types_matches_transformers(tmp_path, variant):
    architecture, options, world_sizes = VARIANTS[variant]
    # Each variant starts elsewhere in the list, so that every type gets many roles.
    start = 5 * list(VARIANTS).index(variant) % len(TYPES)
    path, twin = write_gguf(tmp_path, architecture, TYPES[start:] + TYPES[:start], **options)
    # V4 needs a whole group of 128 tokens. MLA is expanded for the first chunk, and absorbed for the short last one.
    ids = random_ids(135 if architecture == "deepseek4" else 43)
    expected = pytest.approx(Oracle(twin).logprobs(ids), abs=1e-4)
    assert LocalShard(path, "cpu").logprobs(ids, chunk=40) == expected
    for world_size in world_sizes:
        assert logprobs_on_threads(world_size, path, "reference", ids, chunk=40) == expected

    # The config that `quantize` would write means the same to transformers as the original does.
    copy = shutil.copytree(twin, tmp_path / "copy")
    (copy / "config.json").write_text(json.dumps(model_config(read_gguf(path))))
    assert Oracle(copy).logprobs(ids) == expected


def test_expert_parallelism_takes_each_experts_own_scale(tmp_path):
    path, twin = write_gguf(tmp_path, "deepseek2", ["NVFP4", "F8_E4M3"], fuse=True)
    ids = random_ids(20)
    scored = logprobs_on_threads(3, path, "reference", ids, expert_parallel=True)
    assert scored == pytest.approx(Oracle(twin).logprobs(ids), abs=1e-4)


def test_drafts_come_from_the_mtp_block(tmp_path, monkeypatch):
    layers = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1, "first_k_dense_replace": 0}
    path, twin = write_gguf(tmp_path, "deepseek2", ["Q4_K", "Q8_0"], **V3_ROUTING | layers)
    monkeypatch.setattr(mtp, "_INITIAL_ACCEPTANCE_RATE", 1)
    shard = LocalShard(path, "reference", speculate=3)
    sample = shard.worker.sampler.sample
    drafted = []

    def note_drafting(logits, inputs):
        for row, sequence, _, task, _ in inputs:
            if task is SamplerTask.DRAFT:
                drafted.append((list(sequence.tokens), logits.tensor[row].clone()))
        return sample(logits, inputs)

    monkeypatch.setattr(shard.worker.sampler, "sample", note_drafting)
    shard.run([random_ids(20)], new_tokens=8, temperature=1, seed=3)
    tokens, logits = drafted[0]
    torch.testing.assert_close(logits, DraftOracle(twin).logits(tokens, []), rtol=0, atol=1e-4)


def test_an_unquantised_file_can_be_quantised_as_it_loads(tmp_path):
    path, twin = write_gguf(tmp_path, "llama", "BF16")
    ids = random_ids(20)
    shard = LocalShard(path, "reference", quantize="int8")
    assert shard.quantization == "int8"
    assert shard.logprobs(ids) == pytest.approx(LocalShard(twin, "reference", quantize="int8").logprobs(ids), abs=1e-5)


@needs_shared
@pytest.mark.parametrize("name", ["v2lite-q4_k_m", "v2lite-iq4_xs-split", "v3-q2_k", "v3-iq2_xxs"])
def test_llama_cpps_own_files_match_their_expected_results(name):
    folder = SHARED / "gguf" / name
    expected = json.loads((folder / "expected.json").read_text())
    (result,) = LocalShard(max(folder.glob("*.gguf"))).run([expected["input_ids"]], len(expected["greedy"]))
    assert [token.logprob for token in result.prompt] == pytest.approx(expected["logprobs"], abs=1e-3)
    assert [token.id for token in result.sampled] == expected["greedy"]
