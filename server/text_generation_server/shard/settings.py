"""A shard's configuration, which the launcher builds from its flags and hands over as JSON.

This module needs no third-party package: the launcher imports it without torch, and the GPU tests with torch alone.
"""

import json
import signal
from dataclasses import asdict, dataclass, field, fields
from enum import EnumType, StrEnum
from pathlib import Path
from typing import Any, Self, get_args

from text_generation_server.checkpoint.memory import DEFAULT_STEP_TOKENS
from text_generation_server.checkpoint.quant_config import Quantize

MAX_DRAFT_TOKENS = 32
DEFAULT_PREFIX_CACHE_BYTES = 10 * 10**9
# With this signal, the launcher asks a shard to finish writing its prefix cache to disk, and to exit.
FLUSH_SIGNAL = signal.SIGUSR1
# These fields of `ShardConfig` concern only a host's own memory and disks.
HOST_FIELDS = ("max_prompt_tokens", "expert_cache_size", "prefix_cache_dir", "prefix_cache_size")


class Dtype(StrEnum):
    """The precision of the computation. Each value is the name of a torch dtype."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class KVCacheDtype(StrEnum):
    """The FP8 format of a quantised KV cache."""

    FP8_E4M3FN = "fp8_e4m3fn"
    FP8_E5M2 = "fp8_e5m2"


class BackendName(StrEnum):
    """The kernel back end. With `auto`, the shard chooses one for its device."""

    AUTO = "auto"
    CPU = "cpu"
    TRITON = "triton"
    REFERENCE = "reference"


@dataclass(frozen=True, kw_only=True)
class ShardConfig:
    """The engine settings that every rank of a model shares.

    The launcher fills each field from the flag of the same name, which `launcher/args/flags.py` describes, and has
    checked the value. A host whose config differs from node 0's cannot join, unless only `HOST_FIELDS` differ.
    """

    max_batch_prefill_tokens: int | None = None
    max_concurrent_requests: int = 128
    max_batch_total_tokens: int | None = None
    max_total_tokens: int | None = None
    # The value of --max-input-tokens. The router enforces it, and a shard only leaves room for such a prompt.
    max_prompt_tokens: int | None = None
    speculate: int = 0
    quantize: Quantize | None = None
    dtype: Dtype | None = None
    backend: BackendName = BackendName.AUTO
    device: str | None = None
    kv_cache_dtype: KVCacheDtype | None = None
    cuda_graphs: tuple[int, ...] | None = None
    cuda_memory_fraction: float | None = None
    expert_parallel: bool = False
    # In bytes, for all the shards of a host together.
    expert_cache_size: int | None = None
    prefix_cache_dir: Path | None = None
    # In bytes, for all the shards of a host together.
    prefix_cache_size: int | None = None
    # A factor on `cuda_memory_fraction`. It has no flag, and comes from TGI's variable TGI_WIGGLE_ROOM.
    wiggle_room: float = 0.9

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = _as_declared_type(getattr(self, declared.name), declared.type)
            object.__setattr__(self, declared.name, value)

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step."""
        return self.max_batch_prefill_tokens or DEFAULT_STEP_TOKENS

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class ShardEndpoint:
    """The addresses at which one rank listens for the router."""

    uds_path: Path
    # A rank on another host than the router also listens here.
    tcp_address: str | None = None
    # The bearer token that the router must present.
    token: str | None = field(default=None, repr=False)


def _as_declared_type(value: Any, annotation: Any) -> Any:
    """Restores the types that JSON lacks: a list becomes a tuple, and a string becomes its field's enum or path."""
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, str):
        for member_type in (annotation, *get_args(annotation)):
            if isinstance(member_type, EnumType) or member_type is Path:
                return member_type(value)
    return value
