"""The op interface: all that a model may ask of the hardware.

Ops are coarse, because a call from Python costs microseconds. Activations have the back end's `activation_dtype`,
hold the tokens of all of a step's sequences end to end, and may be strided views whose last axis is contiguous.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.layouts import Dense, Layout
from text_generation_kernels.moe import MoEOps
from text_generation_kernels.paging import PagedCache
from text_generation_kernels.sampling import HostSamplingOps, SampleRequest, SampleResult

# What the `pack_*` methods return means something only to the back end that made it.
PackedMatrix = Any
PackedHeads = Any
AttentionMetadata = Any

# Starts on questions about some logits. What it returns waits for the answers: None for a row that is not finite.
Sample = Callable[[Tensor, Sequence[SampleRequest]], Callable[[], list[SampleResult | None]]]

# Which two of a head's 2n values angle i turns: 2i and 2i + 1, or i and i + n.
RopeStyle = Literal["interleaved", "halves"]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Position p is cached in block `blocks[p // block size]`."""

    start: int
    length: int
    block_table: Sequence[int]
    # Likewise for the tensors that are made of recent blocks, if those are numbered apart. Ops get them as `Places`.
    sliding_window_block_table: Sequence[int] = ()

    @property
    def end(self) -> int:
        return self.start + self.length


class Rotation(NamedTuple):
    """`cos` and `sin` are float32 [tokens, n]."""

    cos: Tensor
    sin: Tensor
    style: RopeStyle


class CompressorWeights(NamedTuple):
    """How a run of tokens becomes one row. Both tensors are float32."""

    # Added to the gates: [tokens in a run, width or 2 × width].
    bias: Tensor
    # Of the RMS norm: [width].
    weight: Tensor
    eps: float


class HyperConnectionGates(NamedTuple):
    """How logits z become the weights of S residual streams. Both tensors are float32, with an item for each logit.

    With g = z ÷ RMS(a token's streams) × `scale` + `base`, the first S give pre = sigmoid(g) + `eps`. There may be no
    more. Otherwise the next S give post = 2 sigmoid(g), and the last S × S a matrix M: softmax(g) + `eps` along its
    rows, then `iterations` normalisations of its columns with one of its rows between each two. `eps` joins each sum.
    """

    scale: Tensor
    base: Tensor
    # Joins the mean square.
    norm_eps: float
    eps: float
    iterations: int


