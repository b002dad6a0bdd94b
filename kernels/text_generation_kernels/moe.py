"""The mixture-of-experts (MoE) ops: routing tokens to experts, and running the experts.

They are an interface apart from `Backend`, so that a layer's experts can run somewhere else than its attention does.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from text_generation_kernels.layouts import Layout

# A packed object means something only to the `MoEOps` that made it.
PackedProjection = Any
PackedExperts = Any
PackedRouting = Any

ScoringFunc = Literal["softmax", "sigmoid", "sqrtsoftplus"]


class Expert(NamedTuple):
    """One SwiGLU MLP: down(silu(gate x) ⊙ up x)."""

    gate: PackedProjection
    up: PackedProjection
    down: PackedProjection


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
