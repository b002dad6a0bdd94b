"""The soak test: many concurrent clients for minutes, on a KV cache that holds only a few of their requests."""

import contextlib
import http.client
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from serving import TIMEOUT, scrape, serve, wait_for
from tiny_models import write_deepseek

pytestmark = pytest.mark.soak

REQUESTS, CLIENTS, ROUNDS = 10_000, 128, 5
CACHE_TOKENS, BLOCK_SIZE = 2048, 32
# A leak of a kilobyte for each request would exceed this.
MOST_GROWTH = 5 << 20


class Request(NamedTuple):
    """A request's route and body, and whether the server should accept it."""

    route: str
    body: bytes
    is_valid: bool = True


def valid_request(generator):
    """Returns a random request. Prompts are alike enough for prefix cache hits, and differ enough for evictions."""
    prompt = f"Topic {generator.randrange(12)}. " * generator.choice([0, 4, 9]) + "".join(
        generator.choices("abc dé", k=generator.randint(1, 40))
    )
    # A few answers outgrow the room that they were admitted into, and cause preemptions.
    [length] = generator.choices([1, 4, 10, 150], weights=[4, 4, 4, 1])
    seed, streams = generator.randrange(1000), generator.random() < 0.5
    if generator.random() < 0.4:
        extras = [{}, {"do_sample": True, "seed": seed, "top_k": 20}, {"repetition_penalty": 1.3}, {"truncate": 9}]
        extras += [{"stop": ["e", "A"]}, {"grammar": {"type": "regex", "value": "[a-f]{2,9}"}}]
        body = {"inputs": prompt, "parameters": {"max_new_tokens": length, **generator.choice(extras)}}
        return Request("/generate_stream" if streams else "/generate", json.dumps(body).encode())
    extras = [{}, {"temperature": 1, "seed": seed, "top_p": 0.9}, {"temperature": 1, "seed": seed, "n": 2}]
    body = {
        "max_tokens": length,
        "temperature": 0,
        "stream": streams,
        **generator.choice([*extras, {"presence_penalty": 1}]),
    }
    if generator.random() < 0.5:
        return Request(
            "/v1/chat/completions", json.dumps(body | {"messages": [{"role": "user", "content": prompt}]}).encode()
        )
    scoring = generator.choice([{}, {"echo": True, "logprobs": 2}])
    return Request("/v1/completions", json.dumps(body | {"prompt": prompt} | scoring).encode())


BAD_REQUESTS = [
    Request(route, json.dumps(body).encode(), is_valid=False)
    for route, body in [
        ("/generate", {"inputs": ""}),
        ("/generate", {"inputs": "x" * 2 * CACHE_TOKENS}),
        ("/generate_stream", {"inputs": "x", "parameters": {"top_p": 7}}),
        ("/generate", {"inputs": "x", "parameters": {"grammar": {"type": "regex", "value": "("}}}),
        ("/v1/completions", {"prompt": [10**6]}),
        ("/v1/completions", {"prompt": "x", "logit_bias": {"301": 1}}),
        ("/v1/chat/completions", {"messages": "hello"}),
    ]
] + [Request("/v1/completions", b'{"prompt": "cut o', is_valid=False)]
ENDLESS = Request("/v1/completions", b'{"prompt": "Topic 1. ", "ignore_eos": true, "stream": true}')


@contextlib.contextmanager
def sent(server, request):
    with contextlib.closing(http.client.HTTPConnection(server.address, server.port, timeout=TIMEOUT)) as connection:
        connection.request("POST", request.route, request.body, {"Content-Type": "application/json"})
        yield connection


def answer(server, request):
    """Returns the status, with each choice's text and finish reason, or else with the error's type."""
    with sent(server, request) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        return response.status, json.loads(text)["error_type"]
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith(("{", "data: {"))]
    messages = [json.loads(line) for line in lines]
    assert not [message for message in messages if "error" in message]
    if request.route.startswith("/generate"):
        return 200, messages[-1]["generated_text"]
    choices = {}
    for choice in (choice for message in messages for choice in message["choices"]):
        piece = choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
        choices[choice["index"]] = choices.get(choice["index"], "") + piece + (choice["finish_reason"] or "")
    return 200, choices


def test_every_answer_is_the_one_given_alone_and_nothing_leaks(tmp_path):
    generator = random.Random(0)
    catalogue = [valid_request(generator) for _ in range(240)] + BAD_REQUESTS * 3
    flags = ("--dtype", "float32", "--max-batch-total-tokens", CACHE_TOKENS, "--max-batch-prefill-tokens", 256)
    env = {"LOG_LEVEL": "warn", "SPECULATE": 2}
    with serve(write_deepseek(tmp_path), *flags, env=env) as server, ThreadPoolExecutor(CLIENTS) as pool:
        alone = {request: answer(server, request) for request in catalogue}
        assert all(status == 200 if request.is_valid else 400 <= status < 500 for request, (status, _) in alone.items())

        def run_client(request, luck):
            if luck < 0.1:
                # This client disconnects, either while it is queued or once its answer has begun.
                with sent(server, request if luck < 0.05 else ENDLESS) as connection:
                    if luck >= 0.05:
                        with connection.getresponse() as response:
                            response.readline()
                return "left"
            # Clients that have just disconnected may still hold their slots.
            if (given := answer(server, request)) == (429, "overloaded"):
                return "overloaded"
            assert given == alone[request], request
            return "answered" if request.is_valid else "refused"

        def is_idle():
            metrics = scrape(server)
            return metrics["tgi_queue_size"] == metrics["tgi_batch_current_size"] == 0

        outcomes, memory = Counter(), []
        for _ in range(ROUNDS):
            requests = generator.choices(catalogue, k=REQUESTS // ROUNDS)
            outcomes.update(pool.map(run_client, requests, [generator.random() for _ in requests]))
            wait_for(is_idle, "the abandoned requests to end")
            memory.append([process.memory_info().rss for process in (server.router(), server.shard())])
        metrics = scrape(server)
        print(outcomes, f"{metrics['benthic_preemptions_total']:.0f} preemptions", memory, sep="\n")

        assert outcomes.total() == REQUESTS
        assert outcomes["answered"] > 0.7 * REQUESTS
        assert metrics["benthic_preemptions_total"] > 0
        assert metrics["benthic_prefix_hit_tokens_total"] > 0
        held, cached, free = (
            metrics[f'benthic_cache_blocks{{state="{state}"}}'] for state in ("held", "cached", "free")
        )
        assert (held, cached + free) == (0, CACHE_TOKENS // BLOCK_SIZE)
        # The first two rounds fill the allocators' pools.
        assert all(sizes[-1] - max(sizes[:2]) < MOST_GROWTH for sizes in zip(*memory, strict=True))
        # This request needs every block, so it shows that none has leaked.
        longest = {"prompt": [5] * (CACHE_TOKENS - 1), "max_tokens": 1}
        assert answer(server, Request("/v1/completions", json.dumps(longest).encode()))[0] == 200
