"""The lightning indexer of DeepSeek-V3.2 and V4, which chooses the cached rows that a token attends to.

It is whole on every rank, so that all heads see the same rows with no collective.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from text_generation_kernels.backend import Rotation
from text_generation_kernels.paging import PagedCache
from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.builder import Builder


@dataclass(frozen=True)
class IndexShape:
    heads: int
    width: int
    # How many rows a token attends to.
    count: int

    @classmethod
    def read(cls, config: Config, rope: int) -> Self:
        shape = cls(*map(config.integer, ("index_n_heads", "index_head_dim", "index_topk")))
        if shape.width < rope:
            raise config.refusal("index_head_dim", f"must be at least qk_rope_head_dim ({rope})")
        return shape


class Indexer:
    def __init__(
        self, build: Builder, prefix: str, hidden: int, query_rank: int, shape: IndexShape, turned: slice
    ) -> None:
        """`turned` is the part of a head that is rotated. The keys are the caller's to make."""
        self._backend, self.shape, self._turned = build.backend, shape, turned
        self.wq_b = build.replicated(f"{prefix}.wq_b", (shape.heads * shape.width, query_rank))
        self.weights_proj = build.as_stored.replicated(f"{prefix}.weights_proj", (shape.heads, hidden))

    def __call__(self, x: Tensor, query_latent: Tensor, rotation: Rotation, keys: PagedCache) -> Tensor:
        """DeepSeek also scales the scores, and turns queries and keys by a Hadamard matrix. Neither changes a rank."""
        ops = self._backend
        queries = ops.linear(query_latent, self.wq_b).view(x.shape[0], self.shape.heads, -1)
        ops.apply_rope(queries[..., self._turned], *rotation)
        return ops.indexer_topk(queries, ops.linear(x, self.weights_proj), keys, self.shape.count)
