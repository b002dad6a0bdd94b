#!/usr/bin/env python3
"""How much of a decoding step is spent outside the kernels: in Python, gRPC, scheduling, sampling and streaming.

    overhead.py FOLDER [--quantize fp8]

Streams from a server of the model and runs the same steps' kernels in this process, turn by turn.
The client is a bare socket, since on a small machine its own work would be counted as the server's.
"""

import argparse
import json
import socket
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

import torch
from race import fresh_tokens
from table import serving

from text_generation_kernels.backend import Span
from text_generation_kernels.cpu import CpuBackend
from text_generation_server.host import usable_cores
from text_generation_server.layers.step import Step
from text_generation_server.models.loading import load_model
from text_generation_server.ranks import Ranks
from text_generation_server.shard import cache

PROMPT, STEPS, ROUNDS = 32, 64, 31
BLOCKS = range(4)


class Kernels:
    """A recorded decoding step, which runs with no Python."""

    def __init__(self, folder: Path, quantize: str) -> None:
        self._ops = CpuBackend(torch.bfloat16, usable_cores())
        model = load_model(folder, self._ops, Ranks(), quantize).model
        torch.set_num_threads(1)
        caches = [[tensor.normal_() for tensor in layer] for layer in cache.allocate(model, self._ops, len(BLOCKS))]
        step = Step(self._ops, cache.BLOCK_SIZE, [Span(0, 1, BLOCKS)], [0], [0])
        self._replay = self._ops.record(lambda: model.vocabulary.logits(model.forward(step, caches)))
        self._ops.tune(lambda: self._replay(self._ops.pack_spans([Span(PROMPT, 1, BLOCKS)])))

    def seconds(self) -> float:
        steps = [self._ops.pack_spans([Span(PROMPT + index, 1, BLOCKS)]) for index in range(STEPS)]
        times = []
        for spans in steps:
            self._replay(spans)
            times.append(time.perf_counter())
        return steady_interval(times)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quantize", default="fp8")
    args = parser.parse_args()
    kernels = Kernels(args.folder, args.quantize)
    with serving(args.folder, args.quantize) as url:
        rounds = [(kernels.seconds(), served_seconds(url)) for _ in range(ROUNDS)]
    inside, whole = (round(1000 * statistics.median(times), 2) for times in zip(*rounds, strict=True))
    shares = [round(share, 3) for share in statistics.quantiles(1 - inside / whole for inside, whole in rounds)]
    print(json.dumps({"kernels, ms": inside, "served, ms": whole, "share outside, quartiles": shares}))


if __name__ == "__main__":
    main()
