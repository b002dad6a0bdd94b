"""Served log-probabilities match transformers', under chunked prefill, sharding, prefix caching and preemption."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from api_client import http_client, openai_client
from oracle import Oracle, random_ids, write_fp8_twins
from references import SHARED, SMOLLM2, needs_shared
from serving import scrape, serve
from stored_formats import write_published_v4_twins
from tiny_models import V3_ROUTING, edit_config, write_deepseek, write_deepseek_v4, write_deepseek_v32, write_llama

EXACT = ("--dtype", "float32")
WHOLE_ON_ONE_SHARD = ("--num-shard", "1")
CHUNKED_ON_TWO_SHARDS = ("--num-shard", "2", "--max-batch-prefill-tokens", "23")
# This KV cache has twelve blocks. Requests for one 300-token prompt share nine, so two cannot both pass 320 tokens.
CROWDED = ("--max-batch-total-tokens", "384")


class Case(NamedTuple):
    """A prompt's token ids, the oracle's greedy answer, and the log-probabilities of the prompt and then the answer."""

    ids: list
    logprobs: list
    greedy: list


def score(client, ids):
    """Returns the served log-probability of each prompt token but the first."""
    reply = client.completions.create(model="tgi", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    return reply.choices[0].logprobs.token_logprobs[1:]


def generate(client, ids, count):
    """Returns the greedy answer's log-probabilities, which identify its tokens, and the number of cached tokens."""
    reply = client.completions.create(
        model="tgi", prompt=ids, max_tokens=count, temperature=0, logprobs=0, extra_body={"ignore_eos": True}
    )
    return reply.choices[0].logprobs.token_logprobs, reply.usage.prompt_tokens_details.cached_tokens


def assert_exact(server, cases):
    """Checks the first case alone, then again from the prefix cache, and then all the cases concurrently."""
    client = openai_client(server)

    def check(case):
        prompt = len(case.ids) - 1
        answer, cached = generate(client, case.ids, len(case.greedy))
        assert answer == pytest.approx(case.logprobs[prompt:], abs=1e-3)
        assert score(client, case.ids) == pytest.approx(case.logprobs[:prompt], abs=1e-3)
        return cached

    assert check(cases[0]) == 0
    assert check(cases[0]) > 0
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, cases * 3))


def assert_exact_after_preemption(server, case):
    """Forces a preemption on a `CROWDED` server. The prompts go in one request, so that they run together."""
    before = scrape(server)["benthic_preemptions_total"]
    reply = openai_client(server).completions.create(
        model="tgi", prompt=[case.ids] * 4, max_tokens=24, temperature=0, logprobs=0, extra_body={"ignore_eos": True}
    )
    for choice in reply.choices:
        assert choice.logprobs.token_logprobs == pytest.approx(case.logprobs[-24:], abs=1e-3)
    assert scrape(server)["benthic_preemptions_total"] > before


def case_of(oracle, ids, count=12):
    answer = oracle.greedy(ids, count)
    return Case(ids, oracle.logprobs(ids + answer), answer)


def cases_from(folder):
    oracle = Oracle(folder)
    # The last prompt shares a prefix with the first.
    prompts = [random_ids(100), random_ids(1, seed=1), random_ids(33, seed=2), random_ids(70) + random_ids(50, seed=3)]
    return [case_of(oracle, ids) for ids in prompts]


@pytest.mark.parametrize(
    "flags",
    [
        WHOLE_ON_ONE_SHARD,
        CHUNKED_ON_TWO_SHARDS,
        # The KV cache holds one long request, so the others are preempted and cached prefixes are evicted.
        ("--backend", "reference", "--max-batch-total-tokens", "160", "--max-batch-prefill-tokens", "64"),
    ],
    ids=["whole", "chunked on two shards", "reference with a tiny cache"],
)
def test_deepseek_v2(tmp_path, flags):
    with serve(write_deepseek(tmp_path), *EXACT, *flags) as server:
        assert_exact(server, cases_from(tmp_path))


@pytest.mark.parametrize(
    ("model", "flags"),
    [("v3.2", CHUNKED_ON_TWO_SHARDS), ("v4", CHUNKED_ON_TWO_SHARDS), ("v4", (*WHOLE_ON_ONE_SHARD, "--speculate", "3"))],
    ids=["v3.2 chunked on two shards", "v4 chunked on two shards", "v4 whole, with drafts"],
)
def test_sparse_models(tmp_path, model, flags):
    if model == "v4":
        stored, dequantized = write_published_v4_twins(write_deepseek_v4(tmp_path / "source"), tmp_path)
    else:
        stored, dequantized = write_fp8_twins(write_deepseek_v32(tmp_path / "source"), tmp_path / "a", tmp_path / "b")
    oracle = Oracle(dequantized)
    long = case_of(oracle, random_ids(300), 24)
    # These diverge from the long prompt at its start, and inside V4's first and second compressed 128-token windows.
    forks = [case_of(oracle, long.ids[:shared] + random_ids(45, seed=shared), 4) for shared in (0, 100, 230)]
    with serve(stored, *EXACT, *CROWDED, *flags) as server:
        assert_exact(server, [long, *forks])
        assert_exact_after_preemption(server, long)


