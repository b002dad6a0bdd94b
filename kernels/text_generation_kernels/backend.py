"""The op interface: all that a model may ask of the hardware. The MoE ops are in moe.py.

Ops are coarse, because a call from Python costs microseconds. Activations have the back end's `activation_dtype`, and
hold the tokens of all of a step's sequences end to end. They may be strided views, if their last axis is contiguous.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.layouts import Dense, Layout
from text_generation_kernels.moe import MoEOps
from text_generation_kernels.paging import PagedCache
from text_generation_kernels.sampling import DeviceSampleOp, HostSamplingOps

# These objects mean something only to the back end that made them.
PackedMatrix = Any
PackedHeads = Any
AttentionMetadata = Any

# Of a head's 2n values, RoPE's angle i rotates the pair (2i, 2i + 1) if interleaved, and otherwise (i, i + n).
RopeStyle = Literal["interleaved", "halves"]


class QuantizeOp(Protocol):
    """Quantises `weight` as the value `quantizer` of `--quantize` does, into uint8 `codes` and float32 `scales`.

    It returns False if a weight is infinite or NaN.
    """

    def __call__(self, quantizer: str, weight: Tensor, codes: Tensor, scales: Tensor) -> bool: ...


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Position p is cached in block `block_table[p // block_size]`."""

    start: int
    length: int
    block_table: Sequence[int]
    # The block table for sliding-window tensors, if their blocks are numbered apart. Ops get it through `BlockTables`.
    sliding_window_block_table: Sequence[int] = ()

    @property
    def end(self) -> int:
        return self.start + self.length


class Rotation(NamedTuple):
    """RoPE's angles for each token of a batch. `cos` and `sin` are float32 [num_tokens, n]."""

    cos: Tensor
    sin: Tensor
    style: RopeStyle


class CompressorWeights(NamedTuple):
    """The weights with which DeepSeek-V4's compressor pools a group of tokens into one row. Both are float32."""

    # The position bias of the gates: [compress_ratio, head_dim], or 2 × head_dim wide if groups overlap.
    bias: Tensor
    # The RMS norm's weight: [head_dim].
    weight: Tensor
    eps: float


class HyperConnectionGates(NamedTuple):
    """The parameters that turn a token's logits z into the mixing weights of its S residual streams.

        g    = z ÷ sqrt(mean(streams²) + norm_eps) × scale + base
        pre  = sigmoid(g[:S]) + eps
        post = 2 × sigmoid(g[S:2S])
        M    = Sinkhorn(softmax over each row of g[2S:], taken as S × S, + eps)

    Sinkhorn divides the columns by (their sum + eps) `iterations` times, and does the same to the rows in between.
    With only S logits, as before the output head, there is no post or M. `scale` and `base` are float32, shaped as z.
    """

    scale: Tensor
    base: Tensor
    norm_eps: float
    eps: float
    iterations: int


