#!/usr/bin/env python3
"""Time a long prompt's first token with no cache, and again after a restart with --prefix-cache-dir.

    prefix_cache.py MODEL [--quantize fp8] [--tokens 16000] [--restarts 3] [--folder FOLDER]

Each time is that of a whole /v1/completions request for one token, to a server that has just started.
On Linux the cache's files are dropped from the page cache before each restart, so they come from the disk.
The log-probabilities are compared with those of the first request, and of a hit in memory.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx
from page_cache import evict
from race import TIMEOUT_SECONDS, fresh_tokens
from table import listening


class Answer(NamedTuple):
    """What one request took and gave."""

    seconds: float
    cached_tokens: int
    # Those of the five likeliest first tokens.
    logprobs: list[float]


def ask(url: str, prompt: list[int]) -> Answer:
    request = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
    with httpx.Client(timeout=TIMEOUT_SECONDS, trust_env=False) as client:
        started = time.perf_counter()
        reply = client.post(f"{url}/v1/completions", json=request).raise_for_status().json()
        seconds = time.perf_counter() - started
    [likeliest] = reply["choices"][0]["logprobs"]["top_logprobs"]
    return Answer(seconds, reply["usage"]["prompt_tokens_details"]["cached_tokens"], sorted(likeliest.values()))


def drop_from_page_cache(folder: Path) -> int:
    """Returns the size of the folder's files."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    evict(*files)
    return sum(path.stat().st_size for path in files)


def largest_difference(answers: list[Answer], other: Answer) -> float:
    return max(abs(a - b) for answer in answers for a, b in zip(answer.logprobs, other.logprobs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(), help="a folder on the disk to measure")
    args = parser.parse_args()

    prompt = fresh_tokens(args.tokens)
    with tempfile.TemporaryDirectory(dir=args.folder) as cache:
        flags = [f"--model-id={args.model}", f"--prefix-cache-dir={cache}"]
        flags += [f"--quantize={args.quantize}"] if args.quantize else []
        with listening("text-generation-launcher", *flags) as url:
            cold, from_memory = ask(url, prompt), ask(url, prompt)
        from_disk = []
        for _ in range(args.restarts):
            num_bytes = drop_from_page_cache(Path(cache))
            with listening("text-generation-launcher", *flags) as url:
                from_disk.append(ask(url, prompt))

    report = {
        "cold, s": round(cold.seconds, 2),
        "from memory, s": round(from_memory.seconds, 3),
        "after each restart, s": [round(answer.seconds, 3) for answer in from_disk],
        "cold / median after a restart": round(cold.seconds / statistics.median(a.seconds for a in from_disk)),
        "cached tokens": [answer.cached_tokens for answer in from_disk],
        "files, MB": round(num_bytes / 1e6),
        "logprob difference from cold": largest_difference(from_disk, cold),
        "logprob difference from memory": largest_difference(from_disk, from_memory),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
