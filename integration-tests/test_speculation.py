"""`--speculate` changes how many steps an answer takes, and nothing else."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import snapshot_download

from api_client import events, http_client
from oracle import random_ids
from references import SMOLLM2
from serving import scrape, serve
from tiny_models import V32, write_accurate_mtp, write_deepseek

PASSAGE = (
    "The lighthouse keeper climbed ninety-one steps each evening, trimmed the wick, polished the brass, "
    "and wrote the direction of the wind in a green ledger that nobody ever read."
)
# A random model repeats itself once it has only a few tokens to choose from.
FEW_TOKENS = {"logit_bias": {"70": 100, "71": 100, "72": 100}, "max_tokens": 70, "ignore_eos": True, "logprobs": 2}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "frequency_penalty": 0.05, "repetition_penalty": 1.1},
    {"temperature": 0.3, "seed": 1},
    {"temperature": 1, "seed": 2, "top_k": 2, "presence_penalty": 0.5},
]
# The cache holds fewer than two of the long requests, so some are preempted.
CROWDED = ("--max-batch-prefill-tokens", 23, "--max-batch-total-tokens", 256)


def choices(server, body):
    with http_client(server) as http:
        reply = http.post("/v1/completions", json={"model": "tgi", **body})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def complete(server, body):
    (choice,) = choices(server, body)
    return choice


def accepted_share(server):
    """Returns the fraction of the generated tokens that were accepted draft tokens, from a drained server's log."""
    generated, accepted = (
        sum(map(int, re.findall(rf"{field}=(\d+)", server.log))) for field in ("generated_tokens", "accepted_drafts")
    )
    return accepted / generated


def assert_same(answers, expected):
    for answer, plain in zip(answers, expected, strict=True):
        assert answer["tokens"] == plain["tokens"]
        assert answer["token_logprobs"] == pytest.approx(plain["token_logprobs"], abs=1e-3)


def test_crowded_sharded_and_chunked_answers_are_those_of_a_plain_server(tmp_path):
    model = write_deepseek(tmp_path)
    prompts = [random_ids(70), random_ids(1, seed=1), random_ids(70) + random_ids(9, seed=2)]
    bodies = [{"prompt": prompt, **FEW_TOKENS, **sampling} for prompt in prompts for sampling in SAMPLINGS]
    with serve(model, "--dtype", "float32") as server:
        expected = [complete(server, body)["logprobs"] for body in bodies]
        server.drain()
        assert accepted_share(server) == 0
    flags = ("--dtype", "float32", "--speculate", 4, "--num-shard", 2, *CROWDED)
    with serve(model, *flags) as server, ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda body: complete(server, body)["logprobs"], bodies))
        server.drain()
        assert accepted_share(server) > 0.1
        assert "Drafting by n-gram look-up" in server.log
    assert_same(answers, expected)


@pytest.mark.parametrize(("settings", "shards"), [({}, 1), (V32, 2)], ids=["v3", "v3.2 on two shards"])
def test_an_mtp_layer_saves_steps_and_changes_no_answer(tmp_path, settings, shards):
    model = write_accurate_mtp(tmp_path, **settings)
    # The second prompt reuses the first one's cached blocks. Their last MTP row was made from a different next token.
    prompts = [random_ids(70), random_ids(64) + random_ids(9, seed=2), random_ids(1, seed=1)]
    common = {"max_tokens": 60, "ignore_eos": True, "logprobs": 2}
    samplings = [{"temperature": 1, "seed": 4}, {"temperature": 0}]
    # A request's prompts are queued together, so they crowd the cache however requests arrive.
    bodies = [{"prompt": prompts, "n": 2, **common, **sampling} for sampling in samplings]

    def answers(server):
        return [choice["logprobs"] for body in bodies for choice in choices(server, body)]

    with serve(model, "--dtype", "float32") as server:
        expected = answers(server)
    flags = ("--dtype", "float32", "--speculate", 3, "--num-shard", shards, *CROWDED)
    with serve(model, *flags) as server:
        assert "Drafting with the checkpoint's MTP layer" in server.wait_for_log("Drafting ")
        # This text does not repeat itself, so n-gram look-up would find nothing.
        complete(server, {"prompt": prompts[0], **common, **samplings[0]})
        assert scrape(server)["tgi_request_skipped_tokens_sum"] > common["max_tokens"] / 3
        assert_same(answers(server), expected)
        assert scrape(server)["benthic_preemptions_total"] > 0


def test_smollm2_gives_the_same_bits_and_stops_in_the_same_places():
    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    prompt = f"{PASSAGE}\n{PASSAGE}\nThe lighthouse"
    endings = [
        {"temperature": 0},
        {"temperature": 0.8, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.1},
        {"temperature": 0, "stop": [" the wi"]},
        {"temperature": 0, "stop_token_ids": [28]},  # A comma.
        {"temperature": 0, "max_tokens": 5},
    ]

    def answers(server):
        whole = [complete(server, {"prompt": prompt, "max_tokens": 30, "logprobs": 3, **body}) for body in endings]
        body = {"inputs": prompt, "parameters": {"max_new_tokens": 20, "details": True}}
        with http_client(server).stream("POST", "/generate_stream", json=body) as reply:
            return whole, list(events(reply))

    with serve(folder, "--quantize", "fp8") as server:
        expected = answers(server)
    assert [choice["finish_reason"] for choice in expected[0][2:]] == ["stop", "stop", "length"]
    with serve(folder, "--quantize", "fp8", env={"SPECULATE": 7}) as server:
        assert answers(server) == expected
        assert http_client(server).get("/info").json()["speculate"] == 7
        server.drain()
        assert accepted_share(server) > 0.5
