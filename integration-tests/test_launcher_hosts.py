"""Multi-node serving, with two launchers on loopback as the hosts. deploy/test_hosts.py uses network namespaces."""

import json
import re
import shutil
import socket

import grpc
import pytest

from api_client import http_client
from serving import free_port, launch, refusal, stream, wait_for
from text_generation_server.shard import shard_pb2 as pb
from tiny_models import read_tensors, write_deepseek, write_tensors


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("model"))


@pytest.fixture
def master():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NNODES": 2, "MASTER_SECRET": "shared"}


def status_of(address, method, metadata):
    """Calls a gRPC method of a shard, and returns the status code."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream(f"/benthic.Shard/{method}", pb.InfoRequest.SerializeToString)
        replies = call(iter([pb.InfoRequest()]), metadata=metadata, timeout=60)
        return replies.code()


def test_shards_refuse_strangers_and_either_host_can_begin_the_drain(model, master):
    with launch(model, "--node-rank", 1, env=master) as second, launch(model, env=master) as first:
        first.wait_until_ready()
        [address] = [word.partition("=")[2] for word in second.shard(1).cmdline() if word.startswith("--tcp-address")]
        assert address.startswith("127.0.0.1:")
        for method in ("Info", "Compile", "Step"):
            for metadata in ([], [("authorization", "Bearer " + "0" * 64)]):
                assert status_of(address, method, metadata) == grpc.StatusCode.UNAUTHENTICATED

        # Only node 0 computes grammar masks, and node 1's shard must sample the same tokens.
        request = {"prompt": "x", "n": 3, "response_format": {"type": "regex", "value": "[0-9]{4}[a-f]{4}"}}
        with http_client(first) as http:
            choices = http.post("/v1/completions", json=request).json()["choices"]
        assert [bool(re.fullmatch("[0-9]{4}[a-f]{4}", choice["text"])) for choice in choices] == [True] * 3

        with stream(first, 100) as events:
            # The shard is paused, so that the request is certain to be running when the signal comes.
            second.shard(1).suspend()
            second.process.terminate()
            first.wait_for_log("Stopping once")
            second.shard(1).resume()
            assert json.loads(list(events)[-2])["usage"]["completion_tokens"] == 100
        for node in (first, second):
            assert node.wait() == 0
            node.assert_left_nothing()


def test_a_host_that_differs_is_turned_away_and_a_death_while_loading_ends_all(model, master, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    write_tensors(tuned, {name: tensor * 2 for name, tensor in read_tensors(tuned).items()})
    with launch(model, env=master) as first:
        first.wait_for_log("Waiting at 127.0.0.1")
        with socket.create_connection(("127.0.0.1", master["MASTER_PORT"])) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert "has another --master-secret" in refusal(
            model, "--node-rank", 1, env=master | {"MASTER_SECRET": "guess"}
        )
        log = refusal(tuned, "--node-rank", 1, "--dtype", "float16", env=master | {"BENTHIC_MAX_ISA": "portable"})
        assert '--dtype is "float16" on node 1 but null on node 0' in log
        assert "the checkpoint's digest is" in log
        assert 'BENTHIC_MAX_ISA can cap, is "portable" on node 1' in log

        with launch(model, "--node-rank", 1, env=master) as second:
            assert "MASTER_SECRET" not in second.shard(1).environ()
            second.shard(1).kill()
            assert (first.wait(), second.wait()) == (1, 1)
            wait_for(lambda: not first.children(), "the children to exit")
            assert "Node 1 reports: Shard 1 was killed" in first.log