def test_a_stored_fp8_v3_on_three_shards(tmp_path):
    source = write_deepseek(tmp_path / "source", **V3_ROUTING, attention_bias=True)
    stored, dequantized = write_fp8_twins(source, tmp_path / "fp8", tmp_path / "f32")
    with serve(stored, *EXACT, "--num-shard", "3") as server:
        assert_exact(server, cases_from(dequantized))
        info = http_client(server).get("/info").json()
    assert (info["backend"], info["dtype"], info["quantize"], info["num_shard"]) == ("cpu", "float32", "fp8", 3)


def test_llama_quantized_while_loading_on_more_shards_than_key_heads(tmp_path):
    source = write_llama(tmp_path / "source", tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    _, dequantized = write_fp8_twins(source, tmp_path / "fp8", tmp_path / "f32")
    with serve(source, *EXACT, "--quantize", "fp8", "--num-shard", "3") as server:
        assert_exact(server, cases_from(dequantized))


@needs_shared
@pytest.mark.parametrize("flags", [WHOLE_ON_ONE_SHARD, CHUNKED_ON_TWO_SHARDS], ids=["whole", "chunked on two shards"])
@pytest.mark.parametrize(
    ("folder", "file", "settings"),
    [
        ("reference/tiny-deepseek-v2", "expected.json", {}),
        ("reference/tiny-deepseek-v2", "expected-norm-topk.json", {"norm_topk_prob": True}),
        ("checkpoints/fp8-block", "expected.json", {}),
    ],
    ids=["v2", "v2 normalised", "fp8"],
)
def test_the_reference_checkpoints(tmp_path, flags, folder, file, settings):
    model = shutil.copytree(SHARED / folder, tmp_path / "model", copy_function=shutil.copyfile)
    edit_config(model, **settings)
    expected = json.loads((SHARED / folder / file).read_text())
    with serve(model, *EXACT, *flags) as server:
        logprobs = score(openai_client(server), expected["input_ids"])
        assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)
        if "greedy" in expected:
            parameters = {"max_new_tokens": len(expected["greedy"]), "details": True}
            reply = http_client(server).post("/generate", json={"inputs": expected["text"], "parameters": parameters})
            assert [token["id"] for token in reply.json()["details"]["tokens"]] == expected["greedy"]


@needs_shared
@pytest.mark.parametrize("flags", [WHOLE_ON_ONE_SHARD, CHUNKED_ON_TWO_SHARDS], ids=["whole", "chunked on two shards"])
@pytest.mark.parametrize("name", ["tiny-deepseek-v32", "tiny-deepseek-v4"])
def test_the_sparse_reference_checkpoints(name, flags):
    folder = SHARED / "reference" / name
    expected = json.loads((folder / "expected.json").read_text())
    ids, greedy = expected["input_ids"], expected["greedy"]
    # The file has no log-probabilities for the answer.
    case = Case(ids, expected["logprobs"] + Oracle(folder).logprobs(ids + greedy)[-len(greedy) :], greedy)
    with serve(folder, *EXACT, *CROWDED, *flags) as server:
        assert_exact(server, [case])
        assert_exact_after_preemption(server, case)
        parameters = {"max_new_tokens": len(greedy), "details": True}
        reply = http_client(server).post("/generate", json={"inputs": expected["text"], "parameters": parameters})
        assert [token["id"] for token in reply.json()["details"]["tokens"]] == greedy


def budget_passages(folder):
    """Returns the text that the precision budget is measured on: 384 tokens each of four topics of Python's help."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    names = ("execmodel", "objects", "exceptions", "naming")
    return [tokenizer.encode(" ".join(topics[name].split())).ids[:384] for name in names]


def test_smollm2_is_exact_in_float32_and_within_the_budget_in_fp8():
    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
    passages, oracle = budget_passages(folder), Oracle(folder)
    expected = torch.tensor([oracle.logprobs(ids) for ids in passages])

    def errors(*flags):
        with serve(folder, *flags) as server:
            return torch.tensor([score(openai_client(server), ids) for ids in passages]) - expected

    assert errors(*EXACT).abs().max() < 1e-3
    rounded = errors("--quantize", "fp8")
    difference, perplexity = rounded.abs().mean().item(), (-rounded.mean()).exp().item()
    print(f"fp8: mean |Δ logprob| {difference:.3f}, perplexity ×{perplexity:.3f}")
    assert difference < 0.15
    assert perplexity < 1.03
