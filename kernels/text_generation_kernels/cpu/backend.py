"""The cpu back end. Each op allocates its output and calls a Rust kernel, which checks every tensor that it gets."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels import _native
from text_generation_kernels.backend import Backend, Chunk, CompressorWeights, HyperConnectionGates, RopeStyle, Rotation
from text_generation_kernels.cpu import recording
from text_generation_kernels.cpu.moe import CpuMoE
from text_generation_kernels.cpu.packing import CpuMatrix, SplitKMatrix, pack
from text_generation_kernels.cpu.tuning import tune_prefetching
from text_generation_kernels.layouts import Dense, Layout
from text_generation_kernels.paging import PagedCache
from text_generation_kernels.sampling import HostSamplingOps

# The inputs in one slice of a split-K matrix. With a few dozen outputs, that is some microseconds of work.
_SPLIT_K_INPUTS = 1024


class Peaks(NamedTuple):
    """The machine's roofline: its peak memory bandwidth and arithmetic rates, per second."""

    bytes: float
    float_multiply_adds: float
    int8_multiply_adds: float


def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU has and BENTHIC_MAX_ISA allows, slowest first."""
    return _native.instruction_sets()


def _empty_floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


class CpuBackend(Backend):
    """The back end over the native CPU kernels. By default it uses the fastest instruction set.

    Activations stay float32 between ops: they are small beside the weights, and CPUs compute in float32 anyway.
    """

    name = "cpu"
    has_thread_pool = True

    def __init__(self, dtype: torch.dtype, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype, activation_dtype=torch.float32)
        self.instruction_set = instruction_set or instruction_sets()[-1]
        self._num_threads = threads
        self._engine = _native.Engine(self.instruction_set, threads, exact=dtype == torch.float32)
        self.host_sampling_ops = HostSamplingOps(self._engine.argmax, self._engine.sample)
        self.quantize = self._engine.quantize
        self.moe = CpuMoE(self._engine, threads)

    @property
    def hardware(self) -> str:
        return f"{self._num_threads} threads with {self.instruction_set}"

    def measure_peaks(self) -> Peaks:
        return Peaks(*self._engine.measure_peaks())

    def allocate_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates on huge pages where the system has them, because attention reads a whole context for each token."""
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> CpuMatrix:
        return pack(self._engine, weight, bias)

    def pack_embedding(self, weight: Layout) -> CpuMatrix:
        return pack(self._engine, weight, is_embedding=True)

    def pack_split_k(self, weight: Dense) -> SplitKMatrix:
        slices = weight.values.split(_SPLIT_K_INPUTS, dim=1)
        return SplitKMatrix([self.pack_matrix(Dense(values)).whole for values in slices], weight.shape[0])

    def build_attention_metadata(self, chunks: Sequence[Chunk]) -> _native.AttentionMetadata:
        return _native.AttentionMetadata([(chunk.start, chunk.length, chunk.block_table) for chunk in chunks])

    def capture(self, run: Callable[[], object]) -> Callable[[_native.AttentionMetadata], None]:
        return recording.capture(self._engine, run)

    def tune(self, decode: Callable[[], object]) -> None:
        tune_prefetching(self._engine, decode)

    def embed(self, ids: Tensor, matrix: CpuMatrix) -> Tensor:
        out = _empty_floats(ids.shape[0], matrix.num_inputs)
        self._engine.embed(ids, matrix.whole, out)
        return out

    def gather_rows(self, ids: Tensor, table: Tensor) -> Tensor:
        out = table.new_empty(ids.shape[0], table.shape[1])
        self._engine.gather_rows(ids, table, out)
        return out

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        num_tokens, num_heads, _ = parts[0].shape
        out = _empty_floats(num_tokens, num_heads, sum(part.shape[2] for part in parts))
        self._engine.concat(parts, out)
        return out

    def linear(self, x: Tensor, matrix: CpuMatrix | SplitKMatrix) -> Tensor:
        out = _empty_floats(x.shape[0], matrix.num_outputs)
        if isinstance(matrix, SplitKMatrix):
            self._engine.linear_split_k(x, matrix.slices, out)
        else:
            self._engine.linear(x, matrix.parts, out)
        return out

    def linear_by_head(self, x: Tensor, matrices: Sequence[CpuMatrix]) -> Tensor:
        out = _empty_floats(x.shape[0], len(matrices), matrices[0].num_outputs)
        self._engine.linear_by_head(x, [matrix.whole for matrix in matrices], out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        out = _empty_floats(*x.shape)
        self._engine.rms_norm(x, residual, weight, eps, out)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = _empty_floats(*x.shape)
        self._engine.layer_norm(x, weight, bias, eps, out)
        return out

    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        num_tokens, num_streams, hidden_size = streams.shape
        out = _empty_floats(num_tokens, hidden_size)
        mixing = _empty_floats(num_tokens, max(logits.shape[1] - num_streams, 0))
        self._engine.hc_pre(streams, logits, gates, out, mixing)
        return out, mixing

    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        self._engine.hc_post(streams, y, mixing)

    def rope_cos_sin(
        self, positions: Tensor, frequencies: Tensor, amplitude: float, back: int = 0
    ) -> tuple[Tensor, Tensor]:
        cos = _empty_floats(len(positions), len(frequencies))
        sin = _empty_floats(len(positions), len(frequencies))
        self._engine.rope_cos_sin(positions, back, frequencies, amplitude, (cos, sin))
        return cos, sin

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        self._engine.apply_rope(x, cos, sin, style)

    def write_cache(self, x: Tensor, slot_mapping: Tensor, cache: Tensor) -> None:
        self._engine.write_cache(x, slot_mapping, cache)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: _native.AttentionMetadata,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        out = _empty_floats(queries.shape[0], queries.shape[1], values.shape[3])
        self._engine.attention(queries, (keys, values), metadata, scale, window, out)
        return out

    def compress(
        self, projections: PagedCache, compressor: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        self._engine.compress(projections, compressor, rotation, entries)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, top_k: int) -> Tensor:
        out = torch.empty((queries.shape[0], top_k), dtype=torch.int32)
        self._engine.indexer_topk(queries, weights, keys, out)
        return out

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        v_head_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = _empty_floats(queries.shape[0], queries.shape[1], v_head_dim)
        self._engine.sparse_attention(queries, sources, scale, sinks, out)
        return out
