"""Decides whether a shard's routed experts stay in memory or on disk, and divides its memory in the second case."""

from bisect import bisect_right
from dataclasses import dataclass

from rich.filesize import decimal

from text_generation_server.checkpoint.memory import DEFAULT_STEP_TOKENS, kv_cache_budget
from text_generation_server.system.errors import StartupError

# A running shard needs this much beside its weights to hold them all, for a small step and a small KV cache.
_IN_MEMORY_HEADROOM_BYTES = 600 * 10**6
# This is for logits, the kernels' scratch memory, the router's requests, and the code of the libraries.
_FIXED_BYTES = 256 << 20
# A store that holds every expert takes about this multiple of their size.
_STORE_OVERHEAD = 1.1
# A token's activations are about this many float32s for each attention head, and for each hidden unit.
_FLOATS_PER_HEAD = 1500
_FLOATS_PER_HIDDEN_UNIT = 10
# MLA's expanded form takes about this much for each head and each token of context, up to the back ends' limit.
_EXPANDED_BYTES_PER_HEAD = 1800
_MAX_EXPANDED_BYTES = 512 << 20

# The context gets this share of the spare memory, or up to the larger share if that makes it a useful length.
_CONTEXT_SHARE = 0.15
_MAX_CONTEXT_SHARE = 0.35
_USEFUL_CONTEXT_TOKENS = 8192
_MIN_CONTEXT_TOKENS = 512
# A step gets up to this share of the spare memory.
_STEP_SHARE = 0.25
_STEP_TOKENS = (8192, 4096, 2048, 1024, 512, 256)


@dataclass(frozen=True)
class ShardWeights:
    """The memory that one rank's weights take."""

    # Everything but the routed experts.
    resident_bytes: int
    expert_bytes: int
    # The size in the files of what this rank reads to get all its experts.
    stored_expert_bytes: int
    largest_expert_bytes: int
    # What a thread needs while it reads and packs one of an expert's matrices.
    read_bytes: int
    # The most that loading the resident weights takes at any moment, with the buffers that they are read into.
    peak_load_bytes: int


@dataclass(frozen=True)
class ShardNeeds:
    """What decides the memory that one rank needs beside its weights."""

    hidden_size: int
    num_local_heads: int
    kv_bytes_per_token: int
    # The least KV cache that the model can run with, beyond its bytes per token.
    min_sliding_window_bytes: int = 0

    def step_bytes(self, num_tokens: int) -> int:
        return 4 * num_tokens * (_FLOATS_PER_HEAD * self.num_local_heads + _FLOATS_PER_HIDDEN_UNIT * self.hidden_size)

    def kv_cache_bytes(self, num_tokens: int) -> int:
        full_bytes = num_tokens * self.kv_bytes_per_token
        # Sliding-window blocks take up to half of a KV cache.
        return 2 * max(full_bytes, self.min_sliding_window_bytes) if self.min_sliding_window_bytes else full_bytes

    def context_bytes(self, num_tokens: int) -> int:
        """Returns the size of a KV cache of `num_tokens`, and of what attention makes from it in a step."""
        expanded_bytes = min(num_tokens * self.num_local_heads * _EXPANDED_BYTES_PER_HEAD, _MAX_EXPANDED_BYTES)
        return self.kv_cache_bytes(num_tokens) + expanded_bytes


@dataclass(frozen=True)
class Requested:
    """What the flags ask of one rank. None leaves the choice open."""

    expert_cache_bytes: int | None = None
    step_tokens: int | None = None
    # The KV cache must hold `min_kv_tokens`, and has no use for more than `max_kv_tokens`.
    min_kv_tokens: int | None = None
    max_kv_tokens: int | None = None
    longest_request: int | None = None


@dataclass(frozen=True)
class DiskPlan:
    """How a rank whose routed experts stay on disk divides its memory."""

    expert_cache_bytes: int
    kv_cache_bytes: int
    step_tokens: int
    # What is left for the kernel to cache the files in.
    page_cache_bytes: int


