#!/usr/bin/env python3
"""Race llama.cpp on a GGUF model that is larger than memory, and print the ratios.

    larger_than_memory.py SMALL.gguf [--layers 27] [--skew 0.5] [--work decode prefill] [-- LAUNCHER FLAGS]

The model is SMALL.gguf, from make_gguf.py, with its MoE layers repeated under new random routers. It is written beside
SMALL.gguf. Each engine runs in a memory cgroup of two thirds of that file's size, which counts its page cache too.
Benthic reads the experts that it lacks, and llama.cpp pages its memory map. The workloads are race.py's.

Random routers use all experts evenly, which is the worst case. With --skew S, the router's row for the nth most popular
expert is scaled by n^-S, so both engines get skewed routes. Neither case predicts a real model's hit rate.

This needs what race.py does, and the right to make cgroups below its own.
"""

import argparse
import json
import mmap
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from page_cache import evict
from race import WORK, LlamaCpp, Server, Work

MEMORY_SHARE = 2 / 3
PORT = 3017
# This fills either engine's cache.
WARM_UP = Work(streams=1, prompt=128, new=48, timed="whole", rounds=1)


def write_model(small: Path, num_layers: int, skew: float) -> Path:
    """Writes the deeper model, unless it is there already. Its first layer is dense, as that of `small` is."""
    import gguf
    import numpy as np

    file = small.with_name(f"{small.stem}-{num_layers}-layers-skew-{skew}.gguf")
    if file.exists():
        return file
    reader = gguf.GGUFReader(small)
    writer = gguf.GGUFWriter(file.with_suffix(".partial"), "deepseek2")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = num_layers if key == "deepseek2.block_count" else field.contents()
            writer.add_key_value(key, value, field.types[0], field.types[-1] if len(field.types) > 1 else None)

    num_moe_layers = reader.fields["deepseek2.block_count"].contents() - 1
    sources = {"": ""} | {f"blk.{n}.": f"blk.{n and 1 + (n - 1) % num_moe_layers}." for n in range(num_layers)}
    rng = np.random.default_rng(0)
    for prefix, source in sources.items():
        for tensor in reader.tensors:
            name = re.sub(r"^blk\.\d+\.", "", tensor.name)
            if tensor.name != source + name:
                continue
            data = tensor.data
            if name == "ffn_gate_inp.weight":
                popularity = (1.0 + rng.permutation(len(data))) ** -skew
                data = (rng.normal(0, data.std(), data.shape) * popularity[:, None]).astype(np.float32)
            writer.add_tensor(prefix + name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file.with_suffix(".partial").rename(file)


def disk_rate(file: Path, seconds: float = 3, num_threads: int = 4, size: int = 2 << 20) -> float:
    """Returns the bytes a second of direct reads from random places, which are about as long as an expert's matrix."""
    descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    num_places = file.stat().st_size // size
    deadline = time.perf_counter() + seconds

    def read(_thread: int) -> int:
        buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        total = 0
        while time.perf_counter() < deadline:
            total += os.preadv(descriptor, [buffer], random.randrange(num_places) * size)
        return total

    with ThreadPoolExecutor(num_threads) as threads:
        total = sum(threads.map(read, range(num_threads)))
    os.close(descriptor)
    return total / seconds


@contextmanager
def limited_process(name: str, command: Sequence[str], limit: int, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Runs a command in a new memory cgroup below this process's own."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_v1 = "memory" in paths
    cgroup = Path("/sys/fs/cgroup" + ("/memory" + paths["memory"] if is_v1 else paths[""])) / name
    # A run that was killed leaves its cgroup behind.
    cgroup.mkdir(exist_ok=True)
    try:
        (cgroup / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(limit))
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs")]
        with subprocess.Popen([*enter, *command], text=True, **options) as process:
            try:
                yield process
            finally:
                process.terminate()
    finally:
        while (cgroup / "cgroup.procs").read_text():
            time.sleep(0.1)
        cgroup.rmdir()


def serve_llama_cpp(file: str) -> None:
    """Answers each workload on stdin with its tokens/s."""
    # Repacking would copy the experts to memory that the kernel cannot page, and llama.cpp would be killed.
    llama = LlamaCpp(file, repacks=False)
    for line in sys.stdin:
        work, flash_attention = json.loads(line)
        print(llama.run(Work(**work), flash_attention), flush=True)


@contextmanager
def llama_cpp(file: Path, limit: int) -> Iterator[Callable[[Work], float]]:
    command = [sys.executable, __file__, "--llama-cpp", str(file)]
    with limited_process("llama-cpp", command, limit, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run(work: Work) -> float:
            assert process.stdout
            print(json.dumps([vars(work), 0]), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield run


@contextmanager
def benthic(file: Path, limit: int, flags: Sequence[str]) -> Iterator[Server]:
    url = f"http://127.0.0.1:{PORT}"
    launcher = Path(sys.executable).with_name("text-generation-launcher")
    command = [str(launcher), f"--model-id={file}", "--hostname=127.0.0.1", f"--port={PORT}", *flags]
    with limited_process("benthic", command, limit, stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{url}/health", trust_env=False).is_success:
                    break
            time.sleep(0.2)
        else:
            raise SystemExit("the server did not start")
        yield Server(url)


def cache_counters(server: Server) -> dict[str, float]:
    text = httpx.get(f"{server.url}/metrics", trust_env=False).text
    return {name: float(value) for name, value in re.findall(r"^benthic_expert_cache_(\w+)_total (\S+)", text, re.M)}


def race(file: Path, names: Sequence[str], rounds: int, flags: Sequence[str]) -> Iterator[dict[str, Any]]:
    limit = int(file.stat().st_size * MEMORY_SHARE)
    with ExitStack() as stack:
        # Neither engine may use pages that count against another cgroup's limit.
        evict(file)
        server = stack.enter_context(benthic(file, limit, flags))
        evict(file)
        run_llama_cpp = stack.enter_context(llama_cpp(file, limit))
        server.run(WARM_UP)
        run_llama_cpp(WARM_UP)
        for name in names:
            ours, theirs = [], []
            seconds = 0.0
            before = cache_counters(server)
            for number in range(rounds):
                # The order alternates, so that a drift in the machine's speed favours no engine.
                if number % 2:
                    theirs.append(run_llama_cpp(WORK[name]))
                started = time.perf_counter()
                ours.append(server.run(WORK[name]))
                seconds += time.perf_counter() - started
                if not number % 2:
                    theirs.append(run_llama_cpp(WORK[name]))
            counts = {key: value - before[key] for key, value in cache_counters(server).items()}
            ratios = [our_rate / their_rate for our_rate, their_rate in zip(ours, theirs, strict=True)]
            yield {
                "work": name,
                "server": round(statistics.median(ours), 1),
                "llama.cpp": round(statistics.median(theirs), 1),
                "ratio": round(statistics.median(ratios), 2),
                "spread": [round(min(ratios), 2), round(max(ratios), 2)],
                "hit rate": round(counts["hits"] / (counts["hits"] + counts["misses"]), 2),
                "share of the time waited": round(counts["wait_seconds"] / seconds, 2),
                "read GB/s": round(counts["read_bytes"] / seconds / 1e9, 2),
                "disk GB/s": round(disk_rate(file) / 1e9, 2),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("flags", nargs="*", help="more flags for the launcher")
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--skew", type=float, default=0.0)
    parser.add_argument("--work", nargs="+", choices=list(WORK), default=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--llama-cpp", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if args.llama_cpp:
        serve_llama_cpp(str(args.gguf))
        return
    for result in race(write_model(args.gguf, args.layers, args.skew), args.work, args.rounds, args.flags):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
