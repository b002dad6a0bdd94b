"""`text-generation-server inspect`: what a checkpoint holds and needs, from its headers alone."""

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

from text_generation_server.checkpoint.resolve import resolve
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import Matrix, Survey, survey
from text_generation_server.model_loader.from_config import implied_source
from text_generation_server.model_loader.source import Source
from text_generation_server.shard import kv_cache
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.tensors import Header, read_headers

_LISTED_SHARD_COUNTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class LayerGroup:
    """Matrices with one format, and one name but for their layer's and expert's numbers."""

    name: str
    format: str
    matrices: int
    weights: int
    bits_per_weight: float


@dataclass(frozen=True)
class ShardPlan:
    """What the fullest of `num_shard` shards holds."""

    num_shard: int
    weight_bytes: int
    cache_bytes_per_token: int
    # Whatever its length.
    cache_bytes_per_request: int


@dataclass
class Report:
    """The fields of `--json`. Those after `problem` are empty if there is one."""

    model: str
    loads: bool = False
    problem: str | None = None
    from_config: bool = False
    model_type: str | None = None
    weights: int | None = None
    bits_per_weight: float | None = None
    quantize: list[str] = field(default_factory=list)
    layers: list[LayerGroup] = field(default_factory=list)
    shard_counts: list[int] = field(default_factory=list)
    shards: list[ShardPlan] = field(default_factory=list)


def inspect_model(model: str, revision: str | None) -> Report:
    try:
        if config := _lone_config(model):
            return replace(_report(model, implied_source(config)), from_config=True)
        return _report(model, _open(model, revision))
    except StartupError as error:
        return Report(model, problem=str(error))


def _lone_config(model: str) -> Path | None:
    """A JSON file, or the config.json of a folder that holds nothing else."""
    # Unlike Path's, this does not raise for an unknown ~user.
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    with suppress(OSError):
        if path.suffix == ".json" and path.is_file():
            return path
        if [file.name for file in path.iterdir()] == ["config.json"]:
            return path / "config.json"
    return None


def _open(model: str, revision: str | None) -> Source:
    checkpoint, download = resolve(model, revision)
    if download is None:
        return Source.open(checkpoint.folder)
    headers: dict[str, Header] = {}
    for name in checkpoint.weights:
        file = checkpoint.folder / name
        if file.exists():
            headers |= read_headers([file])
        else:
            tensors = download.repository.tensors_in(name, download.commit)
            headers |= {key: Header(file, tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}
    return Source.open(checkpoint.folder, headers)


def _report(model: str, source: Source) -> Report:
    whole = survey(source, Ranks())
    matrices = _distinct(whole)
    groups = defaultdict[tuple[str, str], list[Matrix]](list)
    for matrix in matrices:
        groups[re.sub(r"\.\d+\.", ".*.", matrix.prefix), matrix.format.name].append(matrix)
    most = _most_shards(source)
    # Of unequal shares, the last rank's are the larger.
    surveys = {n: survey(source, Ranks(n - 1, n)) if n > 1 else whole for n in _LISTED_SHARD_COUNTS if n <= most}
    return Report(
        model,
        loads=True,
        model_type=source.config.values["model_type"],
        weights=_weights(matrices),
        bits_per_weight=_bits_per_weight(matrices),
        quantize=whole.aliases,
        layers=[LayerGroup(*key, len(own), _weights(own), _bits_per_weight(own)) for key, own in groups.items()],
        shard_counts=list(range(1, most + 1)),
        shards=[_plan(count, surveyed) for count, surveyed in surveys.items()],
    )


def _distinct(surveyed: Survey) -> list[Matrix]:
    """A tied matrix is held once."""
    return list({matrix.prefix: matrix for matrix in surveyed.matrices}.values())


def _weights(matrices: Sequence[Matrix]) -> int:
    return sum(math.prod(matrix.shape) for matrix in matrices)


def _bits_per_weight(matrices: Sequence[Matrix]) -> float:
    return round(8 * sum(matrix.stored_bytes for matrix in matrices) / _weights(matrices), 2)


def _most_shards(source: Source) -> int:
    """Shares may be unequal, so every count works until some rank would get nothing."""

    def fails(count: int) -> bool:
        try:
            survey(source, Ranks(0, count))
        except StartupError:
            return True
        return False

    heads = source.config.integer("num_attention_heads")
    return bisect_left(range(1, heads), True, key=fails) if fails(heads) else heads


def _plan(count: int, surveyed: Survey) -> ShardPlan:
    held = sum(matrix.stored_bytes * matrix.held // math.prod(matrix.shape) for matrix in _distinct(surveyed))
    lasting, recent = kv_cache.block_bytes(surveyed.model, torch.bfloat16, torch.bfloat16)
    per_request = recent * (kv_cache.window_blocks(surveyed.model) + 1)
    return ShardPlan(count, held + surveyed.other_bytes, lasting // kv_cache.BLOCK_SIZE, per_request)