def fits_in_memory(weights: ShardWeights, free_bytes: int) -> bool:
    """`free_bytes` is what is free once the shard has started, and before it has read any weights."""
    running_bytes = weights.resident_bytes + weights.expert_bytes + _IN_MEMORY_HEADROOM_BYTES
    return max(running_bytes, weights.peak_load_bytes) <= free_bytes


def plan_experts(weights: ShardWeights, needs: ShardNeeds, requested: Requested, free_bytes: int) -> DiskPlan | None:
    """Returns None if all the weights are to be in memory. It refuses a model that cannot run in either way."""
    if not weights.expert_bytes:
        return None
    may_be_in_memory = requested.expert_cache_bytes is None and fits_in_memory(weights, free_bytes)
    beside_weights = free_bytes - weights.resident_bytes - weights.expert_bytes
    kv_budget = kv_cache_budget(beside_weights, requested.step_tokens or DEFAULT_STEP_TOKENS, needs.hidden_size)
    if may_be_in_memory and needs.kv_cache_bytes(requested.min_kv_tokens or 0) <= kv_budget:
        return None

    one_expert = weights.largest_expert_bytes + weights.read_bytes
    spare = free_bytes - weights.resident_bytes - _FIXED_BYTES - one_expert
    kv_tokens = _choose_kv_tokens(needs, requested, spare)
    # Each step of a prompt reads all that is not cached, so the less of the experts are cached, the longer it is.
    cached_bytes = spare if requested.expert_cache_bytes is None else min(spare, requested.expert_cache_bytes)
    uncached_share = max(1 - cached_bytes / weights.expert_bytes, 0)
    step_tokens = requested.step_tokens or _choose_step_tokens(needs, spare, uncached_share)
    # A step cannot have more tokens than the KV cache holds.
    step_bytes = needs.step_bytes(min(step_tokens, requested.max_kv_tokens or step_tokens))
    left = spare - needs.context_bytes(kv_tokens) - step_bytes
    if left < 0 or weights.peak_load_bytes > free_bytes:
        if may_be_in_memory:
            # A flag asks for too long a context, and the sizing of the KV cache will name it.
            return None
        needed = max(free_bytes - left, weights.peak_load_bytes)
        raise StartupError(
            f"The model is too big even with its routed experts on disk: each shard needs {decimal(needed)} of memory, "
            f"with {decimal(free_bytes)} free. That is for {decimal(weights.resident_bytes)} of other weights, "
            f"a KV cache of {kv_tokens} tokens (--max-total-tokens, or another limit on tokens) "
            f"and a step of {step_tokens} (--max-batch-prefill-tokens)"
        )

    available = one_expert + left
    cache_bytes = available if requested.expert_cache_bytes is None else min(available, requested.expert_cache_bytes)
    store_bytes = max(min(cache_bytes, int(weights.expert_bytes * _STORE_OVERHEAD)), one_expert)
    # The KV cache and the page cache share what the store leaves. A longer context may also expand to more.
    half_unused = max(available - store_bytes - _MAX_EXPANDED_BYTES, 0) // 2
    return DiskPlan(cache_bytes, needs.kv_cache_bytes(kv_tokens) + half_unused, step_tokens, half_unused)


def _choose_kv_tokens(needs: ShardNeeds, requested: Requested, spare_bytes: int) -> int:
    def most_tokens_in(share: float) -> int:
        return bisect_right(range(1, max(spare_bytes, 1)), share * spare_bytes, key=needs.context_bytes)

    useful = min(_USEFUL_CONTEXT_TOKENS, most_tokens_in(_MAX_CONTEXT_SHARE))
    by_share = most_tokens_in(_CONTEXT_SHARE)
    # Beyond one whole context, memory does more good in the expert cache.
    wanted = max(min(by_share, requested.longest_request or by_share), useful, _MIN_CONTEXT_TOKENS)
    return max(min(wanted, requested.max_kv_tokens or wanted), requested.min_kv_tokens or 0)


def _choose_step_tokens(needs: ShardNeeds, spare_bytes: int, uncached_share: float) -> int:
    for num_tokens in _STEP_TOKENS:
        share = _STEP_SHARE * (uncached_share if num_tokens > DEFAULT_STEP_TOKENS else 1)
        if needs.step_bytes(num_tokens) <= share * spare_bytes:
            break
    return num_tokens
