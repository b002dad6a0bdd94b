#!/usr/bin/env python3
"""Race llama.cpp on every model and format of docs/performance.md, and print that page's table.

    table.py FOLDER

The models and their twins, about 9 GB, are made in FOLDER and kept for the next run. The chart is written there too.
"""

import argparse
import json
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from matplotlib import rc_context
from matplotlib.figure import Figure
from race import WORK, race

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model, llama.cpp's format, and those of ours that race it together.
HEATS = [("v2-lite-4", "Q8_0", ["fp8", "int8"]), ("v2-lite-4", "Q4_0", ["int4"]), ("smollm2", "Q8_0", ["fp8"])]

# For each line of the table, each workload's result.
Results = dict[str, dict[str, dict[str, Any]]]


def make(target: Path, script: str, *before: str | Path, after: tuple[str, ...] = ()) -> Path:
    """Runs a script that writes `target`, unless it is there. An interrupted run does not count."""
    if not target.exists():
        draft = target.with_name(f"{target.name}.partial")
        subprocess.run([sys.executable, Path(__file__).parent / script, *before, draft, *after], check=True)
        draft.rename(target)
    return target


def serving(model: Path, quantize: str | None = None) -> AbstractContextManager[str]:
    flags = [f"--quantize={quantize}"] if quantize else []
    return listening("text-generation-launcher", f"--model-id={model}", *flags)


@contextmanager
def listening(program: str, *flags: str) -> Iterator[str]:
    """Runs one of the installed commands on a free port, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = [str(Path(sys.executable).parent / program), *flags, f"--hostname={address[0]}", f"--port={address[1]}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(address):
                    break
                time.sleep(0.5)
            else:
                raise SystemExit(f"This failed; run it to see why: {shlex.join(command)}")
            yield f"http://{address[0]}:{address[1]}"
        finally:
            server.terminate()


def run_heats(folder: Path) -> Results:
    models = {
        "v2-lite-4": make(folder / "v2-lite-4", "make_deepseek.py"),
        "smollm2": Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])),
    }
    results: Results = {}
    for model, peer, formats in HEATS:
        twin = make(folder / f"{model}-{peer}.gguf", "make_gguf.py", models[model], after=("--type", peer))
        with ExitStack() as servers:
            lines = {
                servers.enter_context(serving(models[model], ours)): f"{model}, {ours} ÷ {peer}" for ours in formats
            }
            for result in race(list(lines), str(twin), list(WORK)):
                line = lines[result.pop("url")]
                results.setdefault(line, {})[result["work"]] = result
                print(line, json.dumps(result), file=sys.stderr, flush=True)
    return results


def print_table(results: Results) -> None:
    print(f"| Model and formats | {' | '.join(WORK)} |\n|{' --- |' * (1 + len(WORK))}")
    for line, row in results.items():
        cells = (f"**{cell['ratio']:.2f}** ({cell['server']:.0f} ÷ {cell['llama.cpp']:.0f})" for cell in row.values())
        print(f"| {line} | {' | '.join(cells)} |")


def draw_chart(results: Results, file: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(results)
    for index, (line, row) in enumerate(results.items()):
        places = [group - 0.4 + (index + 0.5) * width for group in range(len(WORK))]
        bars = axes.bar(places, [cell["ratio"] for cell in row.values()], width, label=line)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xticks(range(len(WORK)), list(WORK))
    axes.set_ylabel("our tokens/s ÷ llama.cpp's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    results = run_heats(folder)
    print_table(results)
    draw_chart(results, folder / "race.svg")


if __name__ == "__main__":
    main()
