"""What the launcher asks of a shard. It has checked the values."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Limits:
    max_batch_prefill_tokens: int
    max_concurrent_requests: int
    max_batch_total_tokens: int | None = None
    max_total_tokens: int | None = None


@dataclass(frozen=True)
class Settings:
    folder: Path
    uds_path: Path
    quantize: str | None
    dtype: str | None
    backend: str
    device: str | None
    limits: Limits
    kv_cache_dtype: str | None = None
    cuda_graphs: tuple[int, ...] | None = None
    cuda_memory_fraction: float | None = None
    expert_parallel: bool = False
    # The router may allow drafts.
    speculates: bool = False
    # Where a shard on another host than the router's also listens, and what the router must present there.
    tcp_address: str | None = None
    token: str | None = field(default=None, repr=False)
