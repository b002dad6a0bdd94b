"""Builds the report of `inspect` from dry runs of the model loader, which read the tensors' headers and no weights."""

import math
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from text_generation_server.checkpoint.config import CONFIG_FILE
from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.checkpoint.gguf.tokenizer import tokenizer_files
from text_generation_server.checkpoint.hub import Download
from text_generation_server.checkpoint.memory import WeightGroup, weight_bytes
from text_generation_server.checkpoint.resolve import resolve
from text_generation_server.checkpoint.tensor_sizes import safetensors_headers
from text_generation_server.commands.inspect.machine import MachineFit, fit_to_machine
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import DryRunResult, MatrixInfo, dry_run_model
from text_generation_server.model_loader.from_config import source_from_config
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.shard import kv_cache
from text_generation_server.system.errors import StartupError
from text_generation_server.system.resources import available_memory

_LISTED_SHARD_COUNTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class LayerGroup:
    """The matrices that have the same format, and the same name but for their layer and expert numbers."""

    name: str
    format: str
    matrices: int
    weights: int
    bits_per_weight: float


@dataclass(frozen=True)
class TensorType:
    """The tensors of one type in a GGUF model. They count as they are stored, so a projection's experts are one."""

    name: str
    tensors: int
    bytes: int


@dataclass(frozen=True)
class ShardMemory:
    """The memory that the fullest of `num_shard` shards needs, with a 16-bit KV cache."""

    num_shard: int
    weight_bytes: int
    # Full-attention layers take this much for each token.
    cache_bytes_per_token: int
    # Sliding-window layers take this much for each request, whatever its length.
    cache_bytes_per_request: int


@dataclass
class InspectReport:
    """The result of `inspect`. Its fields, and those of the classes above, are the keys of `--json`.

    If there is a `problem`, the fields after it are empty.
    """

    model: str
    loads: bool = False
    problem: str | None = None
    # True if there were no weights files, and the tensors were inferred from the config.
    from_config: bool = False
    model_type: str | None = None
    weights: int | None = None
    bits_per_weight: float | None = None
    # The `--quantize` values that name the checkpoint's formats.
    quantize: list[str] = field(default_factory=list)
    layers: list[LayerGroup] = field(default_factory=list)
    # These two are empty unless the model is in GGUF files. The names show which model a folder or a tag selected.
    gguf_files: list[str] = field(default_factory=list)
    tensor_types: list[TensorType] = field(default_factory=list)
    # Every `--num-shard` that would load.
    shard_counts: list[int] = field(default_factory=list)
    shards: list[ShardMemory] = field(default_factory=list)
    # How one shard would run here on the CPU: as stored, and then with each `--quantize` that applies.
    this_machine: list[MachineFit] = field(default_factory=list)


def inspect_model(model: str, revision: str | None) -> InspectReport:
    """Inspects what `--model-id` takes, or a lone config file. A refusal to load becomes the report's `problem`."""
    try:
        if config_file := _find_lone_config(model):
            return replace(_build_report(model, source_from_config(config_file)), from_config=True)
        checkpoint, download = resolve(model, revision)
        if checkpoint.gguf:
            return replace(_build_gguf_report(model, checkpoint.gguf), gguf_files=list(checkpoint.weights))
        return _build_report(model, _open_checkpoint(checkpoint, download))
    except StartupError as error:
        return InspectReport(model, problem=str(error))


def _find_lone_config(model: str) -> Path | None:
    """Returns the config file if `model` is a JSON file, or a folder that holds config.json and nothing else."""
    # Unlike Path.expanduser, this does not raise for an unknown ~user.
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    with suppress(OSError):
        if path.suffix == ".json" and path.is_file():
            return path
        if [file.name for file in path.iterdir()] == [CONFIG_FILE]:
            return path / CONFIG_FILE
    return None


def _open_checkpoint(checkpoint: Checkpoint, download: Download | None) -> ModelSource:
    return ModelSource.open(checkpoint.folder, safetensors_headers(checkpoint, download) if download else None)


