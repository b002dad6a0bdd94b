"""Whole models on the triton back end: against the reference back end, and graphs against eager steps."""

import functools
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from random_models import FEWER_EXPERTS, MISTRAL_7B, V2_LITE, V3, V4_FLASH, V32, random_model, shortened
from simulated_graphs import SimulatedGraphs
from text_generation_kernels.backend import Chunk
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.shard import kv_cache
from text_generation_server.shard.model_runner import ModelRunner
from triton_backends import DEVICE, FP8_ACTIVATIONS_BUDGET, INTERPRETED, needs_triton, triton_backend

pytestmark = needs_triton

# A GPU takes the real widths. The interpreter would take hours over them.
SMALL = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
SMALL_LATENT = SMALL | {"kv_lora_rank": 48, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
SMALL_EXPERTS = {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
SMALL_V3 = SMALL_LATENT | SMALL_EXPERTS | {"q_lora_rank": 24, "n_group": 2, "topk_group": 1}
SMALL_INDEXER = {"index_n_heads": 16, "index_head_dim": 16}
SMALL_V4 = SMALL | SMALL_EXPERTS | SMALL_INDEXER | {"head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32}
SMALL_V4 |= {"o_groups": 2, "o_lora_rank": 32, "compress_ratios": [0, 4, 36], "hc_sinkhorn_iters": 2}
# Sliding windows and top-k are cut down, so that short sequences outgrow them.
MODELS = {
    "v2-lite": V2_LITE | (SMALL_LATENT | SMALL_EXPERTS if INTERPRETED else {}),
    "v3": V3 | (SMALL_V3 if INTERPRETED else FEWER_EXPERTS),
    "v3.2": V32 | {"index_topk": 30} | (SMALL_V3 | SMALL_INDEXER if INTERPRETED else FEWER_EXPERTS),
    "v4": V4_FLASH | {"index_topk": 7, "sliding_window": 20} | (SMALL_V4 if INTERPRETED else FEWER_EXPERTS),
    "mistral": MISTRAL_7B | {"sliding_window": 20} | (SMALL | {"num_key_value_heads": 1} if INTERPRETED else {}),
}
BLOCKS = 16


def make_runner(name, backend, quantize=None):
    model = random_model(shortened(MODELS[name]), backend, quantize)
    caches = kv_cache.allocate(model, backend, BLOCKS)
    return ModelRunner(model, backend, caches), caches.tensors()


def poison(tensors):
    for tensor in tensors:
        # NaN in every float type.
        tensor.view(torch.uint8).fill_(0xFF)


def logprobs(runner, steps):
    """Runs `steps`, each of which lists the chunk lengths of the first few sequences. Block 0 is the first one's."""
    done, tables, blocks, results = [0] * 5, [[] for _ in range(5)], count(), []
    for lengths in steps:
        chunks = [Chunk(*fields) for fields in zip(done, lengths, tables, strict=False)]
        for index, chunk in enumerate(chunks):
            chunk.block_table.extend(
                next(blocks) for at in range(chunk.start, chunk.end) if at % kv_cache.BLOCK_SIZE == 0
            )
            done[index] = chunk.end
        chunks = [
            chunk._replace(sliding_window_block_table=[-block % BLOCKS for block in chunk.block_table])
            for chunk in chunks
        ]
        ids = [
            (7 * at + 31 * index) % 200 for index, chunk in enumerate(chunks) for at in range(chunk.start, chunk.end)
        ]
        results += [
            logits.tensor.float().log_softmax(-1) for logits in runner.execute(chunks, ids, range(len(ids))).logits
        ]
    return torch.cat(results).cpu()


# Prompts; decoding beside a chunk on a prefix and a new prompt; then decoding alone.
STEPS = [(34, 3), (1, 2, 18), (1, 1, 1)]
CASES = [
    ("v2-lite", None),
    ("v2-lite", "int4"),
    ("v3", "fp8"),
    ("v3.2", None),
    ("v4", None),
    ("v4", "v4"),
    ("mistral", "mxfp4"),
]


@functools.cache
def reference_logprobs(name, quantize):
    return logprobs(make_runner(name, ReferenceBackend(DEVICE, torch.float32), quantize)[0], STEPS)


def errors(name, quantize, *dtypes):
    """Each set of dtypes has kernels of its own to compile, and so a test of its own that can run beside the others."""
    expected = reference_logprobs(name, quantize)
    runner, caches = make_runner(name, triton_backend(*dtypes), quantize)
    poison(caches)
    return (logprobs(runner, STEPS) - expected).abs()


@pytest.mark.parametrize(("name", "quantize"), CASES)
def test_float32_matches_the_reference(name, quantize):
    assert errors(name, quantize, torch.float32).max() < 1e-3


@pytest.mark.parametrize(("name", "quantize"), CASES)
def test_bfloat16_is_near_the_reference(name, quantize):
    assert errors(name, quantize, torch.bfloat16).mean() < FP8_ACTIVATIONS_BUDGET


@pytest.mark.parametrize("name", [name for name, quantize in CASES if not quantize])
def test_an_fp8_cache_is_near_the_reference(name):
    assert errors(name, None, torch.bfloat16, torch.float8_e4m3fn).mean() < FP8_ACTIVATIONS_BUDGET


def runner_with_graphs(name, dtype, sizes):
    backend = triton_backend(dtype)
    backend.graphs = backend.graphs or SimulatedGraphs()
    runner, caches = make_runner(name, backend, "fp8")
    runner.capture_graphs(sizes)
    poison(caches)
    return runner, caches


# The first context is long enough to be split, and moves into a new block.
LONG_PROMPTS = (255, 2, 1, 1)
# Sparse attention is slow to interpret. These too move into a new block, and finish each kind of entry.
SPARSE_PROMPTS = (35, 31, 1, 1) if INTERPRETED else LONG_PROMPTS
PROMPTS = {"v2-lite": LONG_PROMPTS, "v3.2": SPARSE_PROMPTS, "v4": SPARSE_PROMPTS, "mistral": LONG_PROMPTS}


@pytest.mark.parametrize("name", PROMPTS)
def test_replays_equal_eager_steps_and_padding_writes_nothing(name, monkeypatch):
    # Three tokens are padded to four.
    prompts, decoding = [PROMPTS[name]], [(1,), (1, 1, 1), (1, 1, 1, 1), (1,)]
    eager, eager_caches = runner_with_graphs(name, torch.float32, [])
    expected = logprobs(eager, prompts + decoding)

    runner, caches = runner_with_graphs(name, torch.float32, [1, 4])
    forward, eager_steps = runner._forward, []
    monkeypatch.setattr(runner, "_forward", lambda *inputs: eager_steps.append(inputs) or forward(*inputs))
    # The server's steps also run on another thread than its start-up.
    with ThreadPoolExecutor(1) as thread:
        replayed = thread.submit(logprobs, runner, prompts + decoding).result()
    assert len(eager_steps) == len(prompts)
    # Padding can change how a sum is split, and nothing more.
    torch.testing.assert_close(replayed, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(caches, eager_caches, rtol=0, atol=1e-4, equal_nan=True)


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu_a_replay_gives_the_same_bits_and_no_step_waits(name):
    steps = [(40, 3), (1, 1), (1, 1)]
    eager, replayed = (runner_with_graphs(name, torch.bfloat16, sizes)[0] for sizes in ([], [2]))
    assert torch.equal(logprobs(replayed, steps), logprobs(eager, steps))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for runner in eager, replayed:
            for length in 1, 3:
                chunks = [Chunk(42, 1, [0, 1]), Chunk(5, length, [2])]
                (logits,) = runner.execute(chunks, [0] * (1 + length), [0, length]).logits
                assert logits.num_rows == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
