"""The ops on the native kernels of kernels/cpu, which check every tensor that they are given."""

import math
import mmap
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels import _native
from text_generation_kernels.backend import Backend, Chunk, CompressorWeights, HyperConnectionGates, RopeStyle, Rotation
from text_generation_kernels.cpu import recording
from text_generation_kernels.layouts import Dense, GroupedInteger, Layout, ScaledFloat, Stacked
from text_generation_kernels.moe import Expert, MoEOps, Routing, TopK
from text_generation_kernels.paging import PagedCache
from text_generation_kernels.sampling import HostSamplingOps

# With a few dozen outputs, a slice is some microseconds of work.
_SLICE_INPUTS = 1024
# A quicker step has its weights in cache, however they are streamed.
_SHORTEST_TUNED_SECONDS = 0.002
_TUNING_SECONDS = 0.75
# Less of a weight over the first way to stream may be noise.
_LEAST_GAIN = 1.03


class _Matrix(NamedTuple):
    parts: list[_native.Matrix]
    outputs: int
    inputs: int

    @property
    def whole(self) -> _native.Matrix:
        (part,) = self.parts
        return part


class _Sliced(NamedTuple):
    """A matrix cut along its inputs."""

    slices: list[_native.Matrix]
    outputs: int


class _Routing(NamedTuple):
    native: _native.Routing
    top_k: int


class Peaks(NamedTuple):
    """The most that this machine does in a second."""

    bytes: float
    float_multiply_adds: float
    int8_multiply_adds: float


def instruction_sets() -> list[str]:
    """Those that this CPU can run and BENTHIC_MAX_ISA allows, slowest first."""
    return _native.instruction_sets()


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