class Backend(ABC):
    """With a `dtype` of float32 every op is exact. With any other, ops may round."""

    name: ClassVar[str]
    moe: MoEOps
    # Whether a recording can be replayed for fewer tokens than it was made with. The spare rows get the slot -1.
    pads_graphs: ClassVar[bool] = False
    # Whether its kernels are compiled as they are first met, so that start-up should meet them all.
    compiles_kernels: ClassVar[bool] = False
    # The most numbers of keys and values that are worth expanding from latents in a step.
    max_expanded_kv_elements: ClassVar[int] = 1 << 27

    def __init__(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = activation_dtype
        self.cache_dtype = dtype
        # Without it, logits are sampled on the host.
        self.sample: Sample | None = None
        # Faster twins of the host's own.
        self.host_sampling_ops: HostSamplingOps | None = None

    def upload(self, values: "array[Any]", dtype: torch.dtype) -> Tensor:
        """`values`, whose items are of `dtype`, on the device. On a CPU the two may share memory."""
        return (torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype)).to(self.device)

    def allocate_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Left uninitialised, so that on a CPU it takes memory only as it is used."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    @abstractmethod
    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> PackedMatrix:
        """Moves a weight to the device, in the form that the kernels want. It stays compressed."""

    def pack_embedding(self, weight: Layout) -> PackedMatrix:
        """As `pack_matrix`, but `embed` can read its exact rows. It is not `Stacked`."""
        return self.pack_matrix(weight)

    def pack_split_k(self, weight: Dense) -> PackedMatrix:
        """A matrix with many inputs and too few outputs to share the work by. Only `linear` takes it."""
        return self.pack_matrix(weight)

    def pack_heads(self, weights: Sequence[Layout]) -> PackedHeads:
        """Matrices of one shape, none of them `Stacked`, for `linear_by_head`."""
        return [self.pack_matrix(weight) for weight in weights]

    @abstractmethod
    def build_attention_metadata(self, spans: Sequence[Chunk]) -> AttentionMetadata: ...

    def capture(self, run: Callable[[], object]) -> Callable[[AttentionMetadata], None] | None:
        """Calls `run`, once or more, and returns a faster way to do it again. Or does neither, if there is none.

        A replay reads and writes the very tensors that the last call did, but attends over the spans that it is
        given. These are of one token each, and list no more blocks than the recorded ones did.
        """
        return None

    def tune(self, decode: Callable[[], object]) -> None:
        """May call `decode` many times, to choose among ways that differ only in speed."""
        return

    @abstractmethod
    def embed(self, ids: Tensor, matrix: PackedMatrix) -> Tensor:
        """Rows `ids` of a matrix from `pack_embedding`."""

    def gather_rows(self, ids: Tensor, table: Tensor) -> Tensor:
        """Rows `ids` of an int64 `table`."""
        return table[ids]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Lays `parts`, each [tokens, heads, its own width], side by side."""
        return torch.cat(tuple(parts), dim=2)

    @abstractmethod
    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """[tokens, inputs] → [tokens, outputs]. `x` may also be float32, and then so is the product."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrices: PackedHeads) -> Tensor:
        """[tokens, heads, inputs] → [tokens, heads, outputs], with a matrix for each head."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, adds `x` to it in place and normalises the sum. `weight` is float32."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """`weight` and `bias` are float32."""
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    @abstractmethod
    def hc_pre(self, streams: Tensor, logits: Tensor, gates: HyperConnectionGates) -> tuple[Tensor, Tensor]:
        """Σ_j pre_j × stream j, and the float32 `mixing` for `hc_post`: post, then M by rows, if there are any.

        `streams` is contiguous [tokens, S, hidden], and `logits` is float32.
        """

    @abstractmethod
    def hc_post(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        """In place, stream k becomes post_k × `y` + Σ_j M_jk × stream j."""

    def rope_cos_sin(
        self, positions: Tensor, frequencies: Tensor, amplitude: float, back: int = 0
    ) -> tuple[Tensor, Tensor]:
        """`amplitude` × the cos and the sin of each position, less `back`, × each frequency, for `apply_rope`."""
        angles = (positions - back if back else positions)[:, None] * frequencies
        return angles.cos() * amplitude, angles.sin() * amplitude

    @abstractmethod
    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor, style: RopeStyle) -> None:
        """Turns `x`, [tokens, heads, 2n], in place. `cos` and `sin` are float32 [tokens, n]."""

    @abstractmethod
    def write_cache(self, x: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Stores `x`, [tokens, heads, width], in `cache`, [blocks, heads, block size, width].

        A token's slot is its block × the block size + its offset in the block.
        """

    def apply_rope_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation, slots: Tensor, caches: Sequence[Tensor]
    ) -> None:
        """Turns `queries` in place, and stores turned `keys` and plain `values` in the two caches.

        `keys` may be overwritten.
        """
        self.apply_rope(queries, *rotation)
        self.apply_rope(keys, *rotation)
        for x, cache in zip((keys, values), caches, strict=True):
            self.write_cache(x, slots, cache)

    @abstractmethod
    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: AttentionMetadata,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """Causal attention of [tokens, heads, key width] over caches, giving [tokens, heads, value width].

        Query heads share the caches' heads in equal runs. What lies past a span's end is never read.
        With a `window`, a query sees only that many positions, its own included.
        """

    @abstractmethod
    def compress(
        self, projections: PagedCache, pooling: CompressorWeights, rotation: Rotation, entries: PagedCache
    ) -> None:
        """For each token that ends a run of `entries.stride`, stores that run's row of `entries`.

        A position's row of `projections` is its values, then as many gates. Each channel's values are averaged over the
        run, under a softmax of its gates plus their bias. If there are twice as many channels as an entry has, it pools
        two runs: the first half of the channels of the run before, if there is one, and the second half of its own.
        The result is normalised, and its last values are turned by the token's `rotation`.
        """

    @abstractmethod
    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: PagedCache, count: int) -> Tensor:
        """For each token, the `count` rows that it sees with the highest Σ_h weights_h × ReLU(queries_h · key).

        `queries` is [tokens, heads, width] and `weights` is [tokens, heads]. The result is int32 [tokens, count], in
        the rows' order, and then −1 if the token sees too few. Of equal scores, the earlier row wins. Even NaN scores
        give rows that the token sees.
        """

    @abstractmethod
    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[PagedCache],
        value_width: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention of [tokens, heads, width], in one softmax over the rows that a token sees of one or two sources.

        A row is every head's key, and its first `value_width` numbers are the value. `sinks`, float32 [heads], are
        scores that join the softmax unscaled and bring no value. The sources' caches have one dtype.
        """
