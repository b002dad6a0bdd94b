"""Estimates the memory that a model takes: its weights, and the headroom that each shard needs beside them.

The launcher describes the weights from the sizes of the files, and `inspect` from the tensors' headers.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from text_generation_server.checkpoint.quant_config import Quantize

# The bits of a code and of its share of a scale, under each `--quantize` that works while loading. A test compares
# them with the quantisers. FP8 has one scale for 128 × 128 codes, which is too little to count.
BITS_PER_WEIGHT = {Quantize.FP8: 8.0, Quantize.INT8: 8.5, Quantize.INT4: 4.5}
# Every `--quantize` makes the output head int8.
_HEAD_BITS_PER_WEIGHT = BITS_PER_WEIGHT[Quantize.INT8]

# The least that a shard needs beside its weights, for Python, torch, a small step and a small KV cache.
MIN_SHARD_HEADROOM_BYTES = 10**9
# With its experts on disk, a shard shrinks its steps and caches to fit. It makes its own, exact check.
MIN_SHARD_HEADROOM_ON_DISK_BYTES = 5 * 10**8
# The tokens in a step, unless a flag or a plan for experts on disk says otherwise.
DEFAULT_STEP_TOKENS = 1024
# A step needs a fixed part, for logits and expanded attention, and some float32 hidden states for each token.
_STEP_FIXED_BYTES = 768 << 20
_STEP_HIDDEN_STATES_PER_TOKEN = 32
_FLOAT32_BYTES = 4
# The KV cache gets this fraction of the memory that a step leaves free.
_KV_CACHE_FRACTION = 0.9


@dataclass(frozen=True)
class WeightGroup:
    """Some of a model's weights that `--quantize` treats alike: one matrix, or all the matrices of a kind."""

    num_weights: int
    # Weights stay in memory as they are stored, whatever `--dtype` says.
    stored_bytes: int
    # None for weights that `--quantize` leaves as they are.
    quantized_as: Literal["linear", "head"] | None = None

    def shard(self, num_weights: int) -> Self:
        """Returns the part of the group that a rank with `num_weights` of its weights holds."""
        return replace(self, num_weights=num_weights, stored_bytes=self.stored_bytes * num_weights // self.num_weights)

    def memory_bytes(self, quantize: Quantize | None) -> float:
        if quantize not in BITS_PER_WEIGHT or self.quantized_as is None:
            return self.stored_bytes
        bits = _HEAD_BITS_PER_WEIGHT if self.quantized_as == "head" else BITS_PER_WEIGHT[quantize]
        return self.num_weights * bits / 8


def weight_bytes(groups: Iterable[WeightGroup], quantize: Quantize | None = None) -> int:
    """Returns the memory that the weights take once they are loaded with `--quantize`."""
    return round(sum(group.memory_bytes(quantize) for group in groups))


def groups_from_file_size(
    file_bytes: int, dtype: str, *, vocab_size: int, hidden_size: int, tie_word_embeddings: bool
) -> list[WeightGroup]:
    """Divides an unquantised checkpoint into its embedding, its output head and its linear layers.

    This needs no headers, so the estimate is the same before a download and after it.
    """
    itemsize = 4 if dtype == "float32" else 2
    embedding_weights = min(vocab_size * hidden_size, file_bytes // itemsize)
    embedding_bytes = embedding_weights * itemsize
    # A tied head is not stored, but `--quantize` gives it a quantised copy of the embedding.
    head_bytes = 0 if tie_word_embeddings else min(embedding_bytes, file_bytes - embedding_bytes)
    linear_bytes = file_bytes - embedding_bytes - head_bytes
    return [
        WeightGroup(embedding_weights, embedding_bytes),
        WeightGroup(embedding_weights, head_bytes, "head"),
        WeightGroup(linear_bytes // itemsize, linear_bytes, "linear"),
    ]


def min_host_bytes(
    model_bytes: int, num_local_shards: int, num_hosts: int, headroom_bytes: int = MIN_SHARD_HEADROOM_BYTES
) -> int:
    """Returns the least memory with which a host can run its shards. Hosts hold equal shares of the weights."""
    return model_bytes // num_hosts + num_local_shards * headroom_bytes


def kv_cache_budget(free_bytes: int, max_batch_prefill_tokens: int, hidden_size: int) -> int:
    """Returns how much of a loaded shard's free memory the KV cache may take, where no profile run measures it."""
    bytes_per_token = _STEP_HIDDEN_STATES_PER_TOKEN * hidden_size * _FLOAT32_BYTES
    step_bytes = _STEP_FIXED_BYTES + max_batch_prefill_tokens * bytes_per_token
    # The estimate is generous, so on a small machine it may claim only half of the memory.
    reserved_bytes = min(step_bytes, free_bytes // 2)
    return int((free_bytes - reserved_bytes) * _KV_CACHE_FRACTION)