class CpuBackend(Backend):
    """Activations stay float32 between ops: they are small beside the weights, and CPUs compute in it anyway."""

    name = "cpu"

    def __init__(self, dtype: torch.dtype, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype, activation_dtype=torch.float32)
        self.instruction_set = instruction_set or instruction_sets()[-1]
        self._engine = _native.Engine(self.instruction_set, threads, exact=dtype == torch.float32)
        self.host_sampling_ops = HostSamplingOps(self._engine.best, self._engine.draw)
        self.moe = CpuMoE(self, self._engine)

    def measure_peaks(self) -> Peaks:
        return Peaks(*self._engine.measure_peaks())

    def allocate_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """On huge pages where the system has them: attention reads all of a context for each token."""
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> _Matrix:
        return _Matrix(self._pack_parts(weight.to(self.device), bias), *weight.shape)

    def pack_embedding(self, weight: Layout) -> _Matrix:
        return _Matrix(self._pack_parts(weight.to(self.device), None, is_embedding=True), *weight.shape)

    def pack_split_k(self, weight: Dense) -> _Sliced:
        slices = weight.values.split(_SLICE_INPUTS, dim=1)
        return _Sliced([self.pack_matrix(Dense(values)).whole for values in slices], weight.shape[0])

    def _pack_parts(self, weight: Layout, bias: Tensor | None, is_embedding: bool = False) -> list[_native.Matrix]:
        if isinstance(weight, Stacked):
            sizes = [part.shape[0] for part in weight.parts]
            biases = [None] * len(sizes) if bias is None else bias.split(sizes)
            return [packed for pair in zip(weight.parts, biases, strict=True) for packed in self._pack_parts(*pair)]
        offsets = None if bias is None else bias.tolist()
        if isinstance(weight, Dense):
            return [self._engine.pack_dense(weight.values, offsets)]
        assert isinstance(weight, ScaledFloat | GroupedInteger)
        zeros = weight.zeros if isinstance(weight, GroupedInteger) else None
        packed = self._engine.pack_quantized(
            encoding=weight.encoding if isinstance(weight, ScaledFloat) else "integer",
            codes=weight.codes.view(torch.uint8),
            groups=weight.scales.columns.view(torch.uint32),
            scales=weight.scales.by_row(),
            factors=None if weight.factors is None else weight.factors.values[0].tolist(),
            zeros=None if zeros is None else zeros.values[zeros.rows],
            is_embedding=is_embedding,
            bias=offsets,
        )
        return [packed]

    def build_attention_metadata(self, spans: Sequence[Chunk]) -> _native.Spans:
        return _native.Spans([(span.start, span.length, span.block_table) for span in spans])

    def capture(self, run: Callable[[], object]) -> Callable[[_native.Spans], None]:
        return recording.record(self._engine, run)

    def tune(self, decode: Callable[[], object]) -> None:
        """Chooses how weights are prefetched. The ways take turns, since a shared machine's speed drifts."""

        def seconds(streaming: int) -> float:
            self._engine.choose_streaming(streaming)
            start = time.perf_counter()
            decode()
            return time.perf_counter() - start

        if any(seconds(0) < _SHORTEST_TUNED_SECONDS for _ in range(2)):
            return
        ways, deadline = range(_native.Engine.STREAMINGS), time.perf_counter() + _TUNING_SECONDS
        rounds: list[list[float]] = []
        while len(rounds) < 3 or time.perf_counter() < deadline:
            rounds.append([seconds(way) for way in ways])
        gains = [statistics.median(times[0] / times[way] for times in rounds) for way in ways]
        self._engine.choose_streaming(gains.index(max(gains)) if max(gains) > _LEAST_GAIN else 0)

    def embed(self, ids: Tensor, matrix: _Matrix) -> Tensor:
        out = _floats(ids.shape[0], matrix.inputs)
        self._engine.embed(ids, matrix.whole, out)
        return out

    def gather_rows(self, ids: Tensor, table: Tensor) -> Tensor:
        out = table.new_empty(ids.shape[0], table.shape[1])
        self._engine.look_up(ids, table, out)
        return out

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        out = _floats(*parts[0].shape[:2], sum(part.shape[2] for part in parts))
        self._engine.join(parts, out)
        return out

    def linear(self, x: Tensor, matrix: _Matrix | _Sliced) -> Tensor:
        out = _floats(x.shape[0], matrix.outputs)
        if isinstance(matrix, _Sliced):
            self._engine.linear_in_slices(x, matrix.slices, out)
        else:
            self._engine.linear(x, matrix.parts, out)
        return out

    def linear_by_head(self, x: Tensor, matrices: Sequence[_Matrix]) -> Tensor:
        out = _floats(x.shape[0], len(matrices), matrices[0].outputs)
        self._engine.linear_by_head(x, [matrix.whole for matrix in matrices], out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        out = _floats(*x.shape)
        self._engine.rms_norm(x, residual, weight, eps, out)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = _floats(*x.shape)
        self._engine.layer_norm(x, weight, bias, eps, out)
        return out

    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        tokens, count, hidden = streams.shape
        out, mixing = _floats(tokens, hidden), _floats(tokens, max(logits.shape[1] - count, 0))
        self._engine.read_streams(streams, logits, gates, out, mixing)
        return out, mixing

    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        self._engine.write_streams(streams, y, mixing)

    def rope_cos_sin(
        self, positions: Tensor, frequencies: Tensor, amplitude: float, back: int = 0
    ) -> tuple[Tensor, Tensor]:
        cos, sin = (_floats(len(positions), len(frequencies)) for _ in range(2))
        self._engine.angles(positions, back, frequencies, amplitude, (cos, sin))
        return cos, sin

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        self._engine.rotate(x, cos, sin, style == "interleaved")

    def write_cache(self, x: Tensor, slots: Tensor, cache: Tensor) -> None:
        self._engine.write_cache(x, slots, cache)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: _native.Spans,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        out = _floats(queries.shape[0], queries.shape[1], values.shape[3])
        self._engine.attention(queries, (keys, values), spans, scale, window, out)
        return out

    def compress(
        self, projections: PagedCache, pooling: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        self._engine.compress(projections, pooling, rotation, entries)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, count: int) -> Tensor:
        chosen = torch.empty((queries.shape[0], count), dtype=torch.int32)
        self._engine.select_rows(queries, weights, keys, chosen)
        return chosen

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        value_width: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = _floats(queries.shape[0], queries.shape[1], value_width)
        self._engine.sparse_attention(queries, sources, scale, sinks, out)
        return out


class CpuMoE(MoEOps):
    """The cpu back end's fused MoE."""

    def __init__(self, backend: CpuBackend, engine: _native.Engine) -> None:
        self._backend, self._engine = backend, engine

    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> _Matrix:
        return self._backend.pack_matrix(weight, bias)

    def pack_experts(
        self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf
    ) -> _native.Experts:
        def matrices(expert: Expert) -> list[_native.Matrix]:
            return [matrix.whole for matrix in expert]

        return _native.Experts([matrices(expert) for expert in routed], shared and matrices(shared), swiglu_limit)

    def pack_routing(self, routing: Routing) -> _Routing:
        native = _native.Routing(
            scoring=routing.scoring,
            bias=None if routing.bias is None else routing.bias.tolist(),
            groups=routing.groups,
            kept_groups=routing.kept_groups,
            group_score_terms=routing.group_score_terms,
            normalize=routing.normalize,
            scale=routing.scale,
        )
        return _Routing(native, routing.top_k)

    def route(self, logits: Tensor, routing: _Routing, ids: Tensor | None = None) -> TopK:
        shape = logits.shape[0], routing.top_k
        topk = TopK(torch.empty(shape, dtype=torch.int64), _floats(*shape))
        self._engine.route(logits, routing.native, ids, topk)
        return topk

    def experts(self, x: Tensor, experts: _native.Experts, topk: TopK | None) -> Tensor:
        out = _floats(*x.shape)
        self._engine.experts(x, experts, topk, out)
        return out
