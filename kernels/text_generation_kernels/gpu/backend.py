"""The triton back end, which maps each op to its kernel.

No op waits for the device, and no shape depends on a tensor's values, so a decoding step can be a CUDA graph.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, Chunk, CompressorWeights, HyperConnectionGates, RopeStyle, Rotation
from text_generation_kernels.gpu.attention.compressor import compress
from text_generation_kernels.gpu.attention.indexer import indexer_topk
from text_generation_kernels.gpu.attention.metadata import GraphAttentionMetadata, TritonAttentionMetadata
from text_generation_kernels.gpu.attention.paged import paged_attention
from text_generation_kernels.gpu.attention.rope import Operand, rope_and_cache
from text_generation_kernels.gpu.attention.sparse import sparse_attention
from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.embedding import embed
from text_generation_kernels.gpu.gemm.kernel import Gemm
from text_generation_kernels.gpu.gemm.matrix import GpuMatrix, fuse_outputs, stack
from text_generation_kernels.gpu.gemm.pack import pack
from text_generation_kernels.gpu.graphs import Graphs
from text_generation_kernels.gpu.hyper_connections import hc_post, hc_pre
from text_generation_kernels.gpu.moe.experts import FusedExperts
from text_generation_kernels.gpu.moe.routing import route
from text_generation_kernels.gpu.norm import normalize
from text_generation_kernels.gpu.sampling.kernel import sample
from text_generation_kernels.gpu.transfer import upload
from text_generation_kernels.layouts import Layout, Stacked
from text_generation_kernels.moe import Expert, MoEOps, Routing, TopK
from text_generation_kernels.paging import PagedCache


class TritonBackend(Backend):
    """The ops on Triton kernels.

    `device` must be the current device in each thread that calls an op. Under Triton's interpreter it is the CPU.
    """

    name = "triton"
    pads_graphs = True
    compiles_kernels = True
    # A GPU holds expanded keys and values in half the bytes that a CPU does, and loses more by absorbed MLA in prefill.
    max_expanded_kv_elements = 1 << 29

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None, gpu: Gpu | None = None
    ) -> None:
        super().__init__(device, dtype, activation_dtype=dtype)
        self.cache_dtype = cache_dtype or dtype
        self.sample = sample
        self.gpu = gpu or Gpu.current()
        self.graphs = Graphs() if device.type == "cuda" else None
        self._gemm = Gemm(self.gpu, device, exact=dtype == torch.float32)
        self.moe = TritonMoE(device, self._gemm)
        self._is_capturing = False
        # The attention metadata of the graph that is being captured, once its forward pass has asked for it.
        self._graph_metadata: GraphAttentionMetadata | None = None

    def upload(self, values: "array[Any]", dtype: torch.dtype) -> Tensor:
        return upload(values, dtype, self.device)

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> list[GpuMatrix]:
        """Returns one matrix, or several if `weight` is `Stacked` from parts that cannot be fused."""
        if not isinstance(weight, Stacked):
            return [pack(weight, bias, self.device)]
        sizes = [part.shape[0] for part in weight.parts]
        biases = [None] * len(sizes) if bias is None else [part.clone() for part in bias.split(sizes)]
        matrices = []
        for part, part_bias in zip(weight.parts, biases, strict=True):
            matrices += self.pack_matrix(part, part_bias)
        return fuse_outputs(matrices)

    def pack_heads(self, weights: Sequence[Layout]) -> list[GpuMatrix]:
        """Stacks neighbouring heads of one format. A head with a permutation needs its own activations, so is alone."""
        heads = [pack(weight, None, self.device) for weight in weights]
        neighbours = groupby(heads, lambda head: head.stack_key if head.permutation is None else id(head))
        return [stack(list(group)) for _, group in neighbours]

    def build_attention_metadata(self, chunks: Sequence[Chunk]) -> TritonAttentionMetadata:
        if not self._is_capturing:
            return TritonAttentionMetadata(chunks, self.device)
        if self._graph_metadata is None:
            self._graph_metadata = GraphAttentionMetadata(chunks, self.device)
        if list(chunks) != list(self._graph_metadata.chunks):
            raise RuntimeError("A forward pass that attends over other chunks than its batch's cannot be captured")
        return self._graph_metadata

    def capture(self, run: Callable[[], object]) -> Callable[[TritonAttentionMetadata], None] | None:
        if self.graphs is None:
            return None
        self._is_capturing = True
        try:
            # This eager run compiles the kernels. It also allocates the split-KV plans outside the graphs' memory pool,
            # where an earlier kernel of the graph could overwrite them.
            run()
            replay_graph = self.graphs.capture(run)
            graph_metadata = self._graph_metadata
        finally:
            self._is_capturing = False
            self._graph_metadata = None

        def replay(metadata: TritonAttentionMetadata) -> None:
            if graph_metadata is not None:
                graph_metadata.refill(metadata.chunks)
            replay_graph()

        return replay

    def embed(self, ids: Tensor, matrix: Sequence[GpuMatrix]) -> Tensor:
        (table,) = matrix
        return embed(self.gpu, ids, table, self.dtype)

    def linear(self, x: Tensor, matrix: Sequence[GpuMatrix]) -> Tensor:
        return self._gemm.linear(x, matrix)

    def linear_by_head(self, x: Tensor, matrices: Sequence[GpuMatrix]) -> Tensor:
        num_tokens, num_heads, _ = x.shape
        out = x.new_empty(num_tokens, num_heads, matrices[0].num_outputs)
        first_head = 0
        for matrix in matrices:
            heads = slice(first_head, first_head + matrix.num_matrices)
            self._gemm.batched(x[:, heads], matrix, out[:, heads])
            first_head = heads.stop
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return normalize(x, weight, None, eps, residual)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return normalize(x, weight, bias, eps, None)

    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        return hc_pre(streams, logits, gates)

    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        hc_post(streams, y, mixing)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        rope_and_cache(Rotation(cos, sin, style), None, Operand(x, rotate=True))

    def write_cache(self, x: Tensor, slot_mapping: Tensor, cache: Tensor) -> None:
        rope_and_cache(None, slot_mapping, Operand(x, rotate=False, cache=cache))

    def apply_rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rotation: Rotation,
        slot_mapping: Tensor,
        caches: Sequence[Tensor],
    ) -> None:
        key_cache, value_cache = caches
        rope_and_cache(
            rotation,
            slot_mapping,
            Operand(queries, rotate=True),
            Operand(keys, rotate=True, cache=key_cache),
            Operand(values, rotate=False, cache=value_cache),
        )

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: TritonAttentionMetadata,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        return paged_attention(self.gpu, queries, keys, values, metadata, scale, window)

    def compress(
        self, projections: PagedCache, compressor: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        compress(projections, compressor, rotation, entries)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, top_k: int) -> Tensor:
        return indexer_topk(self.gpu, queries, weights, keys, top_k)

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        v_head_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return sparse_attention(self.gpu, queries, sources, v_head_dim, scale, sinks)


class TritonMoE(MoEOps):
    """The triton back end's fused MoE."""

    def __init__(self, device: torch.device, gemm: Gemm) -> None:
        self._device = device
        self._gemm = gemm

    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> GpuMatrix:
        return pack(weight, bias, self._device)

    def pack_experts(
        self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf
    ) -> FusedExperts:
        return FusedExperts(routed, shared, swiglu_limit, self._device)

    def pack_routing(self, routing: Routing) -> Routing:
        return routing if routing.bias is None else replace(routing, bias=routing.bias.to(self._device))

    def route(self, logits: Tensor, routing: Routing, ids: Tensor | None = None) -> TopK:
        return route(logits, routing, ids)

    def experts(self, x: Tensor, experts: FusedExperts, topk: TopK | None) -> Tensor:
        return experts(self._gemm, x, topk)
