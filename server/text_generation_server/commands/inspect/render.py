"""How `inspect` shows its report."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from text_generation_server.commands.inspect.report import Report


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print(report)


def _print(report: Report) -> None:
    # Names come from the checkpoint, and must not be read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 1000
    if not report.loads:
        console.print(f"{report.model} would not load: {report.problem}", soft_wrap=True)
        return
    console.print(f"{report.model}: {report.model_type}, {report.weights:,} weights of {report.bits_per_weight} bits\n")
    rows = [(g.name, g.format, str(g.matrices), f"{g.weights:,}", f"{g.bits_per_weight:.2f}") for g in report.layers]
    console.print(_table({"Layers": False, "Format": False, "Matrices": True, "Weights": True, "Bits": True}, rows))
    sizes = {"Weights in each": "weight_bytes", "Cache per token in each": "cache_bytes_per_token"}
    if report.shards[0].cache_bytes_per_request:
        sizes["And per request"] = "cache_bytes_per_request"
    plans = [[str(s.num_shard), *(decimal(getattr(s, name)) for name in sizes.values())] for s in report.shards]
    console.print()
    console.print(_table(dict.fromkeys(["Shards", *sizes], True), plans))
    verdict = "No weights were read. Stored as this config says, it" if report.from_config else "It"
    console.print(f"\n{verdict} would load, with --num-shard from 1 to {report.shard_counts[-1]}.")


def _table(is_numeric: Mapping[str, bool], rows: Sequence[Sequence[str]]) -> Table:
    columns = (
        Column(name, justify="right" if right else "left", overflow="fold") for name, right in is_numeric.items()
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table
