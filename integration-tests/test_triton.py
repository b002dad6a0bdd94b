"""The triton back end behind the real launcher: on a GPU, or on the CPU under TRITON_INTERPRET=1."""

import json
from itertools import cycle

import pytest
import torch

from api_client import http_client, openai_client
from oracle import Oracle, random_ids
from references import SHARED, needs_shared
from serving import refusal, serve
from stored_formats import FORMATS, write_twins
from tiny_models import write_deepseek, write_deepseek_v4, write_llama
from triton_backends import INTERPRETED, needs_triton

EXACT = ("--backend", "triton", "--dtype", "float32")
# Triton's interpreter takes seconds for one step, even with models this small.
SMALL = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 2}
SMALL_DEEPSEEK = SMALL | {
    "num_key_value_heads": 2,
    "kv_lora_rank": 64,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 2,
}


def logprobs(server, ids, new_tokens):
    """Returns the served log-probabilities of the prompt and of its greedy answer."""
    reply = openai_client(server).completions.create(
        model="tgi",
        prompt=ids,
        echo=True,
        logprobs=0,
        max_tokens=new_tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
    )
    return reply.choices[0].logprobs.token_logprobs[1:]


def assert_serves(folder, twin, *flags):
    """Serves `folder`, and compares its log-probabilities with transformers' on `twin`, its dequantised copy."""
    oracle, ids = Oracle(twin), random_ids(12)
    expected = oracle.logprobs(ids + oracle.greedy(ids, 2))
    with serve(folder, *EXACT, *flags) as server:
        assert logprobs(server, ids, 2) == pytest.approx(expected, abs=1e-3)
        assert http_client(server).get("/info").json()["backend"] == "triton"


class TestServing:
    pytestmark = needs_triton

    def test_a_checkpoint_that_mixes_every_layout(self, tmp_path):
        names = ["fp8 blocks", "ct int4 act-order", "modelopt nvfp4", "bf16", "exl2", "v4 mxfp4", "fbgemm"]
        turns, source = (
            cycle(FORMATS[name].write for name in names),
            write_deepseek(tmp_path / "source", **SMALL_DEEPSEEK),
        )
        twins = write_twins(source, tmp_path, FORMATS["fp8 blocks"].config, lambda _: next(turns))
        assert_serves(*twins, "--num-shard", "1")

    def test_v4_in_its_published_encodings(self, tmp_path):
        def writer_for(layer):
            if ".experts." in layer:
                return FORMATS["v4 mxfp4"].write
            is_fp8 = layer.endswith(("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3"))
            return FORMATS["v4 fp8"].write if is_fp8 else None

        # The second group of `wo_a` starts inside a block of scales, and ends in the next.
        sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "o_groups": 2, "o_lora_rank": 96}
        source = write_deepseek_v4(tmp_path / "source", **sizes, index_topk=2, sliding_window=5)
        assert_serves(*write_twins(source, tmp_path, FORMATS["v4 fp8"].config, writer_for), "--num-shard", "1")

    @pytest.mark.skipif(not INTERPRETED and torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_llama_on_two_shards(self, tmp_path):
        folder = write_llama(tmp_path, **SMALL, num_key_value_heads=1, attention_bias=True, mlp_bias=True)
        assert_serves(folder, folder, "--num-shard", "2")

    @needs_shared
    @pytest.mark.parametrize(
        ("name", "tokens"),
        [
            ("reference/tiny-deepseek-v2", 40),
            # This prompt is longer than the indexer's top-k of 48.
            ("reference/tiny-deepseek-v32", 60),
            # This prompt is longer than the 128 tokens of one compressed entry.
            ("reference/tiny-deepseek-v4", 132),
            ("checkpoints/fp8-block", 40),
            ("checkpoints/ct-nvfp4", 40),
            ("checkpoints/exl2", 40),
        ],
    )
    def test_the_reference_checkpoints(self, name, tokens):
        expected = json.loads((SHARED / name / "expected.json").read_text())
        # The model is causal, so a prefix of the text will do.
        ids = expected["input_ids"][: tokens if INTERPRETED else None]
        with serve(SHARED / name, *EXACT, "--num-shard", "1") as server:
            assert logprobs(server, ids, 0) == pytest.approx(expected["logprobs"][: len(ids) - 1], abs=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_it_is_refused_by_name(tmp_path):
    assert "--backend triton" in refusal(write_llama(tmp_path), "--backend", "triton", env={"TRITON_INTERPRET": None})


def test_an_old_triton_is_named_before_the_weights_are_loaded(tmp_path):
    (tmp_path / "triton.py").write_text('__version__ = "3.5.1"')
    log = refusal(write_llama(tmp_path / "model"), "--backend", "triton", env={"PYTHONPATH": tmp_path})
    assert "Triton 3.5.1 is installed, but the kernels need 3.6.0 or newer" in log
    assert "Loaded the weights" not in log
    assert "Traceback" not in log
