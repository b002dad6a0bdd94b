"""Grouped-query attention, which caches keys and values."""

from dataclasses import dataclass

from torch import Tensor

from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import Rotary
from text_generation_server.system.errors import StartupError


def scaled(indices: range, width: int) -> range:
    """The rows or columns of some heads."""
    return range(indices.start * width, indices.stop * width)


def share_heads(ranks: Ranks, heads: int, key_heads: int) -> tuple[range, range]:
    """This rank's query heads, and their key heads. With too few key heads to go round, several ranks hold each."""
    if ranks.world_size > heads:
        raise StartupError(f"--num-shard {ranks.world_size} is more than the model's {heads} attention heads")
    group = heads // key_heads
    if ranks.world_size <= key_heads:
        own = ranks.shard_range(key_heads)
        return scaled(own, group), own
    key_head = ranks.rank * key_heads // ranks.world_size
    peers = [rank for rank in range(ranks.world_size) if rank * key_heads // ranks.world_size == key_head]
    own = Ranks(peers.index(ranks.rank), len(peers)).shard_range(group)
    return range(key_head * group + own.start, key_head * group + own.stop), range(key_head, key_head + 1)


@dataclass(frozen=True)
class AttentionShape:
    hidden: int
    heads: int
    key_heads: int
    width: int
    qkv_bias: bool
    output_bias: bool
    # If each head's query and key are normalised before they are rotated.
    head_norm_eps: float | None


class Attention:
    def __init__(self, build: Builder, prefix: str, rotary: Rotary, shape: AttentionShape, window: int | None) -> None:
        hidden, heads, key_heads, width = shape.hidden, shape.heads, shape.key_heads, shape.width
        own_heads, own_key_heads = share_heads(build.ranks, heads, key_heads)
        queries, keys = scaled(own_heads, width), scaled(own_key_heads, width)
        self.qkv_proj = build.columns(
            [
                (f"{prefix}.q_proj", (heads * width, hidden), queries),
                (f"{prefix}.k_proj", (key_heads * width, hidden), keys),
                (f"{prefix}.v_proj", (key_heads * width, hidden), keys),
            ],
            shape.qkv_bias,
        )
        self.o_proj = build.row(f"{prefix}.o_proj", (hidden, heads * width), queries, shape.output_bias)
        eps = shape.head_norm_eps
        self.head_norms = [] if eps is None else [RMSNorm(build, f"{prefix}.{x}_norm", width, eps) for x in "qk"]
        self.kv_cache_specs = [KVCacheSpec(len(own_key_heads), width)] * 2
        self._head_counts = [len(own_heads), len(own_key_heads), len(own_key_heads)]
        self._backend, self._ranks, self._rotary = build.backend, build.ranks, rotary
        self._width, self._window = width, window

    def __call__(self, x: Tensor, cache: LayerKVCache, step: ForwardBatch) -> Tensor:
        ops, (keys, values) = self._backend, cache
        qkv = ops.linear(x, self.qkv_proj).view(x.shape[0], -1, self._width)
        q, k, v = qkv.split_with_sizes(self._head_counts, 1)
        for norm, part in zip(self.head_norms, (q, k), strict=False):
            part[:] = norm(part.flatten(0, 1)).view_as(part)
        self._rotary(q, k, v, cache, step)
        heads = ops.attention(
            q, keys, values, step.shared(ForwardBatch.build_attention_metadata), self._width**-0.5, self._window
        )
        return self._ranks.all_reduce(ops.linear(heads.flatten(1), self.o_proj))
