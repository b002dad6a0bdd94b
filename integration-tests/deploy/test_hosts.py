"""Multi-node serving: one model on two hosts, each of which is a network namespace."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_client import http_client
from deployment.network import network
from oracle import Oracle, random_ids
from serving import launch, scrape, serve, stream, wait_for

pytestmark = pytest.mark.deploy

EXACT = ("--dtype", "float32")
# The kernel ends a connection with one of these errors when its keep-alive probes go unanswered.
KEEP_ALIVE_ERROR = "(Connection timed out|No route to host)"


@contextlib.contextmanager
def two_hosts(model, *flags):
    """Serves the model across two hosts, and yields their network and then each host's launcher."""
    with network(2) as lan, contextlib.ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(lan.hosts):
            placement = ("--nnodes", 2, "--node-rank", rank, "--master-addr", lan.hosts[0].address)
            with host.entered():
                env = {"HOSTNAME": host.address, "MASTER_PORT": None, "MASTER_SECRET": "shared"}
                nodes.append(stack.enter_context(launch(model, *placement, *flags, env=env)))
            nodes[-1].address = host.address
        for node in nodes:
            node.wait_until_ready()
        yield lan, *nodes


def logprobs(server, ids, new_tokens):
    request = {"prompt": ids, "max_tokens": new_tokens, "echo": True, "logprobs": 0, "temperature": 0}
    with http_client(server) as http:
        reply = http.post("/v1/completions", json=request | {"ignore_eos": True}).raise_for_status().json()
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize("flags", [(), ("--num-shard", 4, "--expert-parallel")], ids=["tensor", "expert"])
def test_two_hosts_give_the_logprobs_of_one(model, flags):
    ids, oracle = random_ids(70), Oracle(model)
    with serve(model, *EXACT) as alone:
        expected = logprobs(alone, ids, 12)
    assert expected == pytest.approx(oracle.logprobs(ids + oracle.greedy(ids, 12)), abs=1e-3)

    with two_hosts(model, *EXACT, "--max-batch-prefill-tokens", 32, *flags) as (lan, first, second):
        assert logprobs(first, ids, 12) == pytest.approx(expected, abs=1e-4)
        for host in lan.hosts:
            assert {address for address, _ in host.listeners()} - {"127.0.0.1"} == {host.address}
        first.process.terminate()
        for node in (first, second):
            assert node.wait() == 0
            node.assert_left_nothing()


def test_a_shards_death_on_the_other_host_stops_both(model):
    with two_hosts(model) as (_, first, second), stream(first, 30_000) as events:
        second.shard(1).kill()
        assert "error" in json.loads(list(events)[-2])
        assert (first.wait(), second.wait()) == (1, 1)
        assert not first.children() + second.children()
        assert "Shard 1 was killed" in second.log


def test_a_cut_link_gives_every_client_an_error_and_stops_both_hosts(model):
    with two_hosts(model) as (lan, first, second), http_client(first) as http, ThreadPoolExecutor() as pool:
        whole = pool.submit(http.post, "/v1/completions", json={"prompt": "x", "ignore_eos": True})
        with stream(first, 30_000) as events:
            wait_for(lambda: scrape(first)["tgi_batch_current_size"] == 2, "both requests to run")
            lan.cut_off(lan.hosts[1])
            assert "error" in json.loads(list(events)[-2])
        assert whole.result().status_code == 500
        assert (first.wait(), second.wait()) == (1, 1)
        assert not first.children() + second.children()
        assert "Node 1 is lost" in first.log
        assert "Node 0 is lost" in second.log
        # docs/deploy.md's bound for a cut link rests on TCP keep-alive between the launchers. The clients must not have
        # been left to wait for the router's slower timeouts, for a silent shard and for a step.
        assert re.search(f"Node 1 is lost: {KEEP_ALIVE_ERROR}", first.log)
        assert "has not answered for" not in first.log
        assert "a step has not ended" not in first.log
