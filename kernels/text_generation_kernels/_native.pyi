"""Type stubs of the Rust extension, whose source is kernels/cpu/src/python. An op writes its result to `out`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from text_generation_kernels.backend import CompressorWeights, HyperConnectionGates, RopeStyle, Rotation
from text_generation_kernels.cpu.unpacked import QuantizedMatrix
from text_generation_kernels.moe import TopK
from text_generation_kernels.paging import PagedCache

def instruction_sets() -> list[str]: ...

class PackedMatrix:
    """A weight matrix that is packed for GEMM."""

    @property
    def nbytes(self) -> int: ...

class Codebook:
    """A packed codebook. `codes` holds the index in `table` of each item of each vector."""

    def __init__(self, codes: Tensor, table: Sequence[int]) -> None: ...

class Experts:
    """The experts of one MoE layer. Each is its gate, up and down projections."""

    def __init__(
        self, routed: Sequence[Sequence[PackedMatrix]], shared: Sequence[PackedMatrix] | None, swiglu_limit: float
    ) -> None: ...

class Routing:
    """The routing rule of one MoE layer."""

    def __init__(
        self,
        scoring: str,
        bias: list[float] | None,
        groups: int,
        kept_groups: int,
        group_score_terms: int,
        normalize: bool,
        scale: float,
    ) -> None: ...

class AttentionMetadata:
    """The attention metadata of one step. Each chunk is its start, its length and its block table."""

    def __init__(self, chunks: Sequence[tuple[int, int, Sequence[int]]]) -> None: ...

class Graph:
    """A captured graph: a sequence of native ops that can be run again without Python."""

class Engine:
    """The native kernels, with their threads and their capture state."""

    NUM_PREFETCH_STRATEGIES: int
    def __init__(self, instruction_set: str, threads: int, exact: bool) -> None: ...

    # Packing and GEMM.
    def pack_dense(self, weight: Tensor, bias: list[float] | None) -> PackedMatrix: ...
    def pack_quantized(self, weight: QuantizedMatrix, bias: list[float] | None) -> PackedMatrix: ...
    def linear(self, x: Tensor, parts: Sequence[PackedMatrix], out: Tensor) -> None: ...
    def linear_split_k(self, x: Tensor, slices: Sequence[PackedMatrix], out: Tensor) -> None: ...
    def linear_by_head(self, x: Tensor, matrices: Sequence[PackedMatrix], out: Tensor) -> None: ...

    # MoE.
    def route(self, logits: Tensor, routing: Routing, given_ids: Tensor | None, out: TopK) -> None: ...
    def experts(self, x: Tensor, experts: Experts, topk: TopK | None, out: Tensor) -> None: ...

    # Look-ups, norms, hyper-connections and RoPE.
    def embed(self, ids: Tensor, matrix: PackedMatrix, out: Tensor) -> None: ...
    def gather_rows(self, ids: Tensor, table: Tensor, out: Tensor) -> None: ...
    def concat(self, parts: Sequence[Tensor], out: Tensor) -> None: ...
    def rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None: ...
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None: ...
    def hc_pre(
        self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates, out: Tensor, mixing: Tensor
    ) -> None: ...
    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None: ...
    def rope_cos_sin(
        self, positions: Tensor, back: int, frequencies: Tensor, amplitude: float, out: tuple[Tensor, Tensor]
    ) -> None: ...
    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None: ...

    # The KV cache and attention.
    def write_cache(self, x: Tensor, slot_mapping: Tensor, cache: Tensor) -> None: ...
    def attention(
        self,
        queries: Tensor,
        caches: tuple[Tensor, Tensor],
        metadata: AttentionMetadata,
        scale: float,
        window: int | None,
        out: Tensor,
    ) -> None: ...
    def compress(
        self, projections: PagedCache, weights: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None: ...
    def indexer_topk(self, queries: Tensor, head_weights: Tensor, keys: PagedCache, out: Tensor) -> None: ...
    def sparse_attention(
        self, queries: Tensor, sources: Sequence[PagedCache], scale: float, sinks: Tensor | None, out: Tensor
    ) -> None: ...

    # Sampling, which is never captured.
    def argmax(self, scores: NDArray[np.float32]) -> int: ...
    def sample(self, scores: NDArray[np.float32], temperature: float, key: bytes) -> int: ...

    # Capture and replay.
    def begin_capture(self) -> None: ...
    def end_capture(self) -> Graph | None: ...
    def replay(self, graph: Graph, metadata: AttentionMetadata) -> None: ...

    # Tuning and measurement.
    def set_prefetch_strategy(self, index: int) -> None: ...
    def measure_peaks(self) -> tuple[float, float, float]: ...
