#!/usr/bin/env python3
"""Time a four-layer model of DeepSeek-V4-Flash's widths at a short and a long context, against the memory bandwidth.

    deepseek_v4.py FOLDER [--contexts 3072 32768] [--rounds 9]

The model, about 1.7 GB, is made in FOLDER and kept for the next run. The server prefills each context once. Each round
then decodes after both contexts, which are in the prefix cache, and measures the memory bandwidth between the two.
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

NEW_TOKENS = 64


class Round(NamedTuple):
    """One round's results: the decoding tokens/s after each context, and the memory bandwidth in bytes/s."""

    short_rate: float
    long_rate: float
    bandwidth: float


def bytes_per_token(model: Path, config: dict[str, Any]) -> float:
    """Returns the stored bytes of the weights that one decoding step must read. The KV cache is not counted."""

    def fraction_read(name: str) -> float:
        if name.endswith(("embed.weight", "tid2eid")):
            return float(1 / config["vocab_size"])
        if ".experts." in name:
            return float(config["num_experts_per_tok"] / config["n_routed_experts"])
        return 1

    total = 0.0
    for file in model.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            total += fraction_read(name) * tensor.nbytes
    return total


def prefill_rate(server: Server, prompt: list[int]) -> float:
    return server.run(Work(streams=1, prompt=len(prompt), new=1, timed="prefill", rounds=1), prompt)


def decode_rate(server: Server, prompt: list[int]) -> float:
    return server.run(Work(streams=1, prompt=len(prompt), new=NEW_TOKENS, timed="decode", rounds=1), prompt)


def run_rounds(server: Server, prompts: list[list[int]], num_rounds: int) -> list[Round]:
    short_prompt, long_prompt = prompts
    ops = CpuBackend(torch.bfloat16, usable_cores())
    rounds = []
    for index in range(num_rounds):
        # The order alternates, so that a drift in the machine's speed favours neither context.
        if index % 2 == 0:
            short_rate = decode_rate(server, short_prompt)
            bandwidth = ops.measure_peaks().bytes
            long_rate = decode_rate(server, long_prompt)
        else:
            long_rate = decode_rate(server, long_prompt)
            bandwidth = ops.measure_peaks().bytes
            short_rate = decode_rate(server, short_prompt)
        rounds.append(Round(short_rate, long_rate, bandwidth))
    return rounds


def summary(values: Iterable[float], format_spec: str) -> str:
    """Formats values as "median (min to max)"."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):{format_spec}} ({ordered[0]:{format_spec}} to {ordered[-1]:{format_spec}})"


def print_table(contexts: list[int], prefill_rates: list[float], rounds: list[Round], token_bytes: float) -> None:
    short_rates, long_rates, bandwidths = zip(*rounds, strict=True)
    gigabytes_per_second = summary((bandwidth / 1e9 for bandwidth in bandwidths), ".1f")
    print(f"A token reads {token_bytes / 1e9:.2f} GB. Memory streams {gigabytes_per_second} GB/s.\n")
    print("| Context | Prefill, tokens/s | Decoding, tokens/s | Share of memory's speed |")
    print("| --- | --- | --- | --- |")
    for context, prefill, rates in zip(contexts, prefill_rates, (short_rates, long_rates), strict=True):
        shares = (rate * token_bytes / bandwidth for rate, bandwidth in zip(rates, bandwidths, strict=True))
        print(f"| {context:,} | {prefill:.0f} | {summary(rates, '.1f')} | {summary(shares, '.0%')} |")
    ratios = (result.long_rate / result.short_rate for result in rounds)
    print(f"\nDecoding, long ÷ short: {summary(ratios, '.2f')}")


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
    token_bytes = bytes_per_token(model, config)
    prompts = [fresh_tokens(context, config["vocab_size"]) for context in args.contexts]
    with serving(model) as url:
        server = Server(url)
        prefill_rates = [prefill_rate(server, prompt) for prompt in prompts]
        rounds = run_rounds(server, prompts, args.rounds)
        print_table(args.contexts, prefill_rates, rounds, token_bytes)


if __name__ == "__main__":
    main()
