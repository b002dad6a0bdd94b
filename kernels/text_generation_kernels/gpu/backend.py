"""The ops on Triton kernels. None of them waits for the device, and no shape depends on a tensor's values."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, Chunk, CompressorWeights, HyperConnectionGates, RopeStyle, Rotation
from text_generation_kernels.gpu import norm
from text_generation_kernels.gpu.attention import compressor, indexer
from text_generation_kernels.gpu.attention import paged as attention
from text_generation_kernels.gpu.attention.kv_cache import Move, move
from text_generation_kernels.gpu.attention.metadata import RecordedSpans, Spans, pinned
from text_generation_kernels.gpu.attention.sparse import sparse_attention
from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.gemm import dequant
from text_generation_kernels.gpu.gemm import pack as matrix
from text_generation_kernels.gpu.gemm.kernel import Products
from text_generation_kernels.gpu.gemm.pack import Matrix
from text_generation_kernels.gpu.graphs import Graphs
from text_generation_kernels.gpu.hyper_connections import read_streams, write_streams
from text_generation_kernels.gpu.moe.experts import Experts
from text_generation_kernels.gpu.moe.routing import route
from text_generation_kernels.gpu.sampling import kernel
from text_generation_kernels.layouts import Layout, Stacked
from text_generation_kernels.moe import Expert, MoEOps, Routing, TopK
from text_generation_kernels.paging import PagedCache


class TritonBackend(Backend):
    """`device` must be the current one in each thread that calls an op. Under the interpreter it is the CPU."""

    name = "triton"
    pads_graphs = True
    compiles_kernels = True
    # A GPU holds them in half the bytes that a CPU does, and loses more by absorbing.
    max_expanded_kv_elements = 1 << 29

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None, gpu: Gpu | None = None
    ) -> None:
        super().__init__(device, dtype, activation_dtype=dtype)
        self.cache_dtype = cache_dtype or dtype
        self.sample = partial(kernel.sample, upload=self.upload)
        self.gpu = gpu or Gpu.current()
        self.graphs = Graphs() if device.type == "cuda" else None
        self._products = Products(self.gpu, device, exact=dtype == torch.float32)
        self.moe = TritonMoE(self, self._products)
        # While recording: the pass's spans, once it has packed them.
        self._recorded: list[RecordedSpans] | None = None

    def upload(self, values: "array[Any]", dtype: torch.dtype) -> Tensor:
        return pinned(values, dtype, self.device).to(self.device, non_blocking=True)

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> list[Matrix]:
        if not isinstance(weight, Stacked):
            return [matrix.pack(weight, bias, self.device)]
        sizes = [part.shape[0] for part in weight.parts]
        biases = [None] * len(sizes) if bias is None else [part.clone() for part in bias.split(sizes)]
        pairs = zip(weight.parts, biases, strict=True)
        return matrix.join_outputs([packed for pair in pairs for packed in self.pack_matrix(*pair)])

    def pack_heads(self, weights: Sequence[Layout]) -> list[Matrix]:
        heads = [matrix.pack(weight, None, self.device) for weight in weights]
        runs = groupby(heads, lambda head: head.kind if head.order is None else id(head))
        return [matrix.stack(list(run)) for _, run in runs]

    def build_attention_metadata(self, spans: Sequence[Chunk]) -> Spans:
        if self._recorded is None:
            return Spans(spans, self.device)
        if not self._recorded:
            self._recorded.append(RecordedSpans(spans, self.device))
        if list(spans) != list(self._recorded[0].spans):
            raise RuntimeError("A pass that attends over other spans than its step's cannot be recorded")
        return self._recorded[0]

    def capture(self, run: Callable[[], object]) -> Callable[[Spans], None] | None:
        if self.graphs is None:
            return None
        self._recorded = recorded = list[RecordedSpans]()
        try:
            # This also allocates the plans. In the graphs' pool, they could lie where an earlier kernel writes.
            run()
            replay_graph = self.graphs.capture(run)
        finally:
            self._recorded = None

        def replay(spans: Spans) -> None:
            for own in recorded:
                own.refill(spans.spans)
            replay_graph()

        return replay

    def embed(self, ids: Tensor, matrix: Sequence[Matrix]) -> Tensor:
        (whole,) = matrix
        return dequant.embed(self.gpu, ids, whole, self.dtype)

    def linear(self, x: Tensor, matrix: Sequence[Matrix]) -> Tensor:
        return self._products.linear(x, matrix)

    def linear_by_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        out, first = x.new_empty(*x.shape[:2], matrices[0].outputs), 0
        for run in matrices:
            self._products.by_head(x[:, first : first + run.count], run, out[:, first : first + run.count])
            first += run.count
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return norm.normalize(x, weight, None, eps, residual)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return norm.normalize(x, weight, bias, eps, None)

    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        return read_streams(streams, logits, gates)

    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        write_streams(streams, y, mixing)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        move(Rotation(cos, sin, style), None, Move(x, True, None))

    def write_cache(self, x: Tensor, slots: Tensor, cache: Tensor) -> None:
        move(None, slots, Move(x, False, cache))

    def apply_rope_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation, slots: Tensor, caches: Sequence[Tensor]
    ) -> None:
        moves = Move(queries, True, None), Move(keys, True, caches[0]), Move(values, False, caches[1])
        move(rotation, slots, *moves)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float, window: int | None = None
    ) -> Tensor:
        return attention.attention(self.gpu, queries, keys, values, spans, scale, window)

    def compress(
        self, projections: PagedCache, pooling: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        compressor.compress(projections, pooling, rotation, entries)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, count: int) -> Tensor:
        return indexer.select_rows(self.gpu, queries, weights, keys, count)

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        value_width: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return sparse_attention(self.gpu, queries, sources, value_width, scale, sinks)


class TritonMoE(MoEOps):
    """The triton back end's fused MoE."""

    def __init__(self, backend: TritonBackend, products: Products) -> None:
        self._backend, self._products = backend, products

    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> list[Matrix]:
        return self._backend.pack_matrix(weight, bias)

    def pack_experts(self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf) -> Experts:
        return Experts(routed, shared, swiglu_limit, self._backend.device)

    def pack_routing(self, routing: Routing) -> Routing:
        return routing if routing.bias is None else replace(routing, bias=routing.bias.to(self._backend.device))

    def route(self, logits: Tensor, routing: Routing, ids: Tensor | None = None) -> TopK:
        return route(logits, routing, ids)

    def experts(self, x: Tensor, experts: Experts, topk: TopK | None) -> Tensor:
        return experts(self._products, x, topk)
