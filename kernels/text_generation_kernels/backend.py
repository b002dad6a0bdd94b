"""The op interface: all that a model may ask of the hardware.

Ops are coarse, because a call from Python costs microseconds. Activations have the back end's `activation_dtype`,
hold the tokens of all of a step's sequences end to end, and may be strided views whose last axis is contiguous.
"""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_generation_kernels.layouts import Dense, Layout
from text_generation_kernels.paging import Rows
from text_generation_kernels.sampling import Answer, HostChoices, Question

# What the `pack_*` methods return means something only to the back end that made it.
PackedMatrix = Any
PackedHeads = Any
PackedExperts = Any
PackedRouting = Any
PackedSpans = Any

# Starts on questions about some logits. What it returns waits for the answers: None for a row that is not finite.
Sample = Callable[[Tensor, Sequence[Question]], Callable[[], list[Answer | None]]]

# Which two of a head's 2n values angle i turns: 2i and 2i + 1, or i and i + n.
Pairing = Literal["adjacent", "halves"]
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


class Expert(NamedTuple):
    """down(silu(gate x) ⊙ up x). None of the three is `Stacked`."""

    gate: PackedMatrix
    up: PackedMatrix
    down: PackedMatrix


class Choice(NamedTuple):
    """Each token's experts and their float32 weights, both [tokens, top_k]. A negative id is skipped."""

    ids: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Routing:
    """Experts are ranked by score plus `bias`, and weighted by score alone.

    They form `groups` equal runs, ranked by the sum of their best `group_score_terms`, and only the best
    `kept_groups` runs are chosen from. The weights are normalised to sum to one if asked, then scaled.
    """

    top_k: int
    scoring: Scoring = "softmax"
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1
    group_score_terms: int = 1
    normalize: bool = False
    scale: float = 1.0


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Position p is cached in block `blocks[p // block size]`."""

    start: int
    length: int
    blocks: Sequence[int]
    # Likewise for the tensors that are made of recent blocks, if those are numbered apart. Ops get them as `Places`.
    recent: Sequence[int] = ()

    @property
    def end(self) -> int:
        return self.start + self.length


class Rotation(NamedTuple):
    """`cos` and `sin` are float32 [tokens, n]."""

    cos: Tensor
    sin: Tensor
    pairing: Pairing


class Pooling(NamedTuple):
    """How a run of tokens becomes one row. Both tensors are float32."""

    # Added to the gates: [tokens in a run, width or 2 × width].
    bias: Tensor
    # Of the RMS norm: [width].
    gain: Tensor
    eps: float


class StreamGates(NamedTuple):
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
    # Whether a recording can be replayed for fewer tokens than it was made with. The spare rows get the slot -1.
    pads_replays: ClassVar[bool] = False
    # Whether its kernels are compiled as they are first met, so that start-up should meet them all.
    compiles_kernels: ClassVar[bool] = False
    # The most numbers of keys and values that are worth expanding from latents in a step.
    most_expanded: ClassVar[int] = 1 << 27

    def __init__(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = activation_dtype
        self.cache_dtype = dtype
        # Without it, logits are sampled on the host.
        self.sample: Sample | None = None
        # Faster twins of the host's own.
        self.choices: HostChoices | None = None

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

    def pack_narrow(self, weight: Dense) -> PackedMatrix:
        """A matrix with many inputs and too few outputs to share the work by. Only `linear` takes it."""
        return self.pack_matrix(weight)

    def pack_heads(self, weights: Sequence[Layout]) -> PackedHeads:
        """Matrices of one shape, none of them `Stacked`, for `linear_by_head`."""
        return [self.pack_matrix(weight) for weight in weights]

    @abstractmethod
    def pack_experts(self, routed: Sequence[Expert], shared: Expert | None, limit: float = math.inf) -> PackedExperts:
        """In every expert, `limit` caps gate x before its activation, and clamps up x on both sides."""

    @abstractmethod
    def pack_routing(self, routing: Routing) -> PackedRouting: ...

    @abstractmethod
    def pack_spans(self, spans: Sequence[Span]) -> PackedSpans: ...

    def record(self, run: Callable[[], object]) -> Callable[[PackedSpans], None] | None:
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

    def look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        """Rows `ids` of an int64 `table`."""
        return table[ids]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Lays `parts`, each [tokens, heads, its own width], side by side."""
        return torch.cat(tuple(parts), dim=2)

    @abstractmethod
    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """[tokens, inputs] → [tokens, outputs]. `x` may also be float32, and then so is the product."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrices: PackedHeads) -> Tensor:
        """[tokens, heads, inputs] → [tokens, heads, outputs], with a matrix for each head."""

    @abstractmethod
    def route(self, logits: Tensor, routing: PackedRouting, ids: Tensor | None = None) -> Choice:
        """`logits` is float32 [tokens, experts]. The best expert comes first.

        Given `ids`, int64 [tokens, top_k], it only weighs those experts. A token may name one twice.
        """

    @abstractmethod
    def experts(self, x: Tensor, experts: PackedExperts, choice: Choice | None) -> Tensor:
        """The weighted sum of each token's chosen experts, plus the shared one. A dense MLP has only that."""

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, adds `x` to it in place and normalises the sum. `gain` is float32."""

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        """`gain` and `bias` are float32."""
        return functional.layer_norm(x.float(), gain.shape, gain, bias, eps).to(x.dtype)

    @abstractmethod
    def read_streams(self, streams: Tensor, logits: Tensor, gates: StreamGates) -> tuple[Tensor, Tensor]:
        """Σ_j pre_j × stream j, and the float32 `mixing` for `write_streams`: post, then M by rows, if there are any.

        `streams` is contiguous [tokens, S, hidden], and `logits` is float32.
        """

    @abstractmethod
    def write_streams(self, streams: Tensor, y: Tensor, mixing: Tensor) -> None:
        """In place, stream k becomes post_k × `y` + Σ_j M_jk × stream j."""

    def angles(self, positions: Tensor, frequencies: Tensor, amplitude: float, back: int = 0) -> tuple[Tensor, Tensor]:
        """`amplitude` × the cos and the sin of each position, less `back`, × each frequency, for `rotate`."""
        angles = (positions - back if back else positions)[:, None] * frequencies
        return angles.cos() * amplitude, angles.sin() * amplitude

    @abstractmethod
    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing) -> None:
        """Turns `x`, [tokens, heads, 2n], in place. `cos` and `sin` are float32 [tokens, n]."""

    @abstractmethod
    def write_cache(self, x: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Stores `x`, [tokens, heads, width], in `cache`, [blocks, heads, block size, width].

        A token's slot is its block × the block size + its offset in the block.
        """

    def rotate_and_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation, slots: Tensor, caches: Sequence[Tensor]
    ) -> None:
        """Turns `queries` in place, and stores turned `keys` and plain `values` in the two caches.

        `keys` may be overwritten.
        """
        self.rotate(queries, *rotation)
        self.rotate(keys, *rotation)
        for x, cache in zip((keys, values), caches, strict=True):
            self.write_cache(x, slots, cache)

    @abstractmethod
    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, spans: PackedSpans, scale: float, window: int | None = None
    ) -> Tensor:
        """Causal attention of [tokens, heads, key width] over caches, giving [tokens, heads, value width].

        Query heads share the caches' heads in equal runs. What lies past a span's end is never read.
        With a `window`, a query sees only that many positions, its own included.
        """

    @abstractmethod
    def compress(self, projections: Rows, pooling: Pooling, rotation: Rotation, entries: Rows) -> None:
        """For each token that ends a run of `entries.stride`, stores that run's row of `entries`.

        A position's row of `projections` is its values, then as many gates. Each channel's values are averaged over the
        run, under a softmax of its gates plus their bias. If there are twice as many channels as an entry has, it pools
        two runs: the first half of the channels of the run before, if there is one, and the second half of its own.
        The result is normalised, and its last values are turned by the token's `rotation`.
        """

    @abstractmethod
    def select_rows(self, queries: Tensor, weights: Tensor, keys: Rows, count: int) -> Tensor:
        """For each token, the `count` rows that it sees with the highest Σ_h weights_h × ReLU(queries_h · key).

        `queries` is [tokens, heads, width] and `weights` is [tokens, heads]. The result is int32 [tokens, count], in
        the rows' order, and then −1 if the token sees too few. Of equal scores, the earlier row wins. Even NaN scores
        give rows that the token sees.
        """

    @abstractmethod
    def sparse_attention(
        self, queries: Tensor, sources: Sequence[Rows], value_width: int, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention of [tokens, heads, width], in one softmax over the rows that a token sees of one or two sources.

        A row is every head's key, and its first `value_width` numbers are the value. `sinks`, float32 [heads], are
        scores that join the softmax unscaled and bring no value. The sources' caches have one dtype.
        """
