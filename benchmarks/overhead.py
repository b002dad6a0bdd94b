#!/usr/bin/env python3
"""How much of a decoding step is spent outside the kernels: in Python, gRPC, scheduling, sampling and streaming.

    overhead.py FOLDER [--quantize fp8]

Streams from a server of the model and runs the same steps' kernels alone, turn by turn. This process is the shard, so
that both read the same memory: two copies of a model can differ in speed by as much as is to be measured.
The client is a bare socket, since on a small machine its own work would be counted as the server's.
"""

import argparse
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from race import fresh_tokens
from table import listening

from text_generation_kernels.backend import Chunk
from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.shard import kv_cache
from text_generation_server.shard.serve import Shard, start_shard
from text_generation_server.shard.settings import BackendName, ShardConfig, ShardEndpoint

PROMPT, STEPS, ROUNDS = 32, 32, 101
BLOCKS = range(kv_cache.blocks_for(PROMPT + STEPS))
CONFIG = ShardConfig(backend=BackendName.CPU, max_batch_prefill_tokens=1024, max_concurrent_requests=8)


def kernels_alone(shard: Shard) -> Callable[[], float]:
    """Returns a timer of captured decode steps, which replay with no Python."""
    model, ops = shard.model, shard.backend
    caches = [[tensor.normal_() for tensor in layer] for layer in kv_cache.allocate(model, ops, len(BLOCKS)).layers]
    batch = ForwardBatch(ops, kv_cache.BLOCK_SIZE, [Chunk(0, 1, BLOCKS)], [0], [0])
    replay = ops.capture(lambda: model.vocabulary.logits(model.forward(batch, caches)))
    assert replay, "the cpu back end captures graphs"
    steps = [ops.build_attention_metadata([Chunk(PROMPT + index, 1, BLOCKS)]) for index in range(STEPS)]

    def seconds() -> float:
        times = []
        for metadata in steps:
            replay(metadata)
            times.append(time.perf_counter())
        return steady_interval(times)

    return seconds


def served_seconds(url: str) -> float:
    request = {"prompt": fresh_tokens(PROMPT), "max_tokens": STEPS, "ignore_eos": True, "stream": True}
    body, address = json.dumps(request), urlsplit(url)
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((address.hostname, address.port or 80)) as connection:
        connection.sendall((head + body).encode())
        return steady_interval([time.perf_counter() for line in connection.makefile("rb") if b'"text"' in line])


def steady_interval(times: list[float]) -> float:
    steady = times[len(times) // 4 : -1]
    return (steady[-1] - steady[0]) / (len(steady) - 1)


def measure(folder: Path, quantize: Quantize, shard_socket: Path) -> list[tuple[float, float]]:
    """Returns each round's seconds for a step: its kernels alone, and served."""
    shard = start_shard(folder, replace(CONFIG, quantize=quantize), ShardEndpoint(shard_socket))
    inside = kernels_alone(shard)
    router = listening(
        "text-generation-router",
        f"--model-id={folder}",
        f"--model-path={folder}",
        f"--shard-address=unix:{shard_socket}",
        f"--max-batch-prefill-tokens={CONFIG.max_batch_prefill_tokens}",
        f"--max-concurrent-requests={CONFIG.max_concurrent_requests}",
    )
    # A process of its own, or the client would wait for the shard's GIL.
    with router as url, multiprocessing.get_context("spawn").Pool(1) as client:
        return [(inside(), client.apply(served_seconds, [url])) for _ in range(ROUNDS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quantize", type=Quantize, default=Quantize.FP8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rounds = measure(args.folder, args.quantize, Path(scratch) / "shard")
    inside, whole = (round(1000 * statistics.median(times), 2) for times in zip(*rounds, strict=True))
    shares = [round(share, 3) for share in statistics.quantiles(1 - inside / whole for inside, whole in rounds)]
    print(json.dumps({"kernels, ms": inside, "served, ms": whole, "share outside, quartiles": shares}))


if __name__ == "__main__":
    main()
