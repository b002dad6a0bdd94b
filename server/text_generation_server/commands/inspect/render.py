"""Prints the report of `inspect`, as tables or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from text_generation_server.commands.inspect.machine import MachineFit
from text_generation_server.commands.inspect.report import InspectReport, LayerGroup, ShardMemory, TensorType

# Output that goes to a file or a pipe is given this width, so that no table row is wrapped.
_UNWRAPPED_WIDTH = 1000


def print_report(report: InspectReport, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print_text(report)


def _print_text(report: InspectReport) -> None:
    # Names come from the checkpoint, and must not be read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    if not report.loads:
        console.print(f"{report.model} would not load: {report.problem}", soft_wrap=True)
        return
    console.print(f"{report.model}: {report.model_type}, {report.weights:,} weights of {report.bits_per_weight} bits\n")
    if report.gguf_files:
        first, *others = report.gguf_files
        console.print(f"GGUF file {first!r}" + (f", the first of {1 + len(others)} parts\n" if others else "\n"))
        console.print(_types_table(report.tensor_types))
        console.print()
    console.print(_layers_table(report.layers))
    console.print()
    console.print(_shards_table(report.shards))
    subject = "No weights were read. Stored as this config says, it" if report.from_config else "It"
    console.print(f"\n{subject} would load, with --num-shard from 1 to {report.shard_counts[-1]}.")
    console.print("\nOn this machine's CPU, with one shard and the memory that is free now:")
    for fit in report.this_machine:
        flag = f"With --quantize {fit.quantize}" if fit.quantize else "As stored"
        console.print(f"  {flag}, {_describe_fit(fit)}", soft_wrap=True)


def _describe_fit(fit: MachineFit) -> str:
    total, resident = decimal(fit.resident_bytes + fit.expert_bytes), decimal(fit.resident_bytes)
    if fit.runs == "memory":
        return f"it would run in memory, with {total} of weights."
    if fit.runs == "disk":
        return (
            f"it would run from disk, with {resident} resident and a cache of "
            f"{decimal(fit.expert_cache_bytes)} for {decimal(fit.expert_bytes)} of routed experts."
        )
    return f"it would not run: {resident} of weights must be resident, and the shard needs room beside them."


def _types_table(tensor_types: Sequence[TensorType]) -> Table:
    table = _new_table(text_columns=["Type"], number_columns=["Tensors", "Size"])
    for tensor_type in tensor_types:
        table.add_row(tensor_type.name, str(tensor_type.tensors), decimal(tensor_type.bytes))
    return table


def _layers_table(groups: Sequence[LayerGroup]) -> Table:
    table = _new_table(text_columns=["Layers", "Format"], number_columns=["Matrices", "Weights", "Bits"])
    for group in groups:
        table.add_row(
            group.name, group.format, str(group.matrices), f"{group.weights:,}", f"{group.bits_per_weight:.2f}"
        )
    return table


def _shards_table(shards: Sequence[ShardMemory]) -> Table:
    has_sliding_window = shards[0].cache_bytes_per_request > 0
    columns = ["Shards", "Weights in each", "Cache per token in each"]
    if has_sliding_window:
        columns.append("And per request")
    table = _new_table(text_columns=[], number_columns=columns)
    for shard in shards:
        cells = [str(shard.num_shard), decimal(shard.weight_bytes), decimal(shard.cache_bytes_per_token)]
        if has_sliding_window:
            cells.append(decimal(shard.cache_bytes_per_request))
        table.add_row(*cells)
    return table


def _new_table(text_columns: Sequence[str], number_columns: Sequence[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in text_columns:
        table.add_column(title, justify="left", overflow="fold")
    for title in number_columns:
        table.add_column(title, justify="right", overflow="fold")
    return table
