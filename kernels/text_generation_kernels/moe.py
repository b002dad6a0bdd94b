"""The mixture-of-experts (MoE) ops: routing tokens to experts, and running the experts.

They are an interface apart from `Backend`, so that a layer's experts can run somewhere else than its attention does.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from text_generation_kernels.layouts import Layout

# A packed object means something only to the `MoEOps` that made it.
PackedProjection = Any
PackedExperts = Any
PackedRouting = Any

ScoringFunc = Literal["softmax", "sigmoid", "sqrtsoftplus"]


# Python's share of loading runs on one thread at a time, so more threads than this would only wait for each other.
_MAX_LOADER_THREADS = 32


def num_loader_threads(num_cores: int) -> int:
    """Returns how many threads read and pack experts: enough to keep the cores busy while some wait for the disk."""
    return min(max(2 * num_cores, 4), _MAX_LOADER_THREADS)


class Expert(NamedTuple):
    """One SwiGLU MLP: down(silu(gate x) ⊙ up x)."""

    gate: PackedProjection
    up: PackedProjection
    down: PackedProjection


# Reads a matrix and its bias from the checkpoint. It may be called from any thread, and more than once.
ProjectionReader = Callable[[], tuple[Layout, Tensor | None]]


# Returns the ids, [tokens, top_k], that a layer's router would choose for some hidden states.
RouterGuess = Callable[[Tensor], Tensor]


class ExpertReader(NamedTuple):
    """An expert that has not been read yet."""

    gate: ProjectionReader
    up: ProjectionReader
    down: ProjectionReader


class TopK(NamedTuple):
    """Each token's top-k experts and their float32 weights, both [tokens, top_k]. A negative id is skipped."""

    ids: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Routing:
    """The rule by which a router's logits choose experts, which covers DeepSeek's grouped top-k.

    Experts are ranked by score + `bias`, and weighted by score alone. They form `groups` equal groups, each ranked by
    the sum of its best `group_score_terms` experts, and the top k come from the best `kept_groups` groups. The weights
    are then normalised to sum to one if `normalize` is set, and multiplied by `scale`.
    """

    top_k: int
    scoring: ScoringFunc = "softmax"
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1
    group_score_terms: int = 1
    normalize: bool = False
    scale: float = 1.0


class ExpertCacheStats(NamedTuple):
    """What an expert store has done since it was made. An expert counts once in each step that needs it."""

    hits: int
    misses: int
    read_bytes: int
    # The time for which steps stood still, because an expert had not been read yet.
    wait_nanoseconds: int
    # The size of the experts that are in the cache now.
    cached_bytes: int


class ExpertStore(ABC):
    """Routed experts that stay on disk, behind a cache of limited size."""

    @abstractmethod
    def stats(self) -> ExpertCacheStats: ...

    @abstractmethod
    def without_routed_experts(self) -> AbstractContextManager[None]:
        """Returns a context in which steps read no routed expert and so give wrong results, for dummy runs."""

    @abstractmethod
    def read_rows(self, read: Callable[[Sequence[int]], Tensor], row_ids: Sequence[int]) -> Future[Tensor]:
        """Starts to read some rows of a table that stays on disk, on the store's threads, while the caller goes on.

        `read` is the table's `Weights.open_table`.
        """


class MoEOps(ABC):
    """A back end's fused MoE. Its activations follow the rules in `backend.py`."""

    @abstractmethod
    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> PackedProjection:
        """Packs one of an expert's three matrices, which must not be `Stacked`.

        Matrices are packed as they are read, since a layout takes a whole byte for each code.
        """

    @abstractmethod
    def pack_experts(
        self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf
    ) -> PackedExperts:
        """Packs a layer's experts. `swiglu_limit` caps gate x before its activation, and clamps up x on both sides."""

    def load_expert(self, reader: ExpertReader) -> Expert:
        return Expert(*(self.pack_projection(*read()) for read in reader))

    def load_experts(
        self,
        routed: Sequence[ExpertReader],
        shared: Expert | None,
        swiglu_limit: float,
        guess: RouterGuess | None = None,
    ) -> PackedExperts:
        """Works as `pack_experts` does, but decides for itself when to read the routed experts, and on which thread."""
        return self.pack_experts([self.load_expert(reader) for reader in routed], shared, swiglu_limit)

    @abstractmethod
    def pack_routing(self, routing: Routing) -> PackedRouting: ...

    @abstractmethod
    def route(self, logits: Tensor, routing: PackedRouting, ids: Tensor | None = None) -> TopK:
        """Chooses each token's experts, best first, from float32 `logits` of shape [tokens, experts].

        Hash routing gives the experts as `ids`, int64 [tokens, top_k], and only their weights are computed. A token
        may then name an expert twice.
        """

    @abstractmethod
    def experts(self, x: Tensor, experts: PackedExperts, topk: TopK | None) -> Tensor:
        """Returns the weighted sum of each token's top-k experts, plus the shared expert.

        A dense MLP is a shared expert alone, with no `topk`.
        """

    def expect(self, experts: PackedExperts, get_ids: Callable[[], Tensor]) -> None:  # noqa: B027
        """Says, as a step begins, which ids hash routing will give a layer. Only ops that prefetch ask for them."""


class IncrementalMoEOps(MoEOps):
    """MoE ops that can run a layer a few experts at a time, which an expert store needs."""

    @abstractmethod
    def add_experts(
        self,
        x: Tensor,
        routed: Mapping[int, Expert],
        shared: Expert | None,
        swiglu_limit: float,
        topk: TopK,
        out: Tensor,
    ) -> None:
        """Adds to the float32 `out` the terms of `experts` whose experts are given. `routed` has them by their ids.

        Calls that take the experts in the order of their ids, and the shared one last, sum to the very bits that
        `experts` gives.
        """

    @abstractmethod
    def projection_bytes(self, projection: PackedProjection) -> int:
        """Returns the memory that a packed projection holds."""

    def arena_bytes(self) -> int:
        """Returns the size of the arena that holds packed projections, holes included, or zero if there is none."""
        return 0

    def init_loader_thread(self) -> None:
        """Prepares the calling thread to be one of several that read and pack projections."""

    def run_uncaptured(self, op: Callable[[], None]) -> None:
        """Calls `op`, which may do anything. If a graph is being captured, each replay will call it again here."""
        op()