def _build_gguf_report(model: str, gguf: GgufModel) -> InspectReport:
    source = ModelSource.from_gguf(gguf)
    # The header holds the tokenizer too, and the launcher would refuse one that cannot be built.
    tokenizer_files(gguf)
    sizes: defaultdict[str, list[int]] = defaultdict(list)
    for tensor in gguf.tensors.values():
        sizes[tensor.type].append(tensor.nbytes)
    tensor_types = [TensorType(name, len(members), sum(members)) for name, members in sizes.items()]
    tensor_types.sort(key=lambda tensor_type: tensor_type.bytes, reverse=True)
    return replace(_build_report(model, source), tensor_types=tensor_types)


def _build_report(model: str, source: ModelSource) -> InspectReport:
    config = source.model_config
    # The dry runs take memory of their own.
    free_bytes = available_memory()
    unsharded = dry_run_model(source, Ranks())
    matrices = unsharded.distinct_matrices
    max_num_shard = _max_num_shard(source, config.num_heads)
    shards = []
    for num_shard in _LISTED_SHARD_COUNTS:
        if num_shard <= max_num_shard:
            # When the shares are unequal, the last rank has the largest.
            last_rank = unsharded if num_shard == 1 else dry_run_model(source, Ranks(num_shard - 1, num_shard))
            shards.append(_shard_memory(num_shard, last_rank))
    return InspectReport(
        model,
        loads=True,
        model_type=config.model_type,
        weights=_num_weights(matrices),
        bits_per_weight=_bits_per_weight(matrices),
        quantize=unsharded.aliases,
        layers=_group_layers(matrices),
        shard_counts=list(range(1, max_num_shard + 1)),
        shards=shards,
        this_machine=fit_to_machine(unsharded, config, free_bytes),
    )


def _group_layers(matrices: Sequence[MatrixInfo]) -> list[LayerGroup]:
    groups: defaultdict[tuple[str, str], list[MatrixInfo]] = defaultdict(list)
    for matrix in matrices:
        name = re.sub(r"\.\d+\.", ".*.", matrix.prefix)
        groups[name, matrix.format.name].append(matrix)
    return [
        LayerGroup(name, format_name, len(members), _num_weights(members), _bits_per_weight(members))
        for (name, format_name), members in groups.items()
    ]


def _num_weights(matrices: Sequence[MatrixInfo]) -> int:
    return sum(math.prod(matrix.shape) for matrix in matrices)


def _bits_per_weight(matrices: Sequence[MatrixInfo]) -> float:
    stored_bytes = sum(matrix.stored_bytes for matrix in matrices)
    return round(8 * stored_bytes / _num_weights(matrices), 2)


def _max_num_shard(source: ModelSource, num_heads: int) -> int:
    """Returns the largest shard count that loads.

    Shares may be unequal, so every count works until some rank would get nothing, and bisection finds that point.
    """

    def fails(num_shard: int) -> bool:
        try:
            dry_run_model(source, Ranks(0, num_shard))
        except StartupError:
            return True
        return False

    if not fails(num_heads):
        return num_heads
    # The counts start at 1, so the index of the first one that fails equals the last count that works.
    return bisect_left(range(1, num_heads), True, key=fails)


def _shard_memory(num_shard: int, dry_run: DryRunResult) -> ShardMemory:
    groups = [
        WeightGroup(math.prod(matrix.shape), matrix.stored_bytes).shard(matrix.num_local_weights)
        for matrix in dry_run.distinct_matrices
    ]
    block_bytes = kv_cache.block_bytes(dry_run.model, torch.bfloat16, torch.bfloat16)
    # A request holds the blocks that its window reaches back over, and the one that it is filling.
    blocks_per_request = kv_cache.window_blocks(dry_run.model) + 1
    return ShardMemory(
        num_shard=num_shard,
        weight_bytes=weight_bytes(groups) + dry_run.other_bytes,
        cache_bytes_per_token=block_bytes.full // kv_cache.BLOCK_SIZE,
        cache_bytes_per_request=block_bytes.sliding_window * blocks_per_request,
    )
