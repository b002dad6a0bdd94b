#!/usr/bin/env python3
"""Time the loading of models on the cpu back end, in GB of checkpoint a second.

    loading.py MODEL[:QUANTIZE] ... [--cold] [--pretouch] [--rounds 5]

Each load runs in a new process, and the models take turns. The time includes the dry run, but not Python's start.
By default the files are in the page cache. With --cold they are removed from it, and a plain read of them is timed too.
The first line is the rate at which the same threads can touch new memory, which no load can exceed. A virtual machine
that hands its free memory back to its host can make that rate the limit. --pretouch takes it out of the measurement, by
touching and freeing as much memory as the files have, just before each load.
"""

import argparse
import json
import mmap
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from page_cache import evict

from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.load import load_model
from text_generation_server.system.resources import usable_cores


def weights_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(path.glob("*.safetensors"))


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    # The result is kept, so that freeing it is not timed.
    _result = action()
    return time.perf_counter() - started


def read_files(path: Path) -> None:
    buffer = bytearray(4 << 20)
    for file in weights_files(path):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def load_seconds(path: Path, quantize: str | None, pretouched_bytes: int) -> float:
    torch.set_num_threads(usable_cores())
    backend = CpuBackend(torch.bfloat16, usable_cores())
    if pretouched_bytes:
        touch_rate(pretouched_bytes)
    return seconds(lambda: load_model(path, backend, Ranks(), quantize))


def touch_rate(size: int = 2 << 30) -> float:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    parts = np.array_split(np.frombuffer(memory, np.uint8), usable_cores())
    with ThreadPoolExecutor(usable_cores()) as threads:
        return size / seconds(lambda: list(threads.map(lambda part: part.fill(1), parts)))


def in_new_process(function: Callable[..., float], *arguments: object) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def summary(rates: list[float]) -> dict[str, object]:
    return {"GB/s": round(statistics.median(rates) / 1e9, 2), "spread": [round(f(rates) / 1e9, 2) for f in (min, max)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--pretouch", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    rates: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        rates.setdefault("touching new memory", []).append(in_new_process(touch_rate))
        for model in args.models:
            name, _, quantize = model.partition(":")
            path = Path(name)
            size = sum(file.stat().st_size for file in weights_files(path))
            if args.cold:
                evict(*weights_files(path))
                rates.setdefault(f"reading {name}", []).append(size / seconds(partial(read_files, path)))
                evict(*weights_files(path))
            else:
                read_files(path)
            rates.setdefault(model, []).append(
                size / in_new_process(load_seconds, path, quantize or None, size * args.pretouch)
            )
    for name, measured in rates.items():
        print(json.dumps({"what": name} | summary(measured)), flush=True)


if __name__ == "__main__":
    main()
