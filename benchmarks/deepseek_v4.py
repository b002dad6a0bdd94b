#!/usr/bin/env python3
"""Time a server of four layers at DeepSeek-V4-Flash's widths, at a short and a long context, beside memory's own speed.

    deepseek_v4.py FOLDER [--contexts 3072 32768] [--rounds 9]

The model, about 1.7 GB, is made in FOLDER and kept for the next run. The server reads each context once, in full. Each
round then decodes after both, which it finds in the prefix cache, and measures how fast memory streams between the two.
"""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from race import Server, Work, fresh_tokens
from safetensors.torch import load_file
from table import make, serving

from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_server.system.resources import usable_cores

NEW = 64


class Round(NamedTuple):
    """Decoding's tokens/s after each context, and memory's bytes/s."""

    short: float
    long: float
    bandwidth: float


def bytes_per_token(model: Path, config: dict[str, Any]) -> float:
    """Of the weights that a step must read, as stored. The cache's bytes are not credited."""

    def share(name: str) -> float:
        if name.endswith(("embed.weight", "tid2eid")):
            return float(1 / config["vocab_size"])
        return float(config["num_experts_per_tok"] / config["n_routed_experts"]) if ".experts." in name else 1

    files = map(load_file, model.glob("*.safetensors"))
    return sum(share(name) * tensor.nbytes for tensors in files for name, tensor in tensors.items())


def prefill(server: Server, prompt: list[int]) -> float:
    return server.run(Work(streams=1, prompt=len(prompt), new=1, timed="prefill", rounds=1), prompt)


def decode(server: Server, prompt: list[int]) -> float:
    return server.run(Work(streams=1, prompt=len(prompt), new=NEW, timed="decode", rounds=1), prompt)


def run_rounds(server: Server, prompts: list[list[int]], count: int) -> list[Round]:
    ops, rounds = CpuBackend(torch.bfloat16, usable_cores()), []
    for number in range(count):
        order = -1 if number % 2 else 1
        first, second = prompts[::order]
        before, bandwidth, after = decode(server, first), ops.measure_peaks().bytes, decode(server, second)
        short, long = [before, after][::order]
        rounds.append(Round(short, long, bandwidth))
    return rounds


def summary(values: Iterable[float], form: str) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def print_table(contexts: list[int], prefills: list[float], rounds: list[Round], size: float) -> None:
    short, long, bandwidths = zip(*rounds, strict=True)
    print(f"A token reads {size / 1e9:.2f} GB. Memory streams {summary((b / 1e9 for b in bandwidths), '.1f')} GB/s.\n")
    print(f"| Context | Prefill, tokens/s | Decoding, tokens/s | Share of memory's speed |\n|{' --- |' * 4}")
    for context, prefilled, rates in zip(contexts, prefills, (short, long), strict=True):
        shares = (rate * size / bandwidth for rate, bandwidth in zip(rates, bandwidths, strict=True))
        print(f"| {context:,} | {prefilled:.0f} | {summary(rates, '.1f')} | {summary(shares, '.0%')} |")
    print(f"\nDecoding, long ÷ short: {summary((each.long / each.short for each in rounds), '.2f')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contexts", type=int, nargs=2, default=[3072, 32768], metavar=("SHORT", "LONG"))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if min(*args.contexts, args.rounds) < 1:
        parser.error("the contexts and the rounds must be positive")
    model = make(args.folder / "v4-flash-4", "make_deepseek_v4.py")
    config = json.loads((model / "config.json").read_text())
    size = bytes_per_token(model, config)
    prompts = [fresh_tokens(context, config["vocab_size"]) for context in args.contexts]
    with serving(model) as url:
        server = Server(url)
        prefills = [prefill(server, prompt) for prompt in prompts]
        print_table(args.contexts, prefills, run_rounds(server, prompts, args.rounds), size)


if __name__ == "__main__":
    main()
