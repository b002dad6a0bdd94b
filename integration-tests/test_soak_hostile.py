"""Runs each abusive client beside a normal one, whose answers must not change. Nobody reads the server's log."""

import contextlib
import os
import resource
import time

import psutil
import pytest

import hostile_callers
from api_client import http_client
from serving import scrape, serve, wait_for
from tiny_models import write_deepseek

pytestmark = pytest.mark.soak

# Each process may allocate this much more than it has when ready. Past that an allocation fails, and the server stops.
SPARE_BYTES = {"router": 400_000_000, "shard": 1_500_000_000}
# The shard and its grammar workers may keep this much more memory after a caller has gone. The KV cache accounts for
# about 100 MB.
MOST_KEPT_BYTES = 500_000_000
OPEN_FILES = 1024

COMMON = {"prompt": "The sea is", "max_tokens": 12, "logprobs": 0}
WELL_BEHAVED = [
    COMMON | {"temperature": 0},
    COMMON | {"seed": 1, "n": 2},
    COMMON | {"seed": 2, "response_format": {"type": "regex", "value": "[a-z]{4}[0-9]{4}"}},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_deepseek(tmp_path_factory.mktemp("model"), max_position_embeddings=32_768)
    own_limits, (unread, output) = resource.getrlimit(resource.RLIMIT_NOFILE), os.pipe()
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(own_limits[0], 2 * OPEN_FILES), own_limits[1]))
    with os.fdopen(unread), serve(model, "--dtype=float32", "--json-output", output=output) as server:
        os.close(output)
        server.model = model
        for name, process in [("router", server.router()), ("shard", server.shard())]:
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES[name],) * 2)
        server.router().rlimit(psutil.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
        yield server
        server.drain()


def answers(http):
    replies = [http.post("/v1/completions", json=request).raise_for_status().json() for request in WELL_BEHAVED]
    return [choice["logprobs"]["tokens"] for reply in replies for choice in reply["choices"]]


def shard_bytes(server):
    """Returns the memory of the shard and its grammar workers. PSS counts the pages that they share only once."""
    total = 0
    for process in [server.shard(), *server.shard().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


@pytest.fixture(scope="module")
def alone(server):
    """The normal client's answers, and the shard's memory, before any abuse."""
    with http_client(server) as http:
        return answers(http), shard_bytes(server)


@pytest.mark.parametrize("caller", hostile_callers.CALLERS)
def test_a_well_behaved_client_is_served_as_if_it_were_alone(server, alone, caller):
    (expected, bytes_before), waits = alone, []
    with caller(server) as has_ended:
        while len(waits) < 3 or not has_ended():
            # Each round opens a new connection, since a kept one would hide a server that has stopped accepting.
            with http_client(server) as http:
                started = time.monotonic()
                assert answers(http) == expected
                assert http.get("/health").is_success
                waits.append(time.monotonic() - started)
    print(f"{caller.__name__}: {len(waits)} rounds, of which the longest took {max(waits):.2f} s")
    wait_for(lambda: scrape(server)['benthic_cache_blocks{state="held"}'] == 0, "the caller's blocks to be freed")
    assert shard_bytes(server) - bytes_before < MOST_KEPT_BYTES


def test_a_short_prompt_is_answered_while_a_long_one_is_prefilled(server, alone):
    before = scrape(server)["benthic_prompt_tokens_total"]
    body = {"prompt": [7] * hostile_callers.LONG_PROMPT, "max_tokens": 1}
    with hostile_callers.sending(server, [body], {200}) as has_ended, http_client(server) as http:
        wait_for(lambda: scrape(server)["benthic_prompt_tokens_total"] > before, "the long prompt to start")
        http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).raise_for_status()
        assert not has_ended()
