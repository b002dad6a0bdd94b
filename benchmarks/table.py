#!/usr/bin/env python3
"""Race llama.cpp on every model and format of docs/performance.md, and print that page's rows.

    table.py FOLDER [--types Q4_K_M Q2_K]

The models and their GGUF copies, about 17 GB, are made in FOLDER and kept for the next run.
The chart is written there too.
"""

import argparse
import json
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from matplotlib import rc_context
from matplotlib.figure import Figure
from race import WORK, race

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The bars of one workload take this share of the distance between two workloads.
BAR_GROUP_WIDTH = 0.8


class Comparison(NamedTuple):
    """One race against llama.cpp, which runs a GGUF copy of a model."""

    model: str
    gguf_type: str
    # A server loads the model with each of these --quantize values. With none, one server loads the GGUF file itself.
    quantize_values: tuple[str, ...] = ()


COMPARISONS = [
    Comparison("v2-lite-4", "Q8_0", ("fp8", "int8")),
    Comparison("v2-lite-4", "Q4_0", ("int4",)),
    Comparison("smollm2", "Q8_0", ("fp8",)),
    Comparison("v2-lite-4", "Q4_K_M"),
    Comparison("v2-lite-4", "Q2_K"),
    Comparison("v2-lite-4", "IQ2_XXS"),
]

# Results are indexed by the label of a table row, and then by the name of a workload.
Results = dict[str, dict[str, dict[str, Any]]]


def make(target: Path, script: str, *before: str | Path, after: tuple[str, ...] = ()) -> Path:
    """Runs `script *before TARGET *after`, unless `target` exists. An interrupted run leaves no `target`."""
    if not target.exists():
        partial = target.with_name(f"{target.name}.partial")
        subprocess.run([sys.executable, Path(__file__).parent / script, *before, partial, *after], check=True)
        partial.rename(target)
    return target


def serving(model: Path, quantize: str | None = None) -> AbstractContextManager[str]:
    """Serves a model with the launcher during the block, and yields its URL."""
    flags = [f"--quantize={quantize}"] if quantize else []
    return listening("text-generation-launcher", f"--model-id={model}", *flags)


@contextmanager
def listening(program: str, *flags: str) -> Iterator[str]:
    """Runs one of the installed commands on a free port during the block, and yields its URL once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    command = [str(Path(sys.executable).parent / program), *flags, f"--hostname={host}", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while not accepts_connections(host, port):
                if server.poll() is not None:
                    raise SystemExit(f"This failed; run it to see why: {shlex.join(command)}")
                time.sleep(0.5)
            yield f"http://{host}:{port}"
        finally:
            server.terminate()


def accepts_connections(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port)).close()
    except ConnectionRefusedError:
        return False
    return True


def run_comparisons(folder: Path, comparisons: list[Comparison]) -> Results:
    models = {
        "v2-lite-4": make(folder / "v2-lite-4", "make_deepseek.py"),
        "smollm2": Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])),
    }
    results: Results = {}
    for model, gguf_type, quantize_values in comparisons:
        gguf = make(folder / f"{model}-{gguf_type}.gguf", "make_gguf.py", models[model], after=("--type", gguf_type))
        with ExitStack() as servers:
            labels_by_url = {}
            for quantize in quantize_values:
                url = servers.enter_context(serving(models[model], quantize))
                labels_by_url[url] = f"{model}, {quantize} ÷ {gguf_type}"
            if not quantize_values:
                labels_by_url[servers.enter_context(serving(gguf))] = f"{model}, {gguf_type}"
            for result in race(list(labels_by_url), str(gguf), list(WORK)):
                label = labels_by_url[result.pop("url")]
                results.setdefault(label, {})[result["work"]] = result
                print(label, json.dumps(result), file=sys.stderr, flush=True)
    return results


def print_table(results: Results) -> None:
    headings = ["Model and formats", *WORK]
    print_row(headings)
    print_row(["---"] * len(headings))
    for label, row in results.items():
        cells = [f"**{cell['ratio']:.2f}** ({cell['server']:.0f} ÷ {cell['llama.cpp']:.0f})" for cell in row.values()]
        print_row([label, *cells])


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |")


def draw_chart(results: Results, file: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    bar_width = BAR_GROUP_WIDTH / len(results)
    for index, (label, row) in enumerate(results.items()):
        # Each workload's group of bars is centred on its tick.
        offset = (index + 0.5) * bar_width - BAR_GROUP_WIDTH / 2
        positions = [tick + offset for tick in range(len(WORK))]
        bars = axes.bar(positions, [cell["ratio"] for cell in row.values()], bar_width, label=label)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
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
    gguf_types = sorted({comparison.gguf_type for comparison in COMPARISONS})
    parser.add_argument("--types", nargs="+", choices=gguf_types, default=gguf_types, help="race only on these files")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    comparisons = [comparison for comparison in COMPARISONS if comparison.gguf_type in args.types]
    results = run_comparisons(args.folder, comparisons)
    print_table(results)
    draw_chart(results, args.folder / "race.svg")


if __name__ == "__main__":
    main()