class Backend(ABC):
    """One implementation of the ops. With a `dtype` of float32 every op is exact, and with any other it may round."""

    name: ClassVar[str]
    moe: MoEOps
    # True if a graph can be replayed for fewer tokens than it was captured with. Padding rows get the slot -1.
    pads_graphs: ClassVar[bool] = False
    # True if kernels are compiled at their first launch, so that warm-up should launch them all.
    compiles_kernels: ClassVar[bool] = False
    # True if the kernels run on CPU threads of their own, and not on torch's.
    has_thread_pool: ClassVar[bool] = False
    # True if a quantised matrix takes a byte for each code in memory, however few bits the codes have.
    holds_byte_for_each_code: ClassVar[bool] = False
    # MLA's expanded form may decompress at most this many key and value elements in one step.
    max_expanded_kv_elements: ClassVar[int] = 1 << 27

    def __init__(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = activation_dtype
        self.cache_dtype = dtype
        # The op that samples on the device. If there is none, logits are sampled on the host.
        self.sample: DeviceSampleOp | None = None
        # Native argmax and sampling for the host, in place of NumPy's.
        self.host_sampling_ops: HostSamplingOps | None = None
        # The native form of the quantisers that `--quantize` names.
        self.quantize: QuantizeOp | None = None

    @property
    def hardware(self) -> str:
        """What the ops run on, for the log."""
        return str(self.device)

    def upload(self, values: "array[Any]", dtype: torch.dtype) -> Tensor:
        """Returns `values`, whose items are of `dtype`, as a tensor on the device. A CPU may share their memory."""
        on_host = torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype)
        return on_host.to(self.device)

    def allocate_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates a KV cache tensor, uninitialised so that on a CPU it takes memory only as it is used."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    @abstractmethod
    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> PackedMatrix:
        """Moves a weight to the device, in the form that the kernels want. It stays compressed."""

    def pack_embedding(self, weight: Layout) -> PackedMatrix:
        """Packs a weight, which must not be `Stacked`, so that `embed` can also read its exact rows."""
        return self.pack_matrix(weight)

    def pack_split_k(self, weight: Dense) -> PackedMatrix:
        """Packs a weight with many inputs and too few outputs to divide among threads. Only `linear` takes it."""
        return self.pack_matrix(weight)

    def pack_heads(self, weights: Sequence[Layout]) -> PackedHeads:
        """Packs a weight for each head, for `linear_by_head`. All have one shape, and none is `Stacked`."""
        return [self.pack_matrix(weight) for weight in weights]

    @abstractmethod
    def build_attention_metadata(self, chunks: Sequence[Chunk]) -> AttentionMetadata:
        """Prepares a batch's lengths and block tables for `attention`, once for all layers."""

    def capture(self, run: Callable[[], object]) -> Callable[[AttentionMetadata], None] | None:
        """Captures `run` as a graph, which may call it more than once, and returns the function that replays it.

        A replay reads and writes the very tensors that the last call did, but attends by the metadata that it is
        given. Its chunks are one token each, and their block tables are no longer than the captured ones were.
        A back end with no graphs returns None, and does not call `run`.
        """
        return None

    def tune(self, decode: Callable[[], object]) -> None:
        """Chooses among settings that differ only in speed, for which it may call `decode` many times."""
        return

    @abstractmethod
    def embed(self, ids: Tensor, matrix: PackedMatrix) -> Tensor:
        """Returns rows `ids` of a matrix from `pack_embedding`."""

    def gather_rows(self, ids: Tensor, table: Tensor) -> Tensor:
        """Returns rows `ids` of an int64 `table`."""
        return table[ids]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenates [num_tokens, num_heads, dim] tensors along their last axis."""
        return torch.cat(tuple(parts), dim=2)

    @abstractmethod
    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """Computes the GEMM x Wᵀ + bias: [num_tokens, inputs] → [num_tokens, outputs].

        `x` may also be float32, and then so is the result.
        """

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrices: PackedHeads) -> Tensor:
        """Computes a GEMM for each head: [num_tokens, num_heads, inputs] → [num_tokens, num_heads, outputs]."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """Returns RMSNorm(x). Given a `residual`, it adds `x` to that in place and normalises the sum.

        `weight` is float32.
        """

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Returns LayerNorm(x). `weight` and `bias` are float32."""
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    @abstractmethod
    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        """The hyper-connection before a sublayer. It returns the sublayer's input Σ_j pre_j × stream_j, and `mixing`.

        `streams` is contiguous [num_tokens, S, hidden_size], and `logits` is float32. `mixing` is for `hc_post`: it
        is float32, and holds post and then M row by row, or nothing if there are only S logits.
        """

    @abstractmethod
    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        """The hyper-connection after a sublayer. In place, stream_k ← post_k × y + Σ_j M_jk × stream_j."""

    def rope_cos_sin(
        self, positions: Tensor, frequencies: Tensor, amplitude: float, back: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Returns amplitude × cos(θ) and amplitude × sin(θ), with θ = (position − back) × frequency."""
        angles = (positions - back if back else positions)[:, None] * frequencies
        return angles.cos() * amplitude, angles.sin() * amplitude

    @abstractmethod
    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        """Applies RoPE in place to `x`, [num_tokens, num_heads, 2n]. `cos` and `sin` are float32 [num_tokens, n]."""

    @abstractmethod
    def write_cache(self, x: Tensor, slot_mapping: Tensor, cache: Tensor) -> None:
        """Stores `x`, [num_tokens, num_heads, head_dim], in `cache`, [num_blocks, num_heads, block_size, head_dim].

        A token's slot is its block × block_size + its offset in the block.
        """

    def apply_rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rotation: Rotation,
        slot_mapping: Tensor,
        caches: Sequence[Tensor],
    ) -> None:
        """Applies RoPE to `queries` in place, and stores the rotated `keys` and the `values` in the two caches.

        `keys` may be overwritten.
        """
        self.apply_rope(queries, *rotation)
        self.apply_rope(keys, *rotation)
        for x, cache in zip((keys, values), caches, strict=True):
            self.write_cache(x, slot_mapping, cache)

    @abstractmethod
    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: AttentionMetadata,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """Causal paged attention: [num_tokens, num_heads, qk_head_dim] → [num_tokens, num_heads, v_head_dim].

        `keys` and `values` are caches, whose heads serve equal groups of query heads. MLA's absorbed form is the case
        of one KV head whose value is the start of its key. Nothing past a chunk's end is read. With a sliding
        `window`, a query sees only that many positions, its own included.
        """

    @abstractmethod
    def compress(
        self, projections: PagedCache, compressor: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        """DeepSeek-V4's compressor. A token that ends a group of `entries.compress_ratio` stores the group's entry.

        A position's row of `projections` holds its values v and then as many gates g. For each channel,

            entry = Σ softmax(g + bias) × v, over the group's positions.

        Groups overlap if there are twice as many channels as an entry has. The sum then takes the first half of the
        channels from the previous group, if there is one, and the second half from its own. Lastly the entry is
        RMS-normalised, and the token's `rotation` is applied to its last values.
        """

    @abstractmethod
    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, top_k: int) -> Tensor:
        """The lightning indexer. It returns each token's `top_k` visible rows by Σ_h weights_h × ReLU(queries_h · key).

        `queries` is [num_tokens, num_heads, head_dim], and `weights` is [num_tokens, num_heads]. The result is int32
        [num_tokens, top_k], in ascending order, and padded with −1 if a token sees too few rows. A tie goes to the
        earlier row. Even NaN scores give rows that the token can see.
        """

    @abstractmethod
    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        v_head_dim: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Multi-query attention, in one softmax over the rows that each token sees in one or two caches of one dtype.

        `queries` is [num_tokens, num_heads, head_dim]. A cached row is every head's key, and its first `v_head_dim`
        numbers are the value. The attention `sinks`, float32 [num_heads], join the softmax unscaled and add no value.
        """
