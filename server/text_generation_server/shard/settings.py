"""What the launcher asks of a shard. The launcher has checked the values, and nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ShardConfig:
    """The settings that every rank of a model shares. Each field has the name of its launcher flag."""

    max_batch_prefill_tokens: int = 1024
    max_concurrent_requests: int = 128
    max_batch_total_tokens: int | None = None
    max_total_tokens: int | None = None
    speculate: int = 0
    quantize: str | None = None
    dtype: str | None = None
    backend: str = "auto"
    device: str | None = None
    kv_cache_dtype: str | None = None
    cuda_graphs: tuple[int, ...] | None = None
    cuda_memory_fraction: float | None = None
    expert_parallel: bool = False
    # The share of a GPU's memory that may be used, from TGI's variable TGI_WIGGLE_ROOM.
    wiggle_room: float = 0.9


@dataclass(frozen=True)
class ShardEndpoint:
    """Where one rank listens for the router."""

    uds_path: Path
    # A rank on another host than the router also listens here.
    tcp_address: str | None = None
    # The bearer token that the router must present.
    token: str | None = field(default=None, repr=False)
